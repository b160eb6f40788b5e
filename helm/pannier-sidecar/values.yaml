# `false` leaves the sidecar out, and gives the application `PANNIER_ADDRESS=off`.
enabled: true

# The sidecar's settings, as in pannier.yaml. They go into a ConfigMap, so write a secret as
# ${VARIABLE} and set the variable in `env`.
settings: {}

# Runs with no Redis. Replicas then cannot invalidate each other.
standalone: false

redis:
  # redis://host:port or rediss://host:port. Redis's other settings go in `settings.redis`.
  url: ""
  # A Secret in the pod's namespace, and its keys. An empty key is not read. The password is
  # mounted as a file, so it can change without a restart.
  existingSecret: ""
  passwordKey: password
  usernameKey: ""
  # A whole URL, credentials included, in place of `url` and the two keys above.
  urlKey: ""

# A port for the application's Redis clients, in front of its own Redis: see docs/redis-proxy.md.
# `url` or `urlKey` turns it on, and it needs no `redis` above.
redisProxy:
  # The application's Redis and database. Its other settings go in `settings.redis_proxy`.
  url: ""
  # The application's own login. These are as under `redis`.
  existingSecret: ""
  passwordKey: password
  usernameKey: ""
  urlKey: ""
  # The host:port that the application is given in place of the proxy's while `enabled` is false.
  # The default is that of a plain redis:// `url`.
  directAddress: ""

postgres:
  # A Secret whose password is mounted as a file, for each `dsn` in `settings` that has neither
  # `password` nor `password_file` beside it.
  existingSecret: ""
  passwordKey: password

image:
  repository: pannier
  tag: 0.3.0
  # Wins over `tag`.
  digest: ""
  pullPolicy: IfNotPresent

# The value of the pod label `pannier/fleet`, by which pods are scraped and alerts are grouped.
# The default is the release's name.
fleet: ""

# A native sidecar or an ordinary container. `auto` is native from Kubernetes 1.29.
native: auto
# How long an ordinary container keeps serving after its pod is told to stop.
stopDelaySeconds: 15

# `small` has 24 MiB of L1 and tighter `settings.limits`, and takes 238Mi in place of 528Mi.
# Whatever you set yourself wins over the profile.
profile: default

# Unless set here, the memory limit follows `settings.l1.max_bytes`, and the request equals it.
resources:
  requests:
    # Enough for about 1,000 reads a second: see `python -m benchmarks.sizing`.
    cpu: 100m
# The part of that limit that is for calls in flight, and for commands run in the container.
memoryHeadroom: 128Mi

# The sidecar of a Job or CronJob. It has the `settings` above, but for what follows.
job:
  l1Bytes: 1MiB
  # How long the pod stays after its work, if Redis is away and invalidations are still to be logged.
  waitSeconds: 120
  # In place of `resources`. Unless set here, the memory limit follows `l1Bytes`.
  resources:
    requests:
      cpu: 50m
      memory: 96Mi

# Runs as user 65532, whoever the pod runs as. Turn it off where the cluster assigns users.
fixedUser: true
# The restricted Pod Security profile.
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# More for the sidecar's container, such as a database's DSN or a CA's certificate.
env: []
envFrom: []
volumes: []
volumeMounts: []
