apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "floodmark.name" . | quote }}
  labels: {{ include "floodmark.labels" . }}
spec:
  podSelector:
    matchLabels: {{ include "floodmark.selector" . }}
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: {{ include "floodmark.selector" . }} } }]
      ports: [{ port: kafka }, { port: controller }, { port: internal }]
    {{- /* A rule without peers would admit everybody, so it is left out. */}}
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{ port: kafka }]
    {{- end }}
    {{- with .Values.networkPolicy.metrics }}
    - from: {{ toJson . }}
      ports: [{ port: http }]
    {{- end }}
