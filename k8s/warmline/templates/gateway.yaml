{{- $name := include "warmline.name" . }}
{{- $secret := include "warmline.secretName" . }}
{{- $labels := include "warmline.labels" (list . "gateway") }}
{{- $selector := include "warmline.selector" (list . "gateway") }}
{{- $gateway := .Values.gateway }}
{{- $database := .Values.database }}
{{- $keys := .Values.auth.keys }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  {{- if $database.secret }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # Two pods must never have one SQLite file open.
  strategy:
    type: Recreate
  {{- end }}
  # On a first install it waits for an engine.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (fromYaml $selector) $gateway.podLabels) | nindent 8 }}
      annotations:
        {{- $settings := include "warmline.restartHash" . }}
        {{- toYaml (merge (dict "warmline/settings" $settings) $gateway.podAnnotations) | nindent 8 }}
    spec:
      {{- include "warmline.pod" (list . $gateway) | nindent 6 }}
      serviceAccountName: {{ include "warmline.gatewayAccount" . | quote }}
      # The notice, the wait for connections that were open before it, and the drain.
      terminationGracePeriodSeconds: {{ add $gateway.noticeSeconds (mul 2 $gateway.drainSeconds) 20 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
        {{- end }}
      {{- include "warmline.otherContainers" $gateway }}
      containers:
        - name: gateway
          image: {{ include "warmline.image" (list . "warmline" $gateway.image) }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          args: [gateway, --host, {{ quote .Values.listenAddress }}, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
            {{- if $database.secret }}
            - {name: cluster, containerPort: 8001}
            {{- end }}
          env:
            - {name: WARMLINE_CONFIG, value: /etc/warmline/settings/settings.yaml}
            - {name: WARMLINE_DATA_DIR, value: /data}
            - {name: HF_HOME, value: /data/huggingface}
            {{- include "warmline.fromSecret" (list "WARMLINE_SECRET" $secret "secret") | nindent 12 }}
            {{- include "warmline.fromSecret" (list "WARMLINE_REPLICA_API_KEY" $secret "engine-key") | nindent 12 }}
            {{- include "warmline.fromSecret" (list "WARMLINE_ADMIN_KEY" $secret "admin-key") | nindent 12 }}
            - {name: WARMLINE_KEYS, value: "admin:$(WARMLINE_ADMIN_KEY):admin"}
            {{- if $keys.secret }}
            - {name: WARMLINE_KEYS_FILE, value: /etc/warmline/keys/keys}
            {{- end }}
            {{- if $database.secret }}
            {{- include "warmline.fromSecret" (list "WARMLINE_DATABASE_URL" $database.secret $database.key) | nindent 12 }}
            {{- /* Not among the settings, which the pods of an older release read too during a rollout. */}}
            - {name: WARMLINE_CLUSTER_PORT, value: "8001"}
            {{- end }}
            {{- with .Values.huggingFace.secret }}
            {{- include "warmline.fromSecret" (list "HF_TOKEN" . $.Values.huggingFace.key) | nindent 12 }}
            {{- end }}
            {{- with $gateway.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # A gateway that cannot reach an engine must not replace one that can, so the start waits for a model.
          # From then on it stays in the Service: with no engine left, it still answers 503 and shows why.
          startupProbe:
            httpGet: {path: {{ ternary "/ready" "/ready?of=replicas" (empty .Values.models) | quote }}, port: http}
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
            {{- toYaml $gateway.resources | nindent 12 }}
          {{- include "warmline.containerSecurity" true | nindent 10 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/warmline/settings, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $keys.secret }}
            - {name: keys, mountPath: /etc/warmline/keys, readOnly: true}
            {{- end }}
            {{- with $gateway.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
        - name: data
          {{- if $database.secret }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $gateway.storage.existingClaim | default $name | quote }}}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if $keys.secret }}
        - name: keys
          secret:
            secretName: {{ quote $keys.secret }}
            items: [{key: {{ quote $keys.key }}, path: keys}]
        {{- end }}
        {{- with $gateway.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
  {{- with $gateway.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
{{- if not (or $database.secret $gateway.storage.existingClaim) }}
---
{{ include "warmline.claim" (list . $name $labels $gateway.storage) }}
{{- end }}
