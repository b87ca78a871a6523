apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "floodmark.name" . | quote }}
  labels: {{ include "floodmark.labels" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "floodmark.selector" . }}
