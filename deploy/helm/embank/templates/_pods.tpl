{{/* What all pods share. Takes the chart's context. */}}
{{- define "embank.podBasics" -}}
serviceAccountName: {{ include "embank.name" . }}
automountServiceAccountToken: false
# A service's variables, such as EMBANK_SHARD_..., would share the prefix of our options.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "embank.containerBasics" -}}
name: embank
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a list of the values of `store.s3`, if they apply, and the container's own variables. */}}
{{- define "embank.variables" -}}
{{- $env := list }}
{{- with (first .).region }}{{ $env = append $env (dict "name" "AWS_REGION" "value" .) }}{{ end }}
{{- with (first .).endpoint }}{{ $env = append $env (dict "name" "AWS_ENDPOINT_URL" "value" .) }}{{ end -}}
env: {{ concat $env (last . | default list) | default list | toJson }}
{{- with (first .).secretName }}
envFrom: [{secretRef: {name: {{ quote . }}}}]
{{- end }}
{{- end }}

{{/* The volume named `store`, as JSON. */}}
{{- define "embank.storeVolume" -}}
{{- $claim := dict "claimName" (.Values.store.existingClaim | default (printf "%s-store" (include "embank.name" .))) -}}
{{ .Values.store.volume | default (dict "persistentVolumeClaim" $claim) | merge (dict "name" "store") | toJson }}
{{- end }}

{{/*
Not empty if only one node at a time can mount the store. The cluster is asked about a claim that
the chart did not make; `helm template` cannot do that.
*/}}
{{- define "embank.storeIsOnOneNode" -}}
{{- $modes := list -}}
{{- with .Values.store -}}
{{- if (.s3).url -}}
{{- else if kindIs "bool" .oneNode -}}
  {{- $modes = ternary (list "ReadWriteOnce") (list) .oneNode -}}
{{- else if or .existingClaim .volume -}}
  {{- with .existingClaim | default ((.volume).persistentVolumeClaim).claimName -}}
    {{- $modes = ((lookup "v1" "PersistentVolumeClaim" $.Release.Namespace .).spec).accessModes | default list -}}
  {{- end -}}
{{- else -}}
  {{- $modes = .claim.accessModes | default list -}}
{{- end -}}
{{- end -}}
{{- if has "ReadWriteOncePod" $modes -}}
  {{- fail "the store's claim is ReadWriteOncePod, but imports and upkeep need it beside the server" -}}
{{- else if and $modes (not (without $modes "ReadWriteOnce")) -}}
true
{{- end -}}
{{- end }}

{{/*
Takes a list of the chart's context and a pod's own affinity. Gives that as JSON, for a pod that
mounts the store: on another node than the rest, it would wait for the volume for ever.
*/}}
{{- define "embank.storeAffinity" -}}
{{- $affinity := deepCopy (last . | default dict) -}}
{{- if include "embank.storeIsOnOneNode" (first .) -}}
  {{- $notRouters := dict "key" "app.kubernetes.io/component" "operator" "NotIn" "values" (list "router") -}}
  {{- $selector := dict "matchLabels" (include "embank.releaseLabels" (first .) | fromYaml) "matchExpressions" (list $notRouters) -}}
  {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector -}}
  {{- $own := $affinity.podAffinity | default dict -}}
  {{- $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
  {{- $_ := set $affinity "podAffinity" (set $own $key (append (get $own $key | default list) $term)) -}}
{{- end -}}
{{ toJson $affinity }}
{{- end }}
