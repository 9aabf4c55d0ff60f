image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: localhost/messina
  tag: ""                   # default: the chart's appVersion
  digest: ""                # as in "sha256:..."; it overrides the tag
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

# The Service selects an anchor pod on each node, so that the node stays healthy while its proxy is replaced.
# Anchors are never replaced by an upgrade: see docs/nodes.md before you change these, or where the proxy runs.
anchor:
  enabled: null             # default: the same as handover.enabled
  # Whether the Service selects them. By default Helm looks, and waits until they are ready.
  # `helm template` can't look: set false for the first of the two steps from a release without anchors.
  selected: null
  # No node is healthy until it can pull this. With only a private registry, copy it there before you install.
  image: registry.k8s.io/pause:3.10
  pullSecrets: []
  resources:
    requests: {cpu: 1m, memory: 8Mi}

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
  withNode: true            # drain when the node is cordoned or marked for removal, and make its removal wait
  maxConcurrentNodes: 1     # how many nodes close connections at once; the others wait their turn

# A pod on each node whose eviction lasts until the node has drained.
guard:
  gracePeriodSeconds: null  # the longest wait; default: three whole drains and 15 s, and at least 600
  # Requests count against a node when an autoscaler asks whether it is needed. Set them only for a quota.
  resources: {}
  # Its own node's taints are tolerated already. cluster-autoscaler removes a pool's last node only if the guard
  # tolerates some other node too.
  tolerations: []

# It makes the guards and the Gateways' Services, and writes status.
# It runs with drain.withNode, gateway.enabled or discovery.publishStatus.
controller:
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector: {kubernetes.io/os: linux}
  affinity: {}
  tolerations: null         # default: those of the proxy's that name a key
  serviceAccount: {create: true, name: "", annotations: {}}

listenPorts: [9142]
adminPort: 9143
workers: 2

# HTTPS /metadata, which drivers with a secure connect bundle ask first.
metadata:
  enabled: false
  port: 9144                # on the proxy and on the Service. Bundles name it
  advertisePort: null       # the port that it tells drivers to dial for CQL; default: the first of listenPorts

ingressClass:
  name: messina
  create: true              # false when taking over a class that exists

# The Gateway API's TLSRoutes and TCPRoutes: see docs/gateway.md. Each Gateway gets a Service with the settings
# under `service`. Turning this off deletes those Services, and so their load balancers, at once.
gateway:
  enabled: false
  className: messina
  createClass: true
  controllerName: messina/gateway-controller    # each installation in a cluster needs its own
  namespaces: []            # those that may have a Gateway; default: all
  ports: 28000-28999        # where the proxies listen for Gateways, on every node
  infrastructureKeys: []    # the labels and annotations that a Gateway may put on its Service
  # Those of service.annotations that only the chart's own Service gets. The well-known ones that name
  # one address or one DNS record are left out already.
  omitServiceAnnotations: []

discovery:
  domainTemplate: ""        # as in "{cluster}.{namespace}.example.com"
  namespaces: []            # default: all. Otherwise RBAC covers these alone, and for Gateways all Namespaces and classes
  labelSelector: ""
  portRange: ""             # as in "20000-20099"; list those in use under service.extraPorts
  publishStatus: false      # write Ingress status addresses, and Events for refused objects
  serveHttpIngresses: false # also serve Ingresses that are not marked for passthrough and look as if they were for HTTP

# As in "10s": check healthy backends too. Each check is a line in a database's log. By default only ejected ones are checked.
healthCheckInterval: ""

acceptProxyProtocol: []     # the balancer's CIDRs
logFormat: json
usageInterval: ""           # as in "1m": log each active tenant's bytes and connections this often
# For the proxy. The controller gets these two as well, so that it judges routes as the proxies do.
extraArgs: []
extraEnvs: []
# For the proxy.
extraVolumes: []
extraVolumeMounts: []
# More objects to install, as maps or as strings. They may use templates.
extraObjects: []

# The live part of the config file. Changing it restarts no pod.
config:
  routes: []
  # pinDomain: ["{namespace}.example.com"]    # every namespace gets its own domain
  # pinPort: [20001=shop]
  # tenants:
  #   shop: {allowSources: [198.51.100.0/24]}
  #   blog: {suspended: true}
  # clusters:
  #   - domain: cql.shop.example.com
  #     seeds: [192.0.2.11:9142]
  #     login: {ca: /etc/messina-clusters/shop/ca.crt}

# Secrets of this namespace that hold the files of config.clusters. Each is mounted in the proxy at
# /etc/messina-clusters/<name>/. Changing this list upgrades the pods, and changing a Secret does not.
clusterSecrets: []

service:
  type: LoadBalancer
  annotations: {}
  labels: {}
  # Warning: with Cluster, clients come through other nodes too. Removing any node then cuts connections unpaced,
  # a balancer can't tell that a node is draining, and client addresses are lost.
  externalTrafficPolicy: Local
  externalIPs: []
  ipFamilyPolicy: ""        # as in PreferDualStack
  ipFamilies: []
  loadBalancerClass: ""
  loadBalancerIP: ""
  loadBalancerSourceRanges: []
  nodePorts: {}             # by the Service's port: {9142: 30142}
  # Each of listenPorts is exposed as itself, and these too: {port: 443, targetPort: 9142}
  extraPorts: []

monitoring:
  podMonitor: false
  serviceMonitor: false
  prometheusRule: false
  labels: {}
  interval: 30s
  runbookBase: ""           # the URL of your copy of this repository, to put before docs/...

# The account of the proxies and the guards. With create: false, name one that exists.
serviceAccount: {create: true, name: "", annotations: {}}
# For every object, and every pod but the anchors.
commonLabels: {}

# Set a high one: the proxy should be the last thing evicted from a node. Its value must not be below -10.
priorityClassName: ""
# There are no limits: throttling adds latency to every query, and an OOM kill cuts every connection.
resources:
  requests: {cpu: 100m, memory: 64Mi}
tolerations: []
nodeSelector: {}
affinity: {}
podAnnotations: {}
podLabels: {}
