{{- define "messina.role" }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.root.Release.Namespace }}:{{ include "messina.name" $.root }}:{{ $.purpose }}
  {{- with $.namespace }}
  namespace: {{ . }}
  {{- end }}
  labels:
    {{- include "messina.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules:
  {{- include (printf "messina.rules.%s" $.purpose) $.root | trim | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.root.Release.Namespace }}:{{ include "messina.name" $.root }}:{{ $.purpose }}
subjects:
  - {kind: ServiceAccount, name: {{ include "messina.name" $.root }}, namespace: {{ $.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "messina.rules.routes" }}
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- if .Values.discovery.publishStatus }}
- {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end }}

{{- define "messina.rules.nodes" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
{{- end }}

{{- define "messina.rules.replicas" }}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
{{- end }}

{{- define "messina.rules.status" }}
- {apiGroups: [""], resources: [services], resourceNames: [{{ include "messina.name" . }}], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ include "messina.name" . }}], verbs: [get, update]}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "messina.metadata" . | nindent 2 }}
{{- range .Values.discovery.namespaces | default (list "") }}
{{- include "messina.role" (dict "root" $ "purpose" "routes" "namespace" .) }}
{{- end }}
{{- if .Values.drain.withNode }}
{{- include "messina.role" (dict "root" . "purpose" "nodes" "namespace" "") }}
{{- include "messina.role" (dict "root" . "purpose" "replicas" "namespace" .Release.Namespace) }}
{{- end }}
{{- if .Values.discovery.publishStatus }}
{{- include "messina.role" (dict "root" . "purpose" "status" "namespace" .Release.Namespace) }}
{{- end }}
