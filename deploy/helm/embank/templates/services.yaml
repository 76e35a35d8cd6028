{{- include "embank.restoreStrings" .Values }}
{{- $name := include "embank.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "embank.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "embank.releaseLabels" . | nindent 4 }}
    app.kubernetes.io/component: {{ include "embank.front" . }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
{{- range $component, $_ := include "embank.workloads" . | fromJson }}
---
# Headless: its name resolves to every pod, so that gRPC balances calls and not connections.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}
  labels:
    {{- include "embank.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  clusterIP: None
  {{- if hasPrefix "shard-" $component }}
  # The router checks health itself, and so has a connection ready when a new pod is.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "embank.releaseLabels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
{{- end }}
