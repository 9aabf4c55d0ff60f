{{- /* A role for one `purpose`, granted to the account of `part`. With no `namespace` it covers the cluster. */}}
{{- define "messina.role" }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $name := printf "%s:%s:%s" .root.Release.Namespace (include "messina.partName" .) .purpose }}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $name }}
  {{- with $.namespace }}
  namespace: {{ . }}
  {{- end }}
  labels:
    {{- include "messina.labels" $ | nindent 4 }}
{{- if eq $object $kind }}
rules:
  {{- include (printf "messina.rules.%s" $.purpose) $.root | trim | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - {kind: ServiceAccount, name: {{ include "messina.account" $ }}, namespace: {{ $.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "messina.serviceAccount" }}
{{- $values := include "messina.accountValues" . | fromYaml }}
{{- if dig "create" true $values }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "messina.account" . }}
  namespace: {{ .root.Release.Namespace }}
  labels:
    {{- include "messina.labels" . | nindent 4 }}
  {{- with $values.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* A Lease is owned by this Service, or by the controller's Deployment. A create can't be limited by name. */}}
{{- define "messina.rules.lease" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ . }}], verbs: [get, update]}
{{- end }}

{{- define "messina.rules.routes" }}
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}

{{- define "messina.rules.nodes" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
{{- end }}

{{- /* Our own Service and its endpoints, which no tenant's backend may be. */}}
{{- define "messina.rules.addresses" }}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
- {apiGroups: [""], resources: [services], resourceNames: [{{ include "messina.name" . }}], verbs: [get]}
{{- end }}

{{- define "messina.rules.replicas" }}
{{- include "messina.rules.addresses" . }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{ include "messina.rules.lease" (printf "%s-turns" (include "messina.name" .)) }}
{{- end }}

{{- define "messina.rules.guards" }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ include "messina.name" . }}], verbs: [get]}
- {apiGroups: [apps], resources: [deployments], resourceNames: [{{ include "messina.name" . }}-controller], verbs: [get]}
{{ include "messina.rules.lease" (printf "%s-controller" (include "messina.name" .)) }}
{{- end }}

{{- define "messina.rules.reports" }}
{{- include "messina.rules.routes" . }}
- {apiGroups: [networking.k8s.io], resources: [ingresses/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "messina.rules.status" }}
{{- include "messina.rules.addresses" . }}
{{ include "messina.rules.lease" (include "messina.name" .) }}
{{- end }}

{{- /* A Namespace's labels decide whether a listener's selector admits its routes. */}}
{{- define "messina.rules.gatewayclasses" }}
- {apiGroups: [gateway.networking.k8s.io], resources: [gatewayclasses], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
{{- end }}

{{- define "messina.rules.gateways" }}
- {apiGroups: [gateway.networking.k8s.io], resources: [gateways, tlsroutes, tcproutes, referencegrants], verbs: [list, watch]}
{{- end }}

{{- define "messina.rules.gateway-ports" }}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
{{- end }}

{{- define "messina.rules.gatewayclass-status" }}
{{- include "messina.rules.gatewayclasses" . }}
- {apiGroups: [gateway.networking.k8s.io], resources: [gatewayclasses/status], verbs: [patch]}
{{- end }}

{{- define "messina.rules.gateway-status" }}
{{- include "messina.rules.routes" . }}
{{- include "messina.rules.gateways" . }}
- {apiGroups: [gateway.networking.k8s.io], resources: [gateways/status, tlsroutes/status, tcproutes/status], verbs: [patch]}
{{- end }}

{{- define "messina.rules.gateway-services" }}
{{- $name := printf "%s-gateways" (include "messina.name" .) }}
{{- include "messina.rules.addresses" . }}
- {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}], verbs: [get, list, watch, patch]}
{{ include "messina.rules.lease" $name }}
{{- end }}

{{- $own := .Release.Namespace }}
{{- $watched := .Values.discovery.namespaces | default (list "") }}
{{- include "messina.serviceAccount" (dict "root" .) }}
{{- range $watched }}
{{- include "messina.role" (dict "root" $ "purpose" "routes" "namespace" .) }}
{{- end }}
{{- if include "messina.controller.enabled" . }}
{{- include "messina.serviceAccount" (dict "root" . "part" "controller") }}
{{- end }}
{{- if .Values.drain.withNode }}
{{- include "messina.role" (dict "root" . "purpose" "nodes") }}
{{- include "messina.role" (dict "root" . "purpose" "replicas" "namespace" $own) }}
{{- include "messina.role" (dict "root" . "part" "controller" "purpose" "nodes") }}
{{- include "messina.role" (dict "root" . "part" "controller" "purpose" "guards" "namespace" $own) }}
{{- else }}
{{- include "messina.role" (dict "root" . "purpose" "addresses" "namespace" $own) }}
{{- end }}
{{- if .Values.discovery.publishStatus }}
{{- range $watched }}
{{- include "messina.role" (dict "root" $ "part" "controller" "purpose" "reports" "namespace" .) }}
{{- end }}
{{- include "messina.role" (dict "root" . "part" "controller" "purpose" "status" "namespace" $own) }}
{{- end }}
{{- if (.Values.gateway).enabled }}
{{- range $watched }}
{{- include "messina.role" (dict "root" $ "purpose" "gateways" "namespace" .) }}
{{- include "messina.role" (dict "root" $ "part" "controller" "purpose" "gateway-status" "namespace" .) }}
{{- end }}
{{- include "messina.role" (dict "root" . "purpose" "gatewayclasses") }}
{{- include "messina.role" (dict "root" . "purpose" "gateway-ports" "namespace" $own) }}
{{- include "messina.role" (dict "root" . "part" "controller" "purpose" "gatewayclass-status") }}
{{- include "messina.role" (dict "root" . "part" "controller" "purpose" "gateway-services" "namespace" $own) }}
{{- end }}
