{{/*
`helm upgrade --reuse-values` takes its defaults from the chart that is installed. So a value that the first chart
lacked may be missing, and the templates repeat its default.

A helper that takes a dict wants `root`, and may be given `part`: anchor, controller or guard. No part is the proxy.
*/}}

{{- define "messina.name" -}}
{{- (contains "messina" .Release.Name | ternary .Release.Name (printf "%s-messina" .Release.Name)) | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "messina.partName" -}}
{{- list (include "messina.name" .root) .part | compact | join "-" -}}
{{- end }}

{{/* Each part has its own name label, so that a selector of the proxies matches nothing else. */}}
{{- define "messina.selector" -}}
app.kubernetes.io/name: {{ list "messina" .part | compact | join "-" }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end }}

{{/* With `labels` too, if given. Those that tell the parts apart can't be overridden. */}}
{{- define "messina.labels" -}}
{{- $labels := dict "app.kubernetes.io/version" .root.Chart.AppVersion }}
{{- $fixed := include "messina.selector" . | fromYaml }}
{{- with .part }}{{ $_ := set $fixed "app.kubernetes.io/component" . }}{{ end }}
{{- $common := .root.Values.commonLabels | default dict }}
{{- mergeOverwrite $labels $common (.labels | default dict) $fixed | toYaml }}
{{- end }}

{{- define "messina.metadata" -}}
name: {{ include "messina.partName" . }}
namespace: {{ .root.Release.Namespace }}
labels:
  {{- include "messina.labels" . | nindent 2 }}
{{- end }}

{{/* The values of the proxy's ServiceAccount, or of the controller's. */}}
{{- define "messina.accountValues" -}}
{{- $section := empty .part | ternary .root.Values .root.Values.controller }}
{{- ($section).serviceAccount | default dict | toYaml }}
{{- end }}

{{- define "messina.account" -}}
{{- (include "messina.accountValues" . | fromYaml).name | default (include "messina.partName" .) }}
{{- end }}

{{- define "messina.drainSeconds" -}}
{{- add .Values.drain.delaySeconds .Values.drain.windowSeconds }}
{{- end }}

{{/* Empty if /metadata is not served. */}}
{{- define "messina.metadataPort" -}}
{{- if (.Values.metadata).enabled }}{{ .Values.metadata.port | default 9144 | int }}{{ end -}}
{{- end }}

{{/* These two are "true", or empty. */}}
{{- define "messina.handover" -}}
{{- if kindIs "bool" .Values.handover.enabled | ternary .Values.handover.enabled .Values.hostNetwork }}true{{ end -}}
{{- end }}

{{- define "messina.controller.enabled" -}}
{{- if or .Values.drain.withNode .Values.discovery.publishStatus (.Values.gateway).enabled }}true{{ end -}}
{{- end }}
