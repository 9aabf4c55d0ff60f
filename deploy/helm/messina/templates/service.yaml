apiVersion: v1
kind: Service
metadata:
  {{- include "messina.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if ne .Values.service.type "ClusterIP" }}
  # No hop through another node, whose loss would cut connections unpaced; and clients keep their addresses.
  externalTrafficPolicy: Local
  {{- end }}
  {{- range $key := list "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- with index $.Values.service $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "messina.selector" . | nindent 4 }}
  ports:
    {{- range .Values.listenPorts }}
    - {name: cql-{{ . }}, port: {{ . }}}
    {{- end }}
    {{- range .Values.service.extraPorts }}
    - {name: cql-{{ .port }}, port: {{ .port }}, targetPort: {{ .targetPort | default .port }}}
    {{- end }}
