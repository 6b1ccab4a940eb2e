# One Service lists the engines of every model, so adding a model does not restart the gateway.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "warmline.name" . }}-engines
  labels:
    {{- include "warmline.labels" (list . "engine") | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "warmline.selector" (list . "engine") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- range include "warmline.models" . | fromYamlArray }}
{{- $labels := include "warmline.labels" (list $ "engine" .name) }}
{{- $selector := include "warmline.selector" (list $ "engine" .name) }}
{{- $isAuto := eq (toString .kvOffloadGiB) "auto" }}
{{- $tierGiB := ternary 0 .kvOffloadGiB $isAuto }}
{{- $shmGiB := add .shmGiB $tierGiB }}
{{- /* The launcher sizes a tier from this request. It is empty where it is the chart's, which has no room. */}}
{{- $memory := "" }}
{{- if $isAuto }}
{{- $memory = (.resources.requests | default dict).memory | default (.resources.limits | default dict).memory }}
{{- end }}
{{- /* An upgrade with --reuse-values has no default for it. */}}
{{- $kvDir := .kvDir | default dict }}
{{- if and $kvDir.existingClaim $isAuto (not $memory) }}
{{- /* The folder is read through a RAM tier. */}}
{{- $shmGiB = add $shmGiB (mul (max 1 .gpus) 16) }}
{{- end }}
{{- $graceSeconds := add .lingerSeconds .drainSeconds 30 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .object }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ .rollout.maxSurge }}, maxUnavailable: {{ .rollout.maxUnavailable }}}
  minReadySeconds: {{ .rollout.minReadySeconds }}
  progressDeadlineSeconds: {{ add $graceSeconds .startupSeconds .rollout.minReadySeconds 600 }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (fromYaml $selector) .podLabels) | nindent 8 }}
      {{- with .podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "warmline.pod" (list $ .) | nindent 6 }}
      {{- with .serviceAccount.name }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ .serviceAccount.mountToken | default false }}
      terminationGracePeriodSeconds: {{ $graceSeconds }}
      {{- include "warmline.otherContainers" . }}
      containers:
        - name: engine
          image: {{ include "warmline.image" (list $ "warmline-engine" .image) }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          args:
            - {{ quote .model }}
            - "--host={{ $.Values.listenAddress }}"
            - --port=8000
            - --shutdown-timeout={{ .drainSeconds }}
            {{- if .pooling }}
            - --runner=pooling
            {{- end }}
            {{- if ne .servedName .model }}
            - {{ print "--served-model-name=" .servedName | quote }}
            {{- end }}
            {{- if gt (int .gpus) 1 }}
            - --tensor-parallel-size={{ .gpus }}
            {{- end }}
            {{- with .maxModelLen }}
            - --max-model-len={{ int64 . }}
            {{- end }}
            {{- with .kvCacheGiB }}
            - --kv-cache-memory-bytes={{ mulf . 1073741824 | int64 }}
            {{- end }}
            {{- with $tierGiB }}
            - --kv-offloading-size={{ . }}
            {{- end }}
            {{- if $kvDir.existingClaim }}
            - --kv-dir=/kv
            {{- with $kvDir.maxGiB }}
            - --kv-dir-gib={{ . }}
            {{- end }}
            {{- with $kvDir.maxHours }}
            - --kv-dir-hours={{ . }}
            {{- end }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            {{- include "warmline.fromSecret" (list "VLLM_API_KEY" (include "warmline.secretName" $) "engine-key") | nindent 12 }}
            {{- with $.Values.huggingFace.secret }}
            {{- include "warmline.fromSecret" (list "HF_TOKEN" . $.Values.huggingFace.key) | nindent 12 }}
            {{- end }}
            {{- if or $memory (and $kvDir.existingClaim $isAuto) }}
            - name: POD_MEMORY_REQUEST_BYTES
              valueFrom:
                resourceFieldRef: {resource: requests.memory, divisor: "1"}
            {{- end }}
            {{- if and (or .storage.existingClaim .storage.size) (dig "compileCache" true .storage) }}
            {{- /* vLLM moves the middle two under its root only while it compiles the model. */}}
            {{- $caches := dict "VLLM_CACHE_ROOT" "vllm" "TORCHINDUCTOR_CACHE_DIR" "inductor" "TRITON_CACHE_DIR" "triton" "FLASHINFER_WORKSPACE_BASE" "flashinfer" }}
            {{- range .env }}{{ $_ := unset $caches .name }}{{ end }}
            {{- range $variable, $folder := $caches }}
            - {name: {{ $variable }}, value: /models/compile-cache/{{ $folder }}}
            {{- end }}
            {{- end }}
            {{- with .env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          # Patient: a busy engine is slow to answer, and a restart loses its whole cache.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          {{- with .lingerSeconds }}
          # vLLM refuses every call from SIGTERM on. Until then, turns in progress can end where they are warm.
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources:
            {{- $units := max 1 .gpus }}
            {{- $requests := dict "cpu" (mul $units 4 | toString) "memory" (printf "%dGi" (add (mul $units 12) $shmGiB)) }}
            {{- /* Where there is a limit, Kubernetes requests that. A default could lie above it. */}}
            {{- range keys (.resources.limits | default dict) }}{{ $_ := unset $requests . }}{{ end }}
            {{- $limits := ternary (dict .gpuResource .gpus) dict (gt (int .gpus) 0) }}
            {{- toYaml (mergeOverwrite (dict "requests" $requests "limits" $limits) .resources) | nindent 12 }}
          {{- include "warmline.containerSecurity" false | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
            {{- if $kvDir.existingClaim }}
            - {name: kv, mountPath: /kv}
            {{- end }}
            {{- with .volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: models
          {{- if or .storage.existingClaim .storage.size }}
          persistentVolumeClaim: {claimName: {{ .storage.existingClaim | default .object | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $memory | default (printf "%dGi" $shmGiB) | toYaml }}}
        {{- with $kvDir.existingClaim }}
        - name: kv
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with .volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if and .storage.size (not .storage.existingClaim) }}
---
{{ include "warmline.claim" (list $ .object $labels .storage) }}
{{- end }}
{{- end }}
