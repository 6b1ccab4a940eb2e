{{- $gateways := include "warmline.gatewaySeries" . }}
{{- range include "warmline.models" . | fromYamlArray }}
{{- if .autoscaling.enabled }}
{{- $model := printf "%s,model=%s" $gateways (quote .servedName) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .object }}
  labels:
    {{- include "warmline.labels" (list $ "engine" .name) | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ .object }}}
  minReplicaCount: {{ .autoscaling.minReplicas }}
  maxReplicaCount: {{ .autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies:
            - {type: Pods, value: 2, periodSeconds: 120}
            - {type: Percent, value: 50, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: {{ .autoscaling.scaleDownSeconds }}
          policies:
            - {type: Pods, value: 1, periodSeconds: {{ .autoscaling.scaleDownSeconds }}}
  # These are totals, which KEDA divides by the target. Replicas that are still starting thus ask for no more.
  # No data is an error, which holds the fleet as it is. Read as zero, an outage of the gateway would shrink it.
  triggers:
    {{- if .pooling }}
    - type: prometheus
      name: running-calls
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        threshold: {{ .autoscaling.runningCalls | default 8 | quote }}
        ignoreNullValues: "false"
        # Such calls are short, so one scrape says little.
        query: |-
          sum(
            avg_over_time(warmline_replica_running_calls{ {{- $gateways }}}[2m])
            and on (replica) warmline_replica_model{ {{- $model }}}
          )
    {{- else }}
    - type: prometheus
      name: claimed-share
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        threshold: {{ quote .autoscaling.claimedShare }}
        ignoreNullValues: "false"
        # Every gateway reports the whole fleet's claims.
        query: |-
          sum(
            max by (replica) (warmline_replica_claimed_tokens{ {{- $gateways }}} / warmline_replica_kv_tokens{ {{- $gateways }}})
            and on (replica) warmline_replica_model{ {{- $model }}}
          )
    - type: prometheus
      name: waiting-calls
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        threshold: {{ quote .autoscaling.waitingCalls }}
        ignoreNullValues: "false"
        query: |-
          sum(warmline_model_calls_waiting{ {{- $model }}})
    {{- end }}
{{- end }}
{{- end }}
