{{/* The gateway's settings file. */}}
{{- define "warmline.settings" -}}
{{- $gateway := .Values.gateway -}}
{{- $engines := printf "kubernetes://%s-engines.%s:http" (include "warmline.name" .) .Release.Namespace -}}
{{- /* On SQLite no other gateway could take over, so a notice would only lengthen the gap. */ -}}
{{- $notice := ternary 0 $gateway.noticeSeconds (empty .Values.database.secret) -}}
{{- $own := dict "discover" (prepend ($gateway.settings.discover | default list) $engines) "notice_s" $notice "drain_s" $gateway.drainSeconds -}}
{{- $settings := mergeOverwrite (deepCopy $gateway.settings) $own -}}
{{- toYaml (set $settings "replica_gpus" (include "warmline.replicaGpus" . | fromYaml)) -}}
{{- end }}

{{/* A hash of the settings that need a restart. A running gateway reloads the others from its volume. */}}
{{- define "warmline.restartHash" -}}
{{- $settings := include "warmline.settings" . | fromYaml -}}
{{- range .Files.Lines "files/reloaded.txt" }}{{ $_ := unset $settings . }}{{ end -}}
{{- toYaml $settings | sha256sum -}}
{{- end }}

{{/* By model, the GPUs of one replica. An operator's own entry wins, and a bare number is for other replicas. */}}
{{- define "warmline.replicaGpus" -}}
{{- $gpus := deepCopy (.Values.gateway.settings.replica_gpus | default dict) -}}
{{- if not (kindIs "map" $gpus) }}{{ $gpus = dict "*" $gpus }}{{ end -}}
{{- range include "warmline.models" . | fromYamlArray -}}
{{- $name := include "warmline.flag" (list .extraArgs "--served[-_]model[-_]name") | default .servedName -}}
{{- $ofPod := dig "limits" .gpuResource .gpus .resources | float64 -}}
{{- /* Each data-parallel rank is a replica of its own. */ -}}
{{- $ranks := include "warmline.flag" (list .extraArgs "--data[-_]parallel[-_]size|-dp") | int | max 1 -}}
{{- if and $ofPod (not (hasKey $gpus $name)) }}{{ $_ := set $gpus $name (divf $ofPod $ranks) }}{{ end -}}
{{- end -}}
{{- toYaml $gpus -}}
{{- end }}

{{/* Takes arguments and a pattern for a flag's spellings. Gives the value that it has last. */}}
{{- define "warmline.flag" -}}
{{- $flag := printf "(?:^| )(?:%s)[= ]" (last .) -}}
{{- with regexFindAll (print $flag "[^ ]+") (join " " (first .)) -1 }}{{ regexReplaceAll $flag (last .) "" }}{{ end -}}
{{- end }}
