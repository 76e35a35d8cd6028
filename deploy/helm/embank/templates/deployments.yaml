{{- include "embank.restoreStrings" .Values }}
{{- $name := include "embank.name" . }}
{{- range $component, $own := include "embank.workloads" . | fromJson }}
{{- $serves := ne $component "router" }}
{{- $selector := printf "%s\napp.kubernetes.io/component: %s" (include "embank.releaseLabels" $) $component }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- $s3 := and $serves ($.Values.store.s3).url | empty | ternary (dict) $.Values.store.s3 }}
{{- $cache := $s3.cacheVolume | default (dict "emptyDir" (dict)) }}
{{- if $own.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $own.gpus)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  {{- /* A pod that needs a GPU may find none free until an old pod has stopped. */}}
  {{- $rolling := gt (int $own.gpus) 0 | ternary (dict "maxSurge" 1 "maxUnavailable" 1) (dict "maxSurge" 1 "maxUnavailable" 0) }}
  {{- $strategy := deepCopy ($own.strategy | default dict) }}
  {{- range $key, $value := get $strategy "rollingUpdate" | default dict }}{{ $_ := set $rolling $key $value }}{{ end }}
  {{- $_ := set $strategy "rollingUpdate" $rolling }}
  strategy: {{ eq (get $strategy "type") "Recreate" | ternary (omit $strategy "rollingUpdate") $strategy | toJson }}
  progressDeadlineSeconds: {{ max $own.startupTimeoutSeconds 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ toJson $own.podAnnotations }}
    spec:
      {{- include "embank.podBasics" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainDelaySeconds $.Values.drainTimeoutSeconds 10 }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      affinity: {{ $serves | ternary (include "embank.storeAffinity" (list $ $own.affinity)) (toJson $own.affinity) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      initContainers: {{ toJson $own.initContainers }}
      containers:
        - {{- include "embank.containerBasics" $ | nindent 10 }}
          args:
            {{- if $serves }}
            - serve
            {{- include "embank.storeArguments" $.Values.store | nindent 12 }}
            {{- if $s3 }}
            {{- include "embank.cacheArguments" (list $cache $resources) | nindent 12 }}
            {{- end }}
            {{- include "embank.serveArguments" $own | nindent 12 }}
            {{- else }}
            {{- include "embank.routeArguments" $ | nindent 12 }}
            {{- end }}
            - --workers={{ max (int $own.workers) (int $own.gpus) }}
            {{- include "embank.hostArguments" $.Values | nindent 12 }}
            {{- range $own.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          {{- include "embank.variables" (list $s3 $own.env) | nindent 10 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # Over HTTP, since the kubelet's gRPC probe cannot do TLS. /healthz fails for as long as
          # a server waits for its store, so the two probes that restart a pod ask /metrics.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: {{ div $own.startupTimeoutSeconds 2 | max 1 }}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $s3 }}
            - {name: cache, mountPath: /cache}
            {{- if ($cache.emptyDir).sizeLimit }}
            # What a compaction writes is no part of the cache, and must not count toward its limit.
            - {name: scratch, mountPath: /cache/scratch}
            {{- end }}
            {{- else if $serves }}
            - name: store
              mountPath: /store
              subPath: {{ quote $.Values.store.subPath }}
              readOnly: {{ not $.Values.allowWrites }}
            {{- end }}
            {{- range $secret := list "tls" "tokens" }}
            {{- if (get $.Values $secret).secretName }}
            - {name: {{ $secret }}, mountPath: /etc/embank/{{ $secret }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $s3 }}
        - {{ merge (dict "name" "cache") $cache | toJson }}
        {{- if ($cache.emptyDir).sizeLimit }}
        - {name: scratch, emptyDir: {}}
        {{- end }}
        {{- else if $serves }}
        - {{ include "embank.storeVolume" $ }}
        {{- end }}
        {{- range $secret := list "tls" "tokens" }}
        {{- with (get $.Values $secret).secretName }}
        - {name: {{ $secret }}, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- end }}
{{- end }}
