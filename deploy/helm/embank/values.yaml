# A string may be written as a number or a boolean. Quote one such as "1.10" or "007", whose zeros
# YAML drops before the chart sees it.
image:
  repository: embank # Built from the Dockerfile, and pushed to a registry of yours.
  tag: "" # The chart's appVersion by default.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names.

# A bucket, or a volume that every server mounts at /store, read-only unless `allowWrites` is set.
store:
  s3:
    url: "" # Such as s3://models/embank. With it, the values for a volume do not apply.
    region: ""
    endpoint: "" # For a server other than Amazon's.
    secretName: "" # With AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; or see `serviceAccount`.
    cacheVolume: {} # Any volume source, for each pod's copy of its tables; an emptyDir by default.
  # Pods on several nodes need a ReadWriteMany volume with POSIX locks.
  existingClaim: ""
  volume: {} # Or any volume source, such as {csi: {...}}.
  subPath: ""
  # Whether only one node can mount it, so that all servers must run there. By default, whether its
  # claim is ReadWriteOnce. Set it for such an `existingClaim` if you use `helm template`.
  oneNode: null
  # With neither, the chart makes this claim, and leaves it behind when it is uninstalled.
  claim:
    size: 20Gi
    accessModes: [ReadWriteOnce]
    storageClassName: ""

# The one server or, with `shards`, what each shard starts from.
server:
  replicas: 1
  workers: 1
  gpus: 0 # Of nvidia.com/gpu, for each pod. Each gets a worker, even if `workers` is less.
  # A server has a thread for each core of limits.cpu or, without that, of its node; 16 at most.
  resources:
    requests: {cpu: 1, memory: 2Gi}
  startupTimeoutSeconds: 900 # To load the tables, before a rollout counts as stalled; 600 at least.
  # Unless it says otherwise, a new pod is ready before an old one stops (maxSurge 1, maxUnavailable
  # 0). With gpus, maxUnavailable is 1, so that a rollout needs no spare GPU.
  strategy: {}
  maxUnavailable: 1 # The disruption budget, where there is more than one replica.
  autoscaling:
    enabled: false
    maxReplicas: 8 # `replicas` is the least.
    targetCpuPercent: 60
    metrics: [] # In the place of the CPU target.
  extraArgs: [] # Such as --skip-unloadable or --threads=4.
  env: []
  initContainers: [] # They may mount the volume named `store`.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each shard by its name, with its `tables` and any value of `server` that differs. A glob matches
# whole names, so tables that are imported under a prefix, such as tue/user_age, need `*/` in it:
#   users: {tables: ["*/user_*"], replicas: 2}
#   items: {tables: ["*/movies", genres], replicas: 3, gpus: 1}
# With `partitions: N`, a shard is N Deployments, each with a share of the partitioned tables and
# all of the others. It may then leave out `tables`. See docs/helm.md before you change N.
#   ids: {tables: ["*/item_id"], partitions: 4, replicas: 2}
shards: {}

# It runs if there are shards.
router:
  replicas: 2
  workers: 1
  resources:
    requests: {cpu: 1, memory: 512Mi}
  startupTimeoutSeconds: 60
  strategy: {}
  maxUnavailable: 1
  autoscaling:
    enabled: false
    maxReplicas: 16
    targetCpuPercent: 60
    metrics: []
  extraArgs: []
  env: []
  initContainers: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A CronJob that does what servers with a read-only store cannot, such as removing erased rows.
upkeep:
  enabled: null # By default, on for a volume without `allowWrites`.
  schedule: "17 * * * *"
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  env: [] # Such as a key that may write, for a bucket that the servers may only read.
  podAnnotations: {}

# Only pods in the release's namespace reach its ports, and these NetworkPolicy peers.
networkPolicy:
  enabled: true
  callers: [] # Such as {namespaceSelector: {matchLabels: {team: ranking}}}.
  scrapers: [] # Of the metrics, which name every table and caller.

allowWrites: false # Needs `tokens`, client certificates or `allowAnonymousWrites`.
allowAnonymousWrites: false

tls:
  secretName: "" # With tls.crt and tls.key. Shards and client certificates also need ca.crt.
  requireClientCertificates: false
  serverName: "" # What the router expects in the certificate; SERVICE.NAMESPACE.svc by default.

tokens:
  secretName: ""
  # The keys of that secret that are used. Without readKey and accessKey, reading needs no token.
  readKey: "" # Tokens, one a line.
  writeKey: ""
  accessKey: "" # In the place of those two, a file of named callers; see docs/teams.md.
  routerKey: "" # A token that may read every table, with which the router lists the shards' tables.

serviceAccount:
  annotations: {} # Such as eks.amazonaws.com/role-arn, for a pod identity.

service:
  type: ClusterIP
  annotations: {}

listenHost: 0.0.0.0 # "[::]" on IPv6.
maxConnectionAgeSeconds: 60 # Clients reconnect this often, and so find new pods.
drainDelaySeconds: 5 # A stopping pod serves on while endpoints and routers let go of it.
drainTimeoutSeconds: 20
logFormat: json

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
