# Three gateways on PostgreSQL and two models, with monitoring and scaling.
# It expects the Gateway API, the Prometheus Operator, KEDA, a ReadWriteMany storage class, and these Secrets:
#   kubectl create secret generic warmline-database --from-literal=url=postgresql://USER:PASSWORD@HOST/NAME
#   kubectl create secret generic warmline-clients --from-file=keys
images:
  registry: registry.example.com

database: {secret: warmline-database}
auth:
  keys: {secret: warmline-clients}

gateway:
  replicas: 3
  settings:
    aliases: {fast: Qwen/Qwen3-4B-Instruct-2507}
    tenant_defaults: {concurrency: 64}
    gpu_hour_price: 2.5

engineDefaults:
  storage: {size: 100Gi, storageClass: shared, accessMode: ReadWriteMany}

models:
  - model: Qwen/Qwen3-Coder-30B-A3B-Instruct
    name: coder
    gpus: 2
    maxModelLen: 131072
    # Room for a RAM tier beside GPUs of 80 GB.
    resources:
      requests: {memory: 224Gi}
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
  - model: Qwen/Qwen3-4B-Instruct-2507
    name: fast
    replicas: 2
    maxModelLen: 65536
    kvCacheGiB: 12
    kvOffloadGiB: 48

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]

networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateways}

monitoring:
  serviceMonitors: true
  alerts: true
  dashboard: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
