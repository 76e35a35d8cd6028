{{- include "embank.restoreStrings" .Values }}
{{- $name := include "embank.name" . }}
{{- range $component, $own := include "embank.workloads" . | fromJson }}
{{- /* Pods that share a node must leave it together, or it can never be drained. */}}
{{- $movesAlone := or (eq $component "router") (not (include "embank.storeIsOnOneNode" $)) }}
{{- if and $movesAlone (or $own.autoscaling.enabled (gt (int $own.replicas) 1)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toString $own.maxUnavailable | hasSuffix "%" | ternary $own.maxUnavailable (int $own.maxUnavailable) }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "embank.releaseLabels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
{{- end }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "embank.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $component }}}
  minReplicas: {{ int $own.replicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  {{- with $own.autoscaling.metrics }}
  metrics: {{ toJson . }}
  {{- else }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $own.autoscaling.targetCpuPercent }}}
  {{- end }}
{{- end }}
{{- end }}
