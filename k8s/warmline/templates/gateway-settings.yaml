{{- $name := include "warmline.name" . }}
{{- $gateway := .Values.gateway }}
{{- $engines := printf "kubernetes://%s-engines.%s:http" $name .Release.Namespace }}
{{- /* On SQLite no other gateway could take over, so a notice would only lengthen the gap. */}}
{{- $notice := ternary 0 $gateway.noticeSeconds (empty .Values.database.secret) }}
{{- $own := dict "discover" (prepend ($gateway.settings.discover | default list) $engines) "notice_s" $notice "drain_s" $gateway.drainSeconds }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels:
    app.kubernetes.io/name: warmline
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
data:
  settings.yaml: |
    {{- toYaml (mergeOverwrite (deepCopy $gateway.settings) $own) | nindent 4 }}
