{{/*
YAML and --set read 20261227 and true as a number and a boolean, and Helm prints the former as
2.0261227e+07. This turns them back into strings, in place, wherever the chart or Kubernetes takes
nothing else. Every template calls it on .Values first.
*/}}
{{- define "embank.restoreStrings" -}}
{{- $strings := list
  "accessKey" "args" "claimName" "command" "containerName" "driver" "existingClaim" "extraArgs"
  "image" "key"
  "mountPath" "name" "namespaces" "path" "prefix" "pullSecrets" "readKey" "repository" "routerKey"
  "secretName" "serverName" "storageClassName" "subPath" "tables" "tag" "topologyKey" "value"
  "values" "workingDir" "writeKey" -}}
{{- $mapsOfStrings := list
  "annotations" "labels" "matchLabels" "nodeSelector" "options" "podAnnotations" "volumeAttributes" -}}
{{- $parent := . -}}
{{- range $key, $value := omit $parent "global" -}}
  {{- if kindIs "map" $value -}}
    {{- if eq $key "shards" -}}
      {{- range $value }}{{ if kindIs "map" . }}{{ include "embank.restoreStrings" . }}{{ end }}{{ end -}}
    {{- else if has $key $mapsOfStrings -}}
      {{- range $name, $each := $value -}}
        {{- if not (kindIs "invalid" $each) }}{{ $_ := set $value $name (include "embank.string" (list $name $each)) }}{{ end -}}
      {{- end -}}
    {{- else -}}
      {{- include "embank.restoreStrings" $value -}}
    {{- end -}}
  {{- else if kindIs "slice" $value -}}
    {{- $items := list -}}
    {{- range $each := $value -}}
      {{- if kindIs "map" $each -}}
        {{- include "embank.restoreStrings" $each -}}
      {{- else if has $key $strings -}}
        {{- $each = include "embank.string" (list $key $each) -}}
      {{- end -}}
      {{- $items = append $items $each -}}
    {{- end -}}
    {{- $_ := set $parent $key $items -}}
  {{- else if and (has $key $strings) (not (kindIs "invalid" $value)) -}}
    {{- $_ := set $parent $key (include "embank.string" (list $key $value)) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes a list of a key and its value. */}}
{{- define "embank.string" -}}
{{- $value := last . -}}
{{- if kindIs "string" $value -}}
  {{- $value -}}
{{- else if and (kindIs "float64" $value) (ge (maxf $value (mulf $value -1)) 9007199254740992.0) -}}
  {{- fail (printf "%s: YAML has read %v as a number and lost digits; put it in quotes" (first .) $value) -}}
{{- else -}}
  {{- toJson $value -}}
{{- end -}}
{{- end }}

{{/* A Kubernetes quantity, such as 1.5Gi, as a whole number. */}}
{{- define "embank.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15
  "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 -}}
{{- $number := regexFind "^[0-9]*[.]?[0-9]+([eE][+]?[0-9]+)?" (toString .) -}}
{{- $unit := trimPrefix $number (toString .) -}}
{{- if not (and $number (hasKey $units $unit)) -}}
  {{- fail (printf "%v is not a size such as 100Gi" .) -}}
{{- end -}}
{{- mulf $number (get $units $unit) | int64 -}}
{{- end }}
