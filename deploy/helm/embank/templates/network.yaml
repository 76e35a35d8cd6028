{{- include "embank.restoreStrings" .Values }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if and (has $.Values.service.type (list "NodePort" "LoadBalancer")) (not .callers) }}
{{- fail (printf "a service of type %s needs networkPolicy.callers, such as [{ipBlock: {cidr: 10.0.0.0/8}}]" $.Values.service.type) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "embank.name" $ }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "embank.releaseLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: 50051}, {port: 9464}]
    {{- with .scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 9464}]
    {{- end }}
{{- with .callers }}
---
# Other namespaces reach the routers, and never the shards behind them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "embank.name" $ }}-callers
  labels: {{- include "embank.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "embank.releaseLabels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ include "embank.front" $ }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports: [{port: 50051}]
{{- end }}
{{- end }}
{{- end }}
