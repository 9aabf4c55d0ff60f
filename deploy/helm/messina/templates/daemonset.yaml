{{- include "messina.validate" . }}
{{- $name := include "messina.name" . }}
{{- $handover := include "messina.handover" . }}
{{- $secret := and $handover .Values.handover.secretName }}
{{- $drainSeconds := add .Values.drain.delaySeconds .Values.drain.windowSeconds }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "messina.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "messina.selector" . | nindent 6 }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      maxSurge: {{ .Values.updateStrategy.maxSurge }}
      maxUnavailable: {{ .Values.updateStrategy.maxUnavailable }}
    {{- end }}
  {{- if not (kindIs "invalid" .Values.minReadySeconds) }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  {{- else }}
  minReadySeconds: {{ empty $handover | ternary $drainSeconds 10 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "messina.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      # Service links would add variables that begin with MESSINA_.
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with index $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 9142
        runAsGroup: 9142
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: messina
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --kubernetes
            - --config=/etc/messina/messina.yaml
            {{- range .Values.listenPorts }}
            - --listen=[::]:{{ . }}
            {{- end }}
            - --admin=[::]:{{ .Values.adminPort }}
            - --admin-socket=/run/messina/admin.sock
            - --workers={{ .Values.workers }}
            - --ingress-class={{ .Values.ingressClass.name }}
            - --drain-delay={{ .Values.drain.delaySeconds }}s
            - --drain-window={{ .Values.drain.windowSeconds }}s
            - --drain-with-node={{ .Values.drain.withNode }}
            - --replica-service={{ .Release.Namespace }}/{{ $name }}
            - --log-format={{ .Values.logFormat }}
            {{- if $handover }}
            - --handover=@{{ .Release.Namespace | trunc 40 }}/{{ $name }}
            {{- end }}
            {{- if $secret }}
            - --handover-secret-file=/etc/messina-handover/secret
            {{- end }}
            {{- if .Values.discovery.publishStatus }}
            - --publish-service={{ .Release.Namespace }}/{{ $name }}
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
          env:
            - name: MESSINA_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- if not .Values.hostNetwork }}
          ports:
            {{- range .Values.listenPorts }}
            - containerPort: {{ . }}
              {{- if $.Values.hostPorts }}
              hostPort: {{ . }}
              {{- end }}
            {{- end }}
          {{- end }}
          {{- range $probe, $it := dict "livenessProbe" (list "/healthz" 10 6) "readinessProbe" (list "/readyz" 3 2) }}
          {{ $probe }}:
            {{- if $.Values.hostNetwork }}
            # Two pods share the admin port during a rollout; the socket reaches this one.
            exec:
              command: [/messina, health, --admin=/run/messina/admin.sock{{ if eq $probe "readinessProbe" }}, --ready{{ end }}]
            {{- else }}
            httpGet: {path: {{ index $it 0 }}, port: {{ $.Values.adminPort }}}
            {{- end }}
            periodSeconds: {{ index $it 1 }}
            failureThreshold: {{ index $it 2 }}
            timeoutSeconds: 3
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/messina, readOnly: true}
            - {name: run, mountPath: /run/messina}
            {{- if $secret }}
            - {name: handover, mountPath: /etc/messina-handover, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- if $secret }}
        - name: handover
          secret: {secretName: {{ $secret }}}
        {{- end }}
