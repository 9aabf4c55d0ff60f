{{- if (.Values.gateway).enabled }}
# The controller keeps its record of allotted ports here too, under the key `ports`.
# This object owns the Gateways' Services: to delete it is to delete their load balancers.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "messina.name" . }}-gateways
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "messina.labels" (dict "root" .) | nindent 4 }}
data:
  service: |
    {{- include "messina.gateway.service" . | trim | nindent 4 }}
{{- if and (dig "createClass" true .Values.gateway) (not (include "messina.gateway.lacksCrds" .)) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata:
  name: {{ .Values.gateway.className | default "messina" }}
  labels:
    {{- include "messina.labels" (dict "root" .) | nindent 4 }}
spec:
  controllerName: {{ include "messina.gateway.controllerName" . }}
{{- end }}
{{- end }}
