{{- $accounts := dict }}
{{- $gateway := .Values.gateway.serviceAccount | default dict }}
{{- if dig "create" true $gateway }}
{{- $_ := set $accounts (include "warmline.gatewayAccount" .) (dict "component" "gateway" "annotations" $gateway.annotations) }}
{{- end }}
{{- range include "warmline.models" . | fromYamlArray }}
{{- if .serviceAccount.create }}
{{- /* Models that give one name share the account. */}}
{{- $_ := merge $accounts (dict .serviceAccount.name (dict "component" "engine" "annotations" .serviceAccount.annotations)) }}
{{- end }}
{{- end }}
{{- range $name, $account := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "warmline.labels" (list $ $account.component) | nindent 4 }}
  {{- with $account.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
