{{- define "warmline.name" -}}
{{- $name := .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-warmline" .Release.Name) (contains "warmline" .Release.Name)) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "warmline.secretName" -}}
{{ .Values.auth.existingSecret | default (include "warmline.name" .) }}
{{- end }}

{{- define "warmline.gatewayAccount" -}}
{{ (.Values.gateway.serviceAccount | default dict).name | default (include "warmline.name" .) }}
{{- end }}

{{/* Takes the root, a component and, for an engine, its model's name. */}}
{{- define "warmline.selector" -}}
app.kubernetes.io/name: warmline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- if eq (len .) 3 }}
warmline/model: {{ last . | quote }}
{{- end }}
{{- end }}

{{/* Takes the same. Pods do not get these, or each new chart version would restart every engine. */}}
{{- define "warmline.labels" -}}
{{ include "warmline.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the root, an image's name, and a reference that overrides it. */}}
{{- define "warmline.image" -}}
{{- $images := (first .).Values.images -}}
{{- if last . -}}
{{ last . | quote }}
{{- else -}}
{{- $registry := required "images.registry: say where you pushed the images; none is published" $images.registry -}}
{{ printf "%s/%s:%s" (trimSuffix "/" $registry) (index . 1) ($images.tag | default (first .).Chart.AppVersion) | quote }}
{{- end -}}
{{- end }}

{{/* `models`, each with the defaults and its names filled in, as a YAML list. */}}
{{- define "warmline.models" -}}
{{- $models := list -}}
{{- range .Values.models -}}
{{- $model := mergeOverwrite (deepCopy $.Values.engineDefaults) (deepCopy .) -}}
{{- if $model.pooling -}}
{{- $_ := mergeOverwrite $model (dict "kvOffloadGiB" 0 "maxModelLen" (.maxModelLen | default 0) "kvCacheGiB" (.kvCacheGiB | default 0)) -}}
{{- $_ = unset $model "kvDir" -}}
{{- end -}}
{{- $_ := set $model "servedName" (.servedName | default .model) -}}
{{- $_ = set $model "name" (.name | default (regexReplaceAll "[^a-z0-9]+" (base $model.servedName | lower) "-" | trunc 40 | trimAll "-")) -}}
{{- $object := printf "%s-%s" (include "warmline.name" $) $model.name -}}
{{- /* KEDA adds nine characters, and the result must be a label's value. */ -}}
{{- if gt (len $object) 54 -}}
{{- $object = printf "%s-%s" (trunc 47 $object | trimSuffix "-") (sha256sum $object | trunc 6) -}}
{{- end -}}
{{- /* An upgrade with --reuse-values has no default for it. */ -}}
{{- $account := $model.serviceAccount | default dict -}}
{{- if $account.create }}{{ $_ = set $account "name" ($account.name | default $object) }}{{ end -}}
{{- $_ = set $model "serviceAccount" $account -}}
{{- $models = append $models (set $model "object" $object) -}}
{{- end -}}
{{ toYaml $models }}
{{- end }}

{{/* PromQL matchers for this release's series. A ServiceMonitor names its job after the Service. */}}
{{- define "warmline.gatewaySeries" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "warmline.name" . }}"
{{- end }}

{{- define "warmline.engineSeries" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "warmline.name" . }}-engines"
{{- end }}
