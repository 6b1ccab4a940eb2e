{{- /* Values that fit the schema but cannot work together. This renders nothing. */ -}}
{{- if and (gt (int .Values.gateway.replicas) 1) (not .Values.database.secret) }}
{{- fail "gateway.replicas: several gateways cannot share SQLite. Set database.secret to a Secret with a PostgreSQL URL" }}
{{- end }}
{{- range $setting := list "host" "port" "cluster_host" "cluster_port" "data_dir" "secret" "keys" "keys_file" "no_auth" "database_url" "replica_api_key" "notice_s" "drain_s" }}
{{- if hasKey $.Values.gateway.settings $setting }}
{{- fail (printf "gateway.settings.%s: the chart sets this. See auth, database, listenAddress and gateway in values.yaml" $setting) }}
{{- end }}
{{- end }}
{{- range $setting, $_ := .Values.gateway.settings }}
{{- if not (has $setting ($.Files.Lines "files/settings.txt")) }}
{{- fail (printf "gateway.settings.%s: the gateway has no such setting. See docs/settings.md" $setting) }}
{{- end }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.host: give the name under which clients call" }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
{{- fail "httpRoute.parentRefs: name the Gateway that the route attaches to" }}
{{- end }}
{{- if and .Values.monitoring.alerts (not .Values.monitoring.serviceMonitors) }}
{{- fail "monitoring.alerts: these need monitoring.serviceMonitors, or they would fire for want of data" }}
{{- end }}
{{- $account := .Values.gateway.serviceAccount | default dict }}
{{- if not (dig "create" true $account) }}
{{- if not $account.name }}
{{- fail "gateway.serviceAccount.name: name the account that exists, which the chart lets read the engines' addresses" }}
{{- else if $account.annotations }}
{{- fail "gateway.serviceAccount.annotations: these need `create`, since the chart changes no account of yours" }}
{{- end }}
{{- end }}
{{- $names := list }}
{{- range include "warmline.models" . | fromYamlArray }}
{{- if or (not .name) (has .name $names) }}
{{- fail (printf "models: %s needs a `name` of its own" .model) }}
{{- end }}
{{- $names = append $names .name }}
{{- if and .serviceAccount.annotations (not .serviceAccount.create) }}
{{- fail (printf "models: the serviceAccount.annotations of %s need `create`, since the chart changes no account of yours" .name) }}
{{- end }}
{{- range .extraArgs }}
{{- if regexMatch "^--port(=|$)" . }}
{{- fail "extraArgs: --port cannot be set, since the probes and the gateways call the chart's port" }}
{{- end }}
{{- end }}
{{- if and (.kvDir | default dict).existingClaim (not .kvOffloadGiB) }}
{{- fail (printf "models: the kvDir of %s is read through the RAM tier, so set kvOffloadGiB to auto or a size" .name) }}
{{- end }}
{{- $most := int (ternary .autoscaling.maxReplicas .replicas .autoscaling.enabled) }}
{{- $shared := or (gt $most 1) (ne (toString .rollout.maxSurge) "0") }}
{{- if and $shared .storage.size (not .storage.existingClaim) (eq .storage.accessMode "ReadWriteOnce") }}
{{- fail (printf "models: the pods of %s would share a ReadWriteOnce volume, which only one node can mount. Give an existingClaim that is ReadWriteMany, or leave out storage.size. A new model can set storage.accessMode" .name) }}
{{- end }}
{{- if and .autoscaling.enabled (not (and $.Values.monitoring.serviceMonitors $.Values.monitoring.prometheusUrl)) }}
{{- fail (printf "models: the autoscaling of %s needs monitoring.serviceMonitors and monitoring.prometheusUrl" .name) }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) $most) }}
{{- fail (printf "models: the minReplicas of %s is above its maxReplicas" .name) }}
{{- end }}
{{- end }}
