{{/* What the specs of all pods share. Takes the root and the component's values. */}}
{{- define "warmline.pod" -}}
{{- $root := first . }}{{ $own := last . -}}
# A Service named `warmline` or `vllm` would set WARMLINE_PORT or VLLM_PORT to a URL, and stop the start.
enableServiceLinks: false
securityContext:
  {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch" }}
  {{- toYaml (mergeOverwrite $restricted $own.podSecurityContext) | nindent 2 }}
{{- with $root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $own $key }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Takes the component's values. An init container that always restarts is Kubernetes' own kind of sidecar: it starts
before the main container and stops after it, so a database proxy outlasts the drain.
*/}}
{{- define "warmline.otherContainers" -}}
{{- $containers := deepCopy (.initContainers | default list) -}}
{{- range .sidecars }}{{ $containers = append $containers (set (deepCopy .) "restartPolicy" "Always") }}{{ end -}}
{{- range $containers -}}
{{- if not (hasKey . "securityContext") }}{{ $_ := merge . (include "warmline.containerSecurity" false | fromYaml) }}{{ end -}}
{{- end -}}
{{- with $containers }}{{ toYaml (dict "initContainers" .) | nindent 6 }}{{ end -}}
{{- end }}

{{/* Takes whether the root file system is read-only. */}}
{{- define "warmline.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: {{ . }}
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Takes a variable's name, a Secret's, and its key. */}}
{{- define "warmline.fromSecret" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . | quote }}}
{{- end }}

{{/* Takes the root, the claim's name, its labels and its values. */}}
{{- define "warmline.claim" -}}
{{- $storage := last . -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ index . 1 }}
  labels:
    {{- index . 2 | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $storage.accessMode | default "ReadWriteOnce" }}]
  {{- with $storage.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $storage.size }}
{{- end }}
