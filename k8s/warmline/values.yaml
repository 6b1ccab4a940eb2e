images:
  # Where you pushed `warmline` and `warmline-engine`. Required: no image is published.
  registry: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# By default the release's name, followed by "-warmline" unless it holds that word.
fullnameOverride: ""
# "::" where pods have only IPv6 addresses.
listenAddress: 0.0.0.0

auth:
  # A Secret with `secret`, `admin-key` and `engine-key`. Without one, the chart makes it once and keeps it.
  # Give one wherever the chart is rendered without a cluster, as by `helm template` and Argo CD.
  existingSecret: ""
  # A Secret that holds clients' keys, one TENANT:KEY a line. A change needs no restart.
  keys: {secret: "", key: keys}

# A Secret that holds a postgresql:// URL. Without one, the gateway keeps SQLite on `gateway.storage`.
database: {secret: "", key: url}

# A Secret that holds a Hugging Face token, for a gated model's weights and tokenizer.
huggingFace: {secret: "", key: token}

gateway:
  # More than one needs `database`.
  replicas: 1
  # Gateway settings, as in its YAML file: policies, tenants, aliases and so on.
  # A change to those that reload (see docs/settings.md) replaces no pod.
  settings: {}
  # With `database`, it serves on for `noticeSeconds` after SIGTERM, while balancers learn of it.
  # Calls in progress then have `drainSeconds`.
  noticeSeconds: 15
  drainSeconds: 300
  service: {type: ClusterIP, port: 8000, annotations: {}}
  # For SQLite. The claim outlasts `helm uninstall`.
  storage: {existingClaim: "", size: 10Gi, storageClass: ""}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # A whole image reference, in place of the one from `images`.
  image: ""
  # The chart lets this account read the engines' addresses. Without `create`, give the name of one that exists.
  serviceAccount: {create: true, name: "", annotations: {}}
  # Whole container specs. Sidecars start after the init containers and before the gateway, and stop after it.
  initContainers: []
  sidecars: []
  env: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {runAsUser: 2000, runAsGroup: 2000, fsGroup: 2000}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Each has a `model`, which is a hub name or a folder under /models, and any of the keys of `engineDefaults`.
# `name` names its objects, and `servedName` is what clients call it. Both follow `model` by default.
models:
  - model: Qwen/Qwen3-4B-Instruct-2507

engineDefaults:
  # For a model that embeds, reranks or classifies. It gets no KV tier, takes neither `maxModelLen` nor
  # `kvCacheGiB` from these defaults, and scales by `runningCalls`.
  pooling: false
  replicas: 1
  # For each replica. It is also the tensor-parallel size.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # 0 is the longest that fits. Set it if the GPUs differ, as the shortest context moves the gateway's cuts.
  maxModelLen: 0
  # The KV cache on each GPU. 0 is all the memory that is free.
  kvCacheGiB: 0
  # The RAM tier. `auto` sizes it from the memory that you request in `resources`, and 0 is no tier.
  # A number is added to the default request.
  kvOffloadGiB: auto
  # A ReadWriteMany claim in which replicas share their KV cache, so that a move or a rollout costs no prefill.
  # The bounds are for the whole claim. Unless you size the RAM tier, it adds 16 GiB a GPU to the default request.
  kvDir: {existingClaim: "", maxGiB: 256, maxHours: 24}
  # /dev/shm, besides the RAM tier.
  shmGiB: 4
  # More flags for vLLM. They override the chart's and Warmline's.
  extraArgs: []
  # Mounted at /models, where downloads go too. With neither a claim nor a size, each new pod downloads again.
  # `compileCache` keeps compiled kernels there too. Turn it off if the volume is read-only.
  storage: {existingClaim: "", size: "", storageClass: "", accessMode: ReadWriteOnce, compileCache: true}
  # The longest that the download and the start may take.
  startupSeconds: 1800
  # A terminating pod serves its own conversations for `lingerSeconds`. Calls then have `drainSeconds`.
  lingerSeconds: 60
  drainSeconds: 300
  # Each replica is stopped before its successor starts. With spare GPUs, swap the first two values.
  rollout: {maxSurge: 0, maxUnavailable: 1, minReadySeconds: 30}
  autoscaling:
    # Needs KEDA, `monitoring.serviceMonitors` and `monitoring.prometheusUrl`. It replaces `replicas`.
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The targets, for each replica.
    claimedShare: 0.7
    waitingCalls: 2
    runningCalls: 8
    # Each replica that goes takes warm conversations with it, so at most one goes in this time.
    scaleDownSeconds: 900
  # Unless you set them, the requests are 4 cores and 12 GiB for each GPU, plus /dev/shm, which leaves no room
  # for a RAM tier. For one, request at least 8 GiB for each GPU plus 1.25 times the GPUs' KV cache.
  resources: {}
  image: ""
  # With neither `create` nor a name, the namespace's default account. A created one is named after the model's
  # objects unless you name it. `mountToken` gives the pod its API token, which vLLM does not need.
  serviceAccount: {create: false, name: "", annotations: {}, mountToken: false}
  # As the gateway's. They can mount the volume `models`.
  initContainers: []
  sidecars: []
  env: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {runAsUser: 2000, runAsGroup: 0, fsGroup: 2000}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

networkPolicy:
  enabled: true
  # Peers that may call the gateway. None means anyone, who still needs a key.
  clients: []
  # Peers that may scrape, if `monitoring.serviceMonitors` is on. They can reach all that an engine serves.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

# At most one gateway, and one replica of each model, is evicted at a time.
disruptionBudgets: true

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Add /console and /admin to use the console from outside, and /tokenize, /classify and so on as needed.
  paths: [/v1, /v2]
  # These are added to the chart's, which set ingress-nginx up for streams.
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1, /v2]

monitoring:
  # The first two need the Prometheus Operator, and the third Grafana's dashboard sidecar.
  serviceMonitors: false
  alerts: false
  dashboard: false
  # For the objects above, so that your Prometheus selects them.
  labels: {}
  interval: 15s
  # Where you publish docs/runbook.md, for each alert's link.
  runbookUrl: ""
  # Where KEDA asks.
  prometheusUrl: ""

# More objects. Each is rendered as a template.
extraObjects: []
