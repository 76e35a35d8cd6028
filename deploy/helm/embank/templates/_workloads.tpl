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

{{/*
The values of each Deployment by its component: server, or router and shard-NAME. A shard with
partitions is shard-NAME-I-of-N, so that the pods behind one address never hold different shares.
*/}}
{{- define "embank.workloads" -}}
{{- $workloads := dict -}}
{{- if (.Values.server).partitions -}}
  {{- fail "partitions is a value of one of the shards, and not of server" -}}
{{- end -}}
{{- range $name, $own := .Values.shards -}}
  {{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$" $name) -}}
    {{- fail (printf "shards.%s: a name is up to 20 lower-case letters, digits and hyphens" $name) -}}
  {{- end -}}
  {{- $count := int ($own | default dict).partitions -}}
  {{- if not (or $count (and $own (kindIs "slice" $own.tables) $own.tables)) -}}
    {{- fail (printf "shards.%s.tables must list the names or globs of its tables" $name) -}}
  {{- else if gt $count 4096 -}}
    {{- fail (printf "shards.%s.partitions must be at most 4096" $name) -}}
  {{- end -}}
  {{- range $index := until (max $count 1 | int) -}}
    {{- $component := printf "shard-%s" $name -}}
    {{- $values := mergeOverwrite (deepCopy $.Values.server) $own -}}
    {{- if $count -}}
      {{- $component = printf "%s-%d-of-%d" $component $index $count -}}
      {{- $_ := set $values "share" (printf "%d/%d" $index $count) -}}
    {{- end -}}
    {{- $service := printf "%s-%s" (include "embank.name" $) $component -}}
    {{- if gt (len $service) 63 -}}
      {{- fail (printf "shards.%s: %s is over the 63 characters of a service's name; shorten the shard's" $name $service) -}}
    {{- else if hasKey $workloads $component -}}
      {{- fail (printf "shards.%s: another shard's service is named %s too" $name $service) -}}
    {{- end -}}
    {{- $_ := set $workloads $component $values -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $workloads (include "embank.front" .) (empty .Values.shards | ternary .Values.server .Values.router) -}}
{{ toJson $workloads }}
{{- end }}

{{/* The component that callers reach. */}}
{{- define "embank.front" -}}
{{ empty .Values.shards | ternary "server" "router" }}
{{- end }}
