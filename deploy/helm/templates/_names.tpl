{{/* The limit leaves room for the hash that Kubernetes appends to the name in a label. */}}
{{- define "floodmark.name" -}}
  {{- $name := .Values.name | default .Release.Name -}}
  {{- if not (regexMatch "^[a-z]([a-z0-9-]{0,50}[a-z0-9])?$" $name) -}}
    {{- fail (printf "%q cannot name a Service: set name to at most 52 lower-case letters, digits and dashes, beginning with a letter" $name) -}}
  {{- end -}}
  {{- $name -}}
{{- end -}}

{{/* The domain under which each pod has its host name. */}}
{{- define "floodmark.domain" -}}
  {{- include "floodmark.name" . }}-nodes.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "floodmark.selector" -}}
  {{- dict "app.kubernetes.io/name" "floodmark" "app.kubernetes.io/instance" (include "floodmark.name" .) | toJson -}}
{{- end -}}

{{- define "floodmark.labels" -}}
  {{- $labels := include "floodmark.selector" . | fromJson -}}
  {{- $_ := set $labels "app.kubernetes.io/managed-by" .Release.Service -}}
  {{- set $labels "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version) | toJson -}}
{{- end -}}
