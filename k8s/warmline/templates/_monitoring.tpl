{{/* Takes the root and a file's path. Fills in the matchers for $GATEWAY and $ENGINE. */}}
{{- define "warmline.withSeries" -}}
{{- $root := first . -}}
{{ $root.Files.Get (last .) | replace "$GATEWAY" (include "warmline.gatewaySeries" $root) | replace "$ENGINE" (include "warmline.engineSeries" $root) }}
{{- end }}

{{/* Grafana's JSON for the panels in files/panels.yaml, three to a row. */}}
{{- define "warmline.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $panels := list -}}
{{- range $number, $panel := include "warmline.withSeries" (list . "files/panels.yaml") | fromYamlArray -}}
{{- $targets := list -}}
{{- range $legend, $query := .queries -}}
{{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "datasource" $source "expr" $query "legendFormat" $legend) -}}
{{- end -}}
{{- $place := dict "x" (mul (mod $number 3) 8) "y" (mul (div $number 3) 8) "w" 8 "h" 8 -}}
{{- $fields := dict "defaults" (dict "unit" .unit "min" 0) "overrides" list -}}
{{- $panels = append $panels (dict "id" (add1 $number) "type" "timeseries" "title" .title "datasource" $source "gridPos" $place "fieldConfig" $fields "targets" $targets) -}}
{{- end -}}
{{- $title := printf "Warmline: %s/%s" .Release.Namespace .Release.Name -}}
{{- $variables := dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")) -}}
{{ toPrettyJson (dict "uid" (sha256sum $title | trunc 20) "title" $title "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-3h" "to" "now") "templating" $variables "panels" $panels) }}
{{- end }}
