# Written by k8s/render from k8s/examples/one-gpu.yaml. Do not edit.
---
# Source: warmline/templates/network-policies.yaml
# vLLM's key leaves routes open that run inference, and a direct call would have no tenant's salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmline-engines
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: gateway
              app.kubernetes.io/instance: warmline
              app.kubernetes.io/name: warmline
---
# Source: warmline/templates/network-policies.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: gateway
      app.kubernetes.io/instance: warmline
      app.kubernetes.io/name: warmline
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
---
# Source: warmline/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: gateway
---
# Source: warmline/templates/budgets.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmline-qwen3-4b-instruct-2507
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "qwen3-4b-instruct-2507"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "qwen3-4b-instruct-2507"
---
# Source: warmline/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "warmline"
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
---
# Source: warmline/templates/gateway-settings.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
data:
  settings.yaml: |
    discover:
    - kubernetes://warmline-engines.warmline:http
    drain_s: 300
    notice_s: 0
    replica_gpus:
      Qwen/Qwen3-4B-Instruct-2507: 1
---
# Source: warmline/templates/engines.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmline-qwen3-4b-instruct-2507
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "qwen3-4b-instruct-2507"
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 30Gi
---
# Source: warmline/templates/gateway.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
# Source: warmline/templates/gateway-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
# Source: warmline/templates/gateway-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: warmline}
subjects:
  - {kind: ServiceAccount, name: "warmline", namespace: "warmline"}
---
# Source: warmline/templates/engines.yaml
# One Service lists the engines of every model, so adding a model does not restart the gateway.
apiVersion: v1
kind: Service
metadata:
  name: warmline-engines
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: warmline/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Source: warmline/templates/engines.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmline-qwen3-4b-instruct-2507
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: engine
    warmline/model: "qwen3-4b-instruct-2507"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 30
  progressDeadlineSeconds: 2760
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: engine
      warmline/model: "qwen3-4b-instruct-2507"
  template:
    metadata:
      labels:
        app.kubernetes.io/component: engine
        app.kubernetes.io/instance: warmline
        app.kubernetes.io/name: warmline
        warmline/model: qwen3-4b-instruct-2507
    spec:
      # A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
      enableServiceLinks: false
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 0
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: engine
          image: "registry.example.com/warmline-engine:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - "Qwen/Qwen3-4B-Instruct-2507"
            - "--host=0.0.0.0"
            - --port=8000
            - --shutdown-timeout=300
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "engine-key"}
            - name: POD_MEMORY_REQUEST_BYTES
              valueFrom:
                resourceFieldRef: {resource: requests.memory, divisor: "1"}
            - {name: FLASHINFER_WORKSPACE_BASE, value: /models/compile-cache/flashinfer}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /models/compile-cache/inductor}
            - {name: TRITON_CACHE_DIR, value: /models/compile-cache/triton}
            - {name: VLLM_CACHE_ROOT, value: /models/compile-cache/vllm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          # Patient: a busy engine is slow to answer, and a restart loses its whole cache.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 128Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: "warmline-qwen3-4b-instruct-2507"}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 128Gi}
---
# Source: warmline/templates/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmline
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: "warmline"
    app.kubernetes.io/component: gateway
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  # Two pods must never have one SQLite file open.
  strategy:
    type: Recreate
  # On a first install it waits for an engine.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: warmline
      app.kubernetes.io/instance: "warmline"
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gateway
        app.kubernetes.io/instance: warmline
        app.kubernetes.io/name: warmline
      annotations:
        warmline/settings: 3bb9aec8f0d08c6f33ae8eb729c21874ad0fe1054dbfff2dec05ed65978b6072
    spec:
      # A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
      enableServiceLinks: false
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 2000
        runAsNonRoot: true
        runAsUser: 2000
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: "warmline"
      # The notice, the wait for connections that were open before it, and the drain.
      terminationGracePeriodSeconds: 635
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: warmline
              app.kubernetes.io/instance: "warmline"
              app.kubernetes.io/component: gateway
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: warmline
              app.kubernetes.io/instance: "warmline"
              app.kubernetes.io/component: gateway
      containers:
        - name: gateway
          image: "registry.example.com/warmline:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [gateway, --host, "0.0.0.0", --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: WARMLINE_CONFIG, value: /etc/warmline/settings/settings.yaml}
            - {name: WARMLINE_DATA_DIR, value: /data}
            - {name: HF_HOME, value: /data/huggingface}
            - name: WARMLINE_SECRET
              valueFrom:
                secretKeyRef: {name: "warmline", key: "secret"}
            - name: WARMLINE_REPLICA_API_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "engine-key"}
            - name: WARMLINE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "warmline", key: "admin-key"}
            - {name: WARMLINE_KEYS, value: "admin:$(WARMLINE_ADMIN_KEY):admin"}
          # A gateway that cannot reach an engine must not replace one that can, so the start waits for a model.
          # From then on it stays in the Service: with no engine left, it still answers 503 and shows why.
          startupProbe:
            httpGet: {path: "/ready?of=replicas", port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3600
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: settings, mountPath: /etc/warmline/settings, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: warmline}
        - name: data
          persistentVolumeClaim: {claimName: "warmline"}
        - name: tmp
          emptyDir: {}
