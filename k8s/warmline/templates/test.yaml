apiVersion: v1
kind: Pod
metadata:
  name: {{ include "warmline.name" . }}-test
  labels:
    {{- include "warmline.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "warmline.pod" (list . .Values.gateway) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "warmline.image" (list . "warmline" .Values.gateway.image) }}
      imagePullPolicy: {{ .Values.images.pullPolicy }}
      command:
        - python
        - -P
        - -c
        - |
          {{- .Files.Get "files/check.py" | trim | nindent 10 }}
      args:
        - http://{{ include "warmline.name" . }}:{{ .Values.gateway.service.port }}
        {{- range include "warmline.models" . | fromYamlArray }}
        {{- if or .replicas .autoscaling.enabled }}
        - {{ quote .servedName }}
        {{- end }}
        {{- end }}
      env:
        {{- include "warmline.fromSecret" (list "API_KEY" (include "warmline.secretName" .) "admin-key") | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
      {{- include "warmline.containerSecurity" true | nindent 6 }}
