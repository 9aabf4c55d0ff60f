# Rendered from the chart by deploy/render. Set the image before applying it.
apiVersion: v1
kind: Namespace
metadata:
  name: messina
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: messina/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: messina
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
---
# Source: messina/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: messina
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
data:
  messina.yaml: |
    routes: []
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: messina:messina:routes
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: messina:messina:nodes
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: messina:messina:routes
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: messina:messina:routes
subjects:
  - {kind: ServiceAccount, name: messina, namespace: messina}
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: messina:messina:nodes
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: messina:messina:nodes
subjects:
  - {kind: ServiceAccount, name: messina, namespace: messina}
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: messina:messina:replicas
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
# Source: messina/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: messina:messina:replicas
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: messina:messina:replicas
subjects:
  - {kind: ServiceAccount, name: messina, namespace: messina}
---
# Source: messina/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: messina
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
spec:
  type: LoadBalancer
  # No hop through another node, whose loss would cut connections unpaced; and clients keep their addresses.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
  ports:
    - {name: cql-9142, port: 9142}
---
# Source: messina/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: messina
  namespace: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: messina
      app.kubernetes.io/instance: messina
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 195
  template:
    metadata:
      labels:
        app.kubernetes.io/name: messina
        app.kubernetes.io/instance: messina
        app.kubernetes.io/version: "0.1.0"
    spec:
      serviceAccountName: messina
      terminationGracePeriodSeconds: 205
      # Service links would add variables that begin with MESSINA_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 9142
        runAsGroup: 9142
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: messina
          image: localhost/messina:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --kubernetes
            - --config=/etc/messina/messina.yaml
            - --listen=[::]:9142
            - --admin=[::]:9143
            - --admin-socket=/run/messina/admin.sock
            - --workers=2
            - --ingress-class=messina
            - --drain-delay=15s
            - --drain-window=180s
            - --drain-with-node=true
            - --replica-service=messina/messina
            - --log-format=json
          env:
            - name: MESSINA_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - containerPort: 9142
          livenessProbe:
            httpGet: {path: /healthz, port: 9143}
            periodSeconds: 10
            failureThreshold: 6
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: 9143}
            periodSeconds: 3
            failureThreshold: 2
            timeoutSeconds: 3
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/messina, readOnly: true}
            - {name: run, mountPath: /run/messina}
      volumes:
        - name: config
          configMap: {name: messina}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
# Source: messina/templates/ingressclass.yaml
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: messina
  labels:
    app.kubernetes.io/name: messina
    app.kubernetes.io/instance: messina
    app.kubernetes.io/version: "0.1.0"
spec:
  controller: messina/ingress-controller
