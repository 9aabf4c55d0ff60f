apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "messina.metadata" . | nindent 2 }}
data:
  messina.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
