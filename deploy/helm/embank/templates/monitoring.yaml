{{- include "embank.restoreStrings" .Values }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "embank.name" . }}
  labels: {{ include "embank.labels" . | fromYaml | merge (deepCopy .Values.serviceMonitor.labels) | toJson }}
spec:
  jobLabel: app.kubernetes.io/name
  targetLabels: [app.kubernetes.io/component]
  selector:
    matchLabels: {{- include "embank.releaseLabels" . | nindent 6 }}
  endpoints:
    {{- $interval := toString .Values.serviceMonitor.interval }}
    - {port: metrics, interval: {{ regexReplaceAll "^([0-9]+)$" $interval "${1}s" | quote }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "embank.name" . }}
  labels: {{ include "embank.labels" . | fromYaml | merge (deepCopy .Values.prometheusRule.labels) | toJson }}
spec: {{- .Files.Get "files/alerts.yaml" | required "files/alerts.yaml is missing" | nindent 2 }}
{{- end }}
