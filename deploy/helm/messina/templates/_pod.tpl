{{/* What the pods have in common. */}}

{{/* It passes the `restricted` Pod Security level. */}}
{{- define "messina.pod.security" -}}
# Service links would add variables that begin with MESSINA_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 9142
  runAsGroup: 9142
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "messina.container.security" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* For a pod that runs our image. */}}
{{- define "messina.pod.common" -}}
{{ include "messina.pod.security" . }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "messina.container.common" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "messina.container.security" . }}
{{- end }}

{{/* The proxy and its anchor run on the same nodes. Autoscalers must evict the guard alone, or the drain would come out of turn. */}}
{{- define "messina.daemon.annotations" -}}
cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
{{- end }}

{{- define "messina.daemon.placement" -}}
tolerations:
  - {key: karpenter.sh/disrupted, operator: Exists}
  - {key: karpenter.sh/disruption, operator: Exists}
  - {key: karpenter.sh/rebooting, operator: Exists}
  {{- with .Values.tolerations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- range $key := list "nodeSelector" "affinity" }}
{{- with index $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* For the proxy, and for the controller, which must know what ports the proxies hold and what they serve. */}}
{{- define "messina.env" -}}
{{- with include "messina.metadataPort" . }}
- name: MESSINA_METADATA_LISTEN
  value: "[::]:{{ . }}"
{{- with $.Values.metadata.advertisePort }}
- name: MESSINA_METADATA_PORT
  value: {{ int . | quote }}
{{- end }}
{{- end }}
{{- if .Values.discovery.serveHttpIngresses }}
- name: MESSINA_SERVE_HTTP_INGRESSES
  value: "true"
{{- end }}
{{- if (.Values.gateway).enabled }}
{{- include "messina.gateway.env" . }}
{{- end }}
{{- with .Values.extraEnvs }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The controller takes these too, so that it accepts the same extraArgs and judges routes as the proxies do. */}}
{{- define "messina.args" -}}
- --kubernetes
- --config=/etc/messina/messina.yaml
{{- range .Values.listenPorts }}
- --listen=[::]:{{ . }}
{{- end }}
- --admin=[::]:{{ .Values.adminPort }}
- --ingress-class={{ .Values.ingressClass.name }}
- --drain-delay={{ .Values.drain.delaySeconds }}s
- --drain-window={{ .Values.drain.windowSeconds }}s
- --log-format={{ .Values.logFormat }}
{{- if include "messina.handover" . }}
- --handover=@{{ .Release.Namespace | trunc 40 }}/{{ include "messina.name" . }}
{{- end }}
{{- range $flag, $value := dict
      "domain-template" .Values.discovery.domainTemplate
      "namespace" (join "," .Values.discovery.namespaces)
      "label-selector" .Values.discovery.labelSelector
      "port-range" .Values.discovery.portRange
      "accept-proxy-protocol" (join "," .Values.acceptProxyProtocol) }}
{{- if $value }}
- {{ printf "--%s=%s" $flag $value | quote }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
