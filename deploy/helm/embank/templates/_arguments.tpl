{{/* Each template gives items of a YAML list. */}}

{{- define "embank.serveArguments" -}}
- --wait-for-store
{{- $devices := list }}
{{- range until (int .gpus) }}{{ $devices = append $devices (printf "cuda:%d" .) }}{{ end }}
- --device={{ join "," $devices | default "cpu" }}
{{- with .share }}
- --partition={{ . }}
{{- end }}
{{- range .tables }}
{{- /* Kubernetes would expand $(NAME). */}}
- {{ printf "--tables=%s" . | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}

{{- define "embank.storeArguments" -}}
{{- with (.s3).url -}}
- {{ replace "$" "$$" . | toJson }}
{{- else -}}
- /store
{{- end }}
{{- end }}

{{/*
Takes a list of a pod's cache volume and its resources. The kubelet evicts a pod whose emptyDir
passes either limit, and the free room on its disk shows neither.
*/}}
{{- define "embank.cacheArguments" -}}
- --cache-dir=/cache
{{- if hasKey (first .) "emptyDir" }}
{{- $least := 0 }}
{{- range compact (list ((first .).emptyDir).sizeLimit (get ((last .).limits | default dict) "ephemeral-storage")) }}
{{- $bytes := include "embank.bytes" . | int64 }}
{{- $least = $least | default $bytes | min $bytes }}
{{- end }}
{{- with $least }}
- --max-cache-bytes={{ mul (div . 10) 9 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "embank.routeArguments" -}}
{{- $name := include "embank.name" . -}}
- route
{{- range $component, $_ := omit (include "embank.workloads" . | fromJson) "router" }}
- --shard=dns:///{{ $name }}-{{ $component }}.{{ $.Release.Namespace }}.svc:50051
{{- end }}
{{- with .Values.tls }}
{{- if .secretName }}
- --shard-tls-ca=/etc/embank/tls/ca.crt
- --shard-tls-server-name={{ .serverName | default (printf "%s.%s.svc" $name $.Release.Namespace) }}
{{- end }}
{{- if .requireClientCertificates }}
- --shard-tls-cert=/etc/embank/tls/tls.crt
- --shard-tls-key=/etc/embank/tls/tls.key
{{- end }}
{{- end }}
{{- with .Values.tokens }}
{{- if or .readKey .accessKey }}
- --shard-token-file=/etc/embank/tokens/{{ required "with shards, tokens.accessKey or tokens.readKey needs tokens.routerKey" .routerKey }}
{{- end }}
{{- end }}
{{- end }}

{{- define "embank.hostArguments" -}}
{{- include "embank.checkAccess" . -}}
- {{ printf "--listen=%s:50051" .listenHost | toJson }}
- {{ printf "--metrics-listen=%s:9464" .listenHost | toJson }}
- --log-format={{ .logFormat }}
- --max-connection-age-s={{ int .maxConnectionAgeSeconds }}
- --drain-delay-s={{ int .drainDelaySeconds }}
- --drain-timeout-s={{ int .drainTimeoutSeconds }}
{{- if .tls.secretName }}
- --tls-cert=/etc/embank/tls/tls.crt
- --tls-key=/etc/embank/tls/tls.key
{{- end }}
{{- if .tls.requireClientCertificates }}
- --tls-client-ca=/etc/embank/tls/ca.crt
{{- end }}
{{- with .tokens.readKey }}
- --read-tokens=/etc/embank/tokens/{{ . }}
{{- end }}
{{- with .tokens.writeKey }}
- --write-tokens=/etc/embank/tokens/{{ . }}
{{- end }}
{{- with .tokens.accessKey }}
- --access=/etc/embank/tokens/{{ . }}
{{- end }}
{{- if .allowWrites }}
- --allow-writes
{{- end }}
{{- if .allowAnonymousWrites }}
- --allow-anonymous-writes
{{- end }}
{{- end }}

{{/* What the command would refuse is refused here, and not in a pod that keeps restarting. */}}
{{- define "embank.checkAccess" -}}
{{- $tokens := or .tokens.readKey .tokens.writeKey .tokens.accessKey -}}
{{- if ne (empty $tokens) (empty .tokens.secretName) -}}
  {{- fail "tokens.secretName goes together with tokens.readKey, tokens.writeKey or tokens.accessKey" -}}
{{- else if and .tokens.accessKey (or .tokens.readKey .tokens.writeKey) -}}
  {{- fail "tokens.accessKey does not go with tokens.readKey and tokens.writeKey" -}}
{{- else if and .tls.requireClientCertificates (not .tls.secretName) -}}
  {{- fail "tls.requireClientCertificates needs tls.secretName" -}}
{{- else if and (not .allowWrites) (or .tokens.writeKey .allowAnonymousWrites) -}}
  {{- fail "tokens.writeKey and allowAnonymousWrites need allowWrites" -}}
{{- else if and .allowAnonymousWrites $tokens -}}
  {{- fail "allowAnonymousWrites does not go with tokens" -}}
{{- else if and .allowWrites .tokens.readKey (not .tokens.writeKey) -}}
  {{- fail "with tokens.readKey, allowWrites needs tokens.writeKey" -}}
{{- else if and .allowWrites (not (or $tokens .tls.requireClientCertificates .allowAnonymousWrites)) -}}
  {{- fail "allowWrites needs tokens.writeKey, tokens.accessKey, tls.requireClientCertificates or allowAnonymousWrites" -}}
{{- end -}}
{{- end }}
