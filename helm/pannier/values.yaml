# Every value of the library chart, ../pannier-sidecar/values.yaml, can also be set at this level:
# image, resources, env and so on. These four are the ones that most fleets need.

# The sidecars' settings, as in pannier.yaml.
settings: {}
# Runs with no Redis. Replicas then cannot invalidate each other.
standalone: false
redis:
  url: ""
  # A Secret in this namespace that holds `password`.
  existingSecret: ""
# A port for the application's Redis clients, in front of its own Redis. It needs no `redis`.
redisProxy:
  url: ""
  existingSecret: ""

# For the pods that this chart runs or injects, as a list of `name: SECRET`.
imagePullSecrets: []

# One Redis with no password and no persistence, for trying things out.
devRedis:
  enabled: false
  image: redis:7.4-alpine
  maxMemory: 128Mi

# Adds the sidecar to this namespace's new pods that have the label `pannier/inject: LABEL_VALUE`.
# Needs Kubernetes 1.36, or 1.34 with MutatingAdmissionPolicy turned on.
injection:
  enabled: false
  # Give each release in one namespace a value of its own.
  labelValue: "true"

# The next two need the Prometheus Operator. `labels` are those by which it selects them.
podMonitor:
  enabled: false
  labels: {}
  # Grafana's data source assumes 15s unless it is told otherwise.
  interval: 15s
  # Where the fleet's pods run. The default is this namespace.
  namespaces: []

alerts:
  enabled: false
  labels: {}
  # The share of reads that may reach an origin.
  maxOriginShare: 0.01
  # How long a write may wait in a write-behind queue.
  maxWriteBehindSeconds: 60

# A ConfigMap for Grafana's dashboard loader, which finds it by its labels.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# Lets only `scrapers` reach the ops port of the fleet's pods.
networkPolicy:
  enabled: false
  # NetworkPolicy peers. The default is every pod of the namespace `monitoring`.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # Required, since a policy closes all other ports of a pod: the application's TCP ports, which
  # stay open to all, or [] if policies of its own open them.
  appPorts: null

# A small web application with the sidecar, in a fleet of its own on the same Redis.
example:
  enabled: false
  replicas: 2
