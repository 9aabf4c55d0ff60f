{{- if include "messina.controller.enabled" . }}
{{- $name := include "messina.name" . }}
{{- $part := dict "root" . "part" "controller" }}
{{- $controller := .Values.controller | default (dict
      "resources" (dict "requests" (dict "cpu" "10m" "memory" "32Mi"))
      "nodeSelector" (dict "kubernetes.io/os" "linux")) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "messina.metadata" $part | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 1 $controller }}
  # A pod that can't start must not replace one that works.
  minReadySeconds: 3
  selector:
    matchLabels:
      {{- include "messina.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "messina.labels" $part | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
        {{- if .Values.drain.withNode }}
        # It travels with this pod, so guards change only once a controller of the same image runs.
        messina/guard-template: {{ include "messina.guard.template" . | fromYaml | toJson | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "messina.account" $part }}
      {{- include "messina.pod.common" . | nindent 6 }}
      {{- range $key := list "nodeSelector" "affinity" }}
      {{- with index $controller $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations:
        # It has to outlive a dead node in order to clear that node's guard away.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- if kindIs "slice" $controller.tolerations }}
        {{- range $controller.tolerations }}
        - {{ toJson . }}
        {{- end }}
        {{- else }}
        {{- range .Values.tolerations }}
        {{- /* A pod that tolerates a node's removal would come back to the node that evicted it. */}}
        {{- if and .key (not (regexMatch "^(node.kubernetes.io/|karpenter.sh/|ToBeDeleted)" .key)) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
        {{- end }}
      containers:
        - name: controller
          {{- include "messina.container.common" . | nindent 10 }}
          args:
            - controller
            - --daemon-set={{ $name }}
            - --deployment={{ include "messina.partName" $part }}
            {{- if .Values.drain.withNode }}
            - --guard-template=/etc/messina-guard/pod.json
            {{- end }}
            {{- if .Values.discovery.publishStatus }}
            - --publish-service={{ .Release.Namespace }}/{{ $name }}
            {{- end }}
            {{- if (.Values.gateway).enabled }}
            - --replica-service={{ .Release.Namespace }}/{{ $name }}
            {{- end }}
            {{- include "messina.args" . | nindent 12 }}
          {{- with include "messina.env" . }}
          env: {{- trim . | nindent 12 }}
          {{- end }}
          resources: {{- $controller.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/messina, readOnly: true}
            - {name: guard, mountPath: /etc/messina-guard, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: guard
          downwardAPI:
            items:
              - path: pod.json
                fieldRef: {fieldPath: "metadata.annotations['messina/guard-template']"}
{{- end }}
