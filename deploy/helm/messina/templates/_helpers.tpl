{{- define "messina.name" -}}
{{- (contains "messina" .Release.Name | ternary .Release.Name (printf "%s-messina" .Release.Name)) | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "messina.selector" -}}
app.kubernetes.io/name: messina
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "messina.labels" -}}
{{ include "messina.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Ends with the labels, so that more can follow. */}}
{{- define "messina.metadata" -}}
name: {{ include "messina.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "messina.labels" . | nindent 2 }}
{{- end }}

{{/* "true", or empty. */}}
{{- define "messina.handover" -}}
{{- if kindIs "bool" .Values.handover.enabled | ternary .Values.handover.enabled .Values.hostNetwork }}true{{ end -}}
{{- end }}

{{/* Refuses what would stall a rollout, or quietly cut connections in one. */}}
{{- define "messina.validate" -}}
{{- $strategy := .Values.updateStrategy }}
{{- $rolls := eq $strategy.type "RollingUpdate" }}
{{- $surges := and $rolls (not (has (toString $strategy.maxSurge) (list "0" "0%"))) }}
{{- $replaces := not (has (toString $strategy.maxUnavailable) (list "0" "0%")) }}
{{- $handover := include "messina.handover" . }}
{{- if and $rolls (eq $surges $replaces) }}
  {{- fail "exactly one of updateStrategy.maxSurge and updateStrategy.maxUnavailable must be 0" }}
{{- else if and .Values.hostPorts .Values.hostNetwork }}
  {{- fail "hostPorts is for the pod network: with hostNetwork the ports are the node's already, and declaring them would keep the new pod Pending" }}
{{- else if and .Values.hostPorts $surges }}
  {{- fail "hostPorts needs updateStrategy.maxSurge 0: the old pod holds the port, so the new one would stay Pending" }}
{{- else if and $handover (not .Values.hostNetwork) }}
  {{- fail "handover needs hostNetwork: a pod's connections end with its network namespace" }}
{{- else if and .Values.hostNetwork $surges (not $handover) }}
  {{- fail "hostNetwork with maxSurge needs handover: the new pod could never bind its ports" }}
{{- else if and $handover $rolls (not $surges) }}
  {{- fail "handover needs updateStrategy.maxSurge above 0: the old pod would be gone before the new one starts" }}
{{- else if has (toString .Values.adminPort) (toStrings .Values.listenPorts) }}
  {{- fail "adminPort is one of listenPorts: no pod could start" }}
{{- else if and .Values.monitoring.podMonitor .Values.monitoring.serviceMonitor }}
  {{- fail "choose monitoring.podMonitor or monitoring.serviceMonitor: both would count everything twice" }}
{{- end }}
{{- end }}
