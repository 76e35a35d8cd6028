{{/*
A service's name starts with a letter and has no dots, unlike a release's. This one is also short
enough to leave room for "-shard-NAME" in 63 characters. The hash keeps changed names distinct.
*/}}
{{- define "embank.name" -}}
{{- $name := contains "embank" .Release.Name | ternary .Release.Name (printf "%s-embank" .Release.Name) -}}
{{- $valid := regexReplaceAll "^([0-9])" (replace "." "-" $name) "r${1}" -}}
{{- if or (ne $valid $name) (gt (len $name) 36) -}}
{{ trunc 29 $valid | trimSuffix "-" }}-{{ sha256sum $name | trunc 6 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{- define "embank.releaseLabels" -}}
app.kubernetes.io/name: embank
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "embank.labels" -}}
{{ include "embank.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The values of each Deployment by its component: server, or router and shard-NAME. */}}
{{- define "embank.workloads" -}}
{{- $workloads := dict -}}
{{- range $name, $own := .Values.shards -}}
  {{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$" $name) -}}
    {{- fail (printf "shards.%s: a name is up to 20 lower-case letters, digits and hyphens" $name) -}}
  {{- end -}}
  {{- if not (and $own (kindIs "slice" $own.tables) $own.tables) -}}
    {{- fail (printf "shards.%s.tables must list the names or globs of its tables" $name) -}}
  {{- end -}}
  {{- $_ := set $workloads (printf "shard-%s" $name) (mergeOverwrite (deepCopy $.Values.server) $own) -}}
{{- end -}}
{{- $_ := set $workloads (include "embank.front" .) (empty .Values.shards | ternary .Values.server .Values.router) -}}
{{ toJson $workloads }}
{{- end }}

{{/* The component that callers reach. */}}
{{- define "embank.front" -}}
{{ empty .Values.shards | ternary "server" "router" }}
{{- end }}
