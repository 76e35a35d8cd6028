{{- include "embank.restoreStrings" .Values }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "embank.name" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
  annotations: {{ (.Values.serviceAccount).annotations | default dict | toJson }}
automountServiceAccountToken: false
