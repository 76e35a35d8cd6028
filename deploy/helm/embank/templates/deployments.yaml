{{- include "embank.restoreStrings" .Values }}
{{- $name := include "embank.name" . }}
{{- range $component, $own := include "embank.workloads" . | fromJson }}
{{- $serves := ne $component "router" }}
{{- $selector := printf "%s\napp.kubernetes.io/component: %s" (include "embank.releaseLabels" $) $component }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- $s3 := and $serves ($.Values.store.s3).url | empty | ternary (dict) $.Values.store.s3 }}
{{- $env := list }}
{{- with $s3.region }}{{ $env = append $env (dict "name" "AWS_REGION" "value" .) }}{{ end }}
{{- with $s3.endpoint }}{{ $env = append $env (dict "name" "AWS_ENDPOINT_URL" "value" .) }}{{ end }}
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
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      # A service's variables, such as EMBANK_SHARD_..., would share the prefix of our options.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $.Values.drainDelaySeconds $.Values.drainTimeoutSeconds 10 }}
      securityContext: {{ toJson $.Values.podSecurityContext }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      affinity: {{ toJson $own.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      initContainers: {{ toJson $own.initContainers }}
      containers:
        - name: embank
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            {{- if $serves }}
            - serve
            {{- include "embank.storeArguments" $.Values.store | nindent 12 }}
            {{- include "embank.serveArguments" $own | nindent 12 }}
            {{- else }}
            {{- include "embank.routeArguments" $ | nindent 12 }}
            {{- end }}
            - --workers={{ max (int $own.workers) (int $own.gpus) }}
            {{- include "embank.hostArguments" $.Values | nindent 12 }}
            {{- range $own.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env: {{ concat $env ($own.env | default list) | default list | toJson }}
          {{- with $s3.secretName }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $s3 }}
            - {name: cache, mountPath: /cache}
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
        - {{ $s3.cacheVolume | default (dict "emptyDir" (dict)) | merge (dict "name" "cache") | toJson }}
        {{- else if $serves }}
        {{- $claim := dict "claimName" ($.Values.store.existingClaim | default (printf "%s-store" $name)) }}
        - {{ $.Values.store.volume | default (dict "persistentVolumeClaim" $claim) | merge (dict "name" "store") | toJson }}
        {{- end }}
        {{- range $secret := list "tls" "tokens" }}
        {{- with (get $.Values $secret).secretName }}
        - {name: {{ $secret }}, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- end }}
{{- end }}
