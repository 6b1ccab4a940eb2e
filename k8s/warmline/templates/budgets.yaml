{{- if .Values.disruptionBudgets }}
{{- $budgets := dict (include "warmline.name" .) (list . "gateway") }}
{{- range include "warmline.models" . | fromYamlArray }}
{{- $_ := set $budgets .object (list $ "engine" .name) }}
{{- end }}
{{- range $name, $who := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "warmline.labels" $who | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmline.selector" $who | nindent 6 }}
{{- end }}
{{- end }}
