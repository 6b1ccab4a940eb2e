{{- $name := include "warmline.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := toYaml (merge (include "warmline.labels" (list . "monitoring") | fromYaml) $monitoring.labels) }}
{{- if $monitoring.serviceMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "warmline.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $monitoring.interval }}
      authorization:
        credentials: {name: {{ include "warmline.secretName" . | quote }}, key: admin-key}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-engines
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "warmline.selector" (list . "engine") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $monitoring.interval }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  groups:
    - name: warmline
      rules:
        {{- $rules := list }}
        {{- range include "warmline.withSeries" (list . "files/alerts.yaml") | fromYamlArray }}
        {{- $rule := . }}
        {{- $_ := set .labels "namespace" $.Release.Namespace }}
        {{- $_ = set .labels "release" $.Release.Name }}
        {{- with $monitoring.runbookUrl }}
        {{- $_ = set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
        {{- end }}
        {{- if contains "$MODEL" .expr }}
        {{- $served := list }}
        {{- range include "warmline.models" $ | fromYamlArray }}
        {{- if or .replicas .autoscaling.enabled }}{{ $served = append $served .servedName }}{{ end }}
        {{- end }}
        {{- range uniq $served }}
        {{- $own := set (deepCopy $rule) "expr" (replace "$MODEL" (quote .) $rule.expr) }}
        {{- $_ = set $own.labels "model" . }}
        {{- $_ = set $own.annotations "summary" (replace "$MODEL" . $rule.annotations.summary) }}
        {{- $rules = append $rules $own }}
        {{- end }}
        {{- else }}
        {{- $rules = append $rules $rule }}
        {{- end }}
        {{- end }}
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- toYaml (merge (fromYaml $labels) (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- include "warmline.dashboard" . | nindent 4 }}
{{- end }}
