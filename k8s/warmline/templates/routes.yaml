{{- $name := include "warmline.name" . }}
{{- $labels := include "warmline.labels" (list . "gateway") }}
{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $annotations := dict }}
{{- $body := printf "%dm" (int (.Values.gateway.settings.max_body_mb | default 32)) }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-body-size" $body }}
{{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
  annotations:
    {{- toYaml (mergeOverwrite $annotations $ingress.annotations) | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  parentRefs:
    {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range .Values.httpRoute.paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {name: {{ $name }}, port: {{ .Values.gateway.service.port }}}
      # No limit. Envoy's default would end every stream after 15 seconds.
      timeouts: {request: 0s}
{{- end }}
