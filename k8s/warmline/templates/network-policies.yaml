{{- if .Values.networkPolicy.enabled }}
{{- $scrapers := ternary .Values.networkPolicy.monitoring list .Values.monitoring.serviceMonitors }}
{{- $gateway := include "warmline.selector" (list . "gateway") | fromYaml }}
{{- $test := include "warmline.selector" (list . "test") | fromYaml }}
# vLLM's key leaves routes open that run inference, and a direct call would have no tenant's salt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "warmline.name" . }}-engines
  labels:
    {{- include "warmline.labels" (list . "engine") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmline.selector" (list . "engine") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        {{- toYaml (append $scrapers (dict "podSelector" (dict "matchLabels" $gateway))) | nindent 8 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "warmline.name" . }}
  labels:
    {{- include "warmline.labels" (list . "gateway") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml (append (concat . $scrapers) (dict "podSelector" (dict "matchLabels" $test))) | nindent 8 }}
      {{- end }}
    {{- if .Values.database.secret }}
    # Gateways call their leader at its pod's address.
    - ports: [{port: 8001}]
      from:
        {{- toYaml (list (dict "podSelector" (dict "matchLabels" $gateway))) | nindent 8 }}
    {{- end }}
{{- end }}
