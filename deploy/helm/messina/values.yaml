image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: localhost/messina
  tag: ""                   # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# true: upgrades hand live connections to the new pod.
# false: the pod network. It passes the `restricted` Pod Security level, and upgrades by paced drain.
hostNetwork: true
# On the pod network, also publish the listen ports on the node. It needs updateStrategy.maxSurge: 0.
hostPorts: false

handover:
  enabled: null             # default: the same as hostNetwork
  secretName: ""            # a Secret with the key `secret`, which both pods must hold

updateStrategy:
  type: RollingUpdate
  maxSurge: 1
  maxUnavailable: 0
# default: 10 with hand-over; otherwise a whole drain, so that replicas drain one at a time
minReadySeconds: null

# The termination grace period is their sum and 10 s more.
drain:
  delaySeconds: 15
  windowSeconds: 180
  withNode: true            # drain when the node is cordoned or marked for removal

listenPorts: [9142]
adminPort: 9143
workers: 2

ingressClass:
  name: messina
  create: true              # false when taking over a class that exists

discovery:
  domainTemplate: ""        # as in "{cluster}.{namespace}.example.com"
  namespaces: []            # default: all. Otherwise RBAC covers these alone
  labelSelector: ""
  portRange: ""             # as in "20000-20099"; list those in use under service.extraPorts
  publishStatus: false      # write Ingress status addresses, and Events for refused objects

acceptProxyProtocol: []     # the balancer's CIDRs
logFormat: json
extraArgs: []

# The live part of the config file. Changing it restarts no pod.
config:
  routes: []

service:
  type: LoadBalancer
  annotations: {}
  loadBalancerClass: ""
  loadBalancerSourceRanges: []
  # Each of listenPorts is exposed as itself, and these too: {port: 443, targetPort: 9142}
  extraPorts: []

monitoring:
  podMonitor: false
  serviceMonitor: false
  prometheusRule: false
  labels: {}
  interval: 30s
  runbookBase: ""           # the URL of your copy of this repository, to put before docs/...

# Set a high one: the proxy should be the last thing evicted from a node.
priorityClassName: ""
# There are no limits: throttling adds latency to every query, and an OOM kill cuts every connection.
resources:
  requests: {cpu: 100m, memory: 64Mi}
tolerations: []
nodeSelector: {}
affinity: {}
podAnnotations: {}
podLabels: {}
