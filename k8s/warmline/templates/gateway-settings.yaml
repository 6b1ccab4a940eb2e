apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "warmline.name" . }}
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
data:
  settings.yaml: |
    {{- include "warmline.settings" . | nindent 4 }}
