{{- include "embank.restoreStrings" .Values }}
{{- with .Values.store }}
{{- if (.s3).url }}
{{- if or .existingClaim .volume .subPath }}
{{- fail "store.s3.url excludes store.existingClaim, store.volume and store.subPath" }}
{{- end }}
{{- else if or (.s3).region (.s3).endpoint (.s3).secretName (.s3).cacheVolume }}
{{- fail "the other values of store.s3 need store.s3.url" }}
{{- else if and .existingClaim .volume }}
{{- fail "store.existingClaim and store.volume exclude each other" }}
{{- else if not (or .existingClaim .volume) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "embank.name" $ }}-store
  labels: {{- include "embank.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: {{ toJson .claim.accessModes }}
  {{- with .claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson .claim.size }}}
{{- end }}
{{- end }}
