{{- include "embank.restoreStrings" .Values }}
{{- $s3 := (.Values.store.s3).url | empty | ternary (dict) .Values.store.s3 }}
{{- $own := required "upkeep has no values; upgrade with --reset-then-reuse-values" .Values.upkeep }}
{{- $isNeeded := not (or $s3 .Values.allowWrites) }}
{{- if kindIs "invalid" $own.enabled | ternary $isNeeded $own.enabled }}
{{- $scratch := list (dict "name" "EMBANK_STORE_CACHE_DIR" "value" "/tmp/cache") }}
{{- $tolerations := list }}
{{- range omit (include "embank.workloads" . | fromJson) "router" }}
{{- $tolerations = concat $tolerations (.tolerations | default list) | uniq }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "embank.name" . }}-upkeep
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  schedule: {{ quote $own.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: 86400 # Or a job that cannot start would keep all later ones away.
      template:
        metadata:
          labels:
            {{- include "embank.releaseLabels" . | nindent 12 }}
            app.kubernetes.io/component: upkeep
          annotations: {{ toJson $own.podAnnotations }}
        spec:
          {{- include "embank.podBasics" . | nindent 10 }}
          restartPolicy: Never
          nodeSelector: {{ toJson .Values.server.nodeSelector }}
          tolerations: {{ $tolerations | default list | toJson }}
          affinity: {{ include "embank.storeAffinity" (list . dict) }}
          containers:
            - {{- include "embank.containerBasics" . | nindent 14 }}
              args:
                - maintain
                {{- include "embank.storeArguments" .Values.store | nindent 16 }}
                - --missing-ok
              {{- include "embank.variables" (list $s3 (concat $scratch ($own.env | default list))) | nindent 14 }}
              resources: {{ toJson $own.resources }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                {{- if not $s3 }}
                - {name: store, mountPath: /store, subPath: {{ quote .Values.store.subPath }}}
                {{- end }}
          volumes:
            - {name: tmp, emptyDir: {}}
            {{- if not $s3 }}
            - {{ include "embank.storeVolume" . }}
            {{- end }}
{{- end }}
