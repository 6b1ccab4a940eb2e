{{- if not .Values.auth.existingSecret }}
{{- $name := include "warmline.name" . }}
{{- /* A new `secret` would change every tenant's cache salt, and so cool the whole cache. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "warmline.labels" (list . "gateway") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range list "secret" "admin-key" "engine-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
