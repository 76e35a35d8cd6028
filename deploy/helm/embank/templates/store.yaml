{{- include "embank.restoreStrings" .Values }}
{{- with .Values.store }}
{{- if and .existingClaim .volume }}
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
