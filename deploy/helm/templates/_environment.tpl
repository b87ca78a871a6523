{{/* Fails for values that contradict each other, or that would have no effect. */}}
{{- define "floodmark.checkValues" -}}
  {{- if lt (int .Values.replicas) (int .Values.voters) -}}
    {{- fail (printf "replicas is %d, but the quorum has %d voters" (int .Values.replicas) (int .Values.voters)) -}}
  {{- end -}}
  {{- with .Values.tls -}}
    {{- if and (not .secretName) (or .requireClientCertificate (ne .keystore "tls-combined.pem") (ne .truststore "ca.crt")) -}}
      {{- fail "the values under tls need tls.secretName" -}}
    {{- end -}}
  {{- end -}}
  {{- with .Values.sasl -}}
    {{- if and (not .secretName) (or .superUsers (ne .nodeUser "floodmark-node") (ne (join "," .mechanisms) "SCRAM-SHA-512,SCRAM-SHA-256")) -}}
      {{- fail "the values under sasl need sasl.secretName" -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{/* The settings that follow from the chart's values and are the same in every pod, as JSON. */}}
{{- define "floodmark.ownSettings" -}}
  {{- $tls := .Values.tls.secretName -}}
  {{- $sasl := .Values.sasl.secretName -}}
  {{- $protocol := print (ternary "" "SASL_" (empty $sasl)) (ternary "PLAINTEXT" "SSL" (empty $tls)) -}}
  {{- $voters := list -}}
  {{- range until (int .Values.voters) -}}
    {{- $voters = append $voters (printf "%s-%d.%s:9093" (include "floodmark.name" $) . (include "floodmark.domain" $)) -}}
  {{- end -}}
  {{- $settings := dict
    "process.roles" "broker,controller"
    "controller.quorum.bootstrap.servers" (join "," $voters)
    "listeners" "CLIENTS://:9092,CONTROLLER://:9093,INTERNAL://:9094"
    "listener.security.protocol.map" (printf "CLIENTS:%s,CONTROLLER:%s,INTERNAL:%s" $protocol $protocol $protocol)
    "controller.listener.names" "CONTROLLER"
    "inter.broker.listener.name" "INTERNAL"
    "log.dirs" "/var/lib/kafka/data"
    "http.listener" "0.0.0.0:8092"
  -}}
  {{- if $tls -}}
    {{- $_ := set $settings "ssl.keystore.location" "/etc/floodmark/tls/keystore.pem" -}}
    {{- $_ := set $settings "ssl.truststore.location" "/etc/floodmark/tls/truststore.pem" -}}
    {{- $_ := set $settings "listener.name.clients.ssl.client.auth" (ternary "required" "none" (not (empty .Values.tls.requireClientCertificate))) -}}
    {{- range list "controller" "internal" -}}
      {{- $_ := set $settings (printf "listener.name.%s.ssl.client.auth" .) "required" -}}
    {{- end -}}
  {{- end -}}
  {{- if $sasl -}}
    {{- $_ := set $settings "listener.name.clients.sasl.enabled.mechanisms" (join "," .Values.sasl.mechanisms) -}}
    {{- range list "sasl.enabled.mechanisms" "sasl.mechanism.inter.broker.protocol" "sasl.mechanism.controller.protocol" -}}
      {{- $_ := set $settings . "SCRAM-SHA-512" -}}
    {{- end -}}
    {{- $_ := set $settings "authorizer.class.name" "org.apache.kafka.metadata.authorizer.StandardAuthorizer" -}}
    {{- $_ := set $settings "super.users" (prepend .Values.sasl.superUsers (print "User:" .Values.sasl.nodeUser) | join ";") -}}
  {{- end -}}
  {{- if .Values.secretSettings -}}
    {{- $_ := set $settings "config.providers" "secret" -}}
    {{- $_ := set $settings "config.providers.secret.class" "org.apache.kafka.common.config.provider.EnvVarConfigProvider" -}}
  {{- end -}}
  {{- toJson $settings -}}
{{- end -}}

{{/* The container's variables. */}}
{{- define "floodmark.environment" -}}
{{- $settings := include "floodmark.ownSettings" . | fromJson -}}
{{- $given := concat (keys (.Values.settings | default dict)) (keys (.Values.secretSettings | default dict)) -}}
{{- /* Besides its own settings, the chart refuses their synonyms, and the settings that they would override. */ -}}
{{- $reserved := concat (keys $settings) (list
  "node.id" "broker.id" "advertised.listeners" "controller.quorum.voters" "log.dir" "metadata.log.dir" "ssl.client.auth"
  "listener.name.internal.sasl.jaas.config" "listener.name.controller.sasl.jaas.config"
) -}}
{{- range $given -}}
  {{- if has . $reserved -}}
    {{- fail (printf "%s follows from the chart's values, so it cannot be in settings or secretSettings" .) -}}
  {{- end -}}
{{- end -}}
{{- /* The console shows records, so other pods get only the probes and the metrics. */ -}}
{{- $_ := set $settings "http.console.local.only" "true" -}}
{{- $_ := set $settings "logging.format" "json" -}}
{{- range $key, $value := .Values.settings -}}
  {{- /* toJson writes a large number in full, where toString would use an exponent. */ -}}
  {{- $_ := set $settings $key (ternary $value (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- $host := printf "%s-$(KAFKA_NODE_ID).%s" (include "floodmark.name" .) (include "floodmark.domain" .) -}}
- name: KAFKA_NODE_ID
  valueFrom:
    fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
- name: KAFKA_ADVERTISED_LISTENERS
  value: CLIENTS://{{ $host }}:9092,CONTROLLER://{{ $host }}:9093,INTERNAL://{{ $host }}:9094
{{- if .Values.sasl.secretName }}
- name: NODE_USER
  value: {{ toJson .Values.sasl.nodeUser }}
- name: NODE_PASSWORD
  valueFrom:
    secretKeyRef: { name: {{ toJson .Values.sasl.secretName }}, key: password }
{{- end }}
{{- /* A secret goes through a config provider, because a backslash in a KAFKA_ variable would be an escape. */ -}}
{{- range $key, $source := .Values.secretSettings }}
  {{- if hasKey ($.Values.settings | default dict) $key -}}
    {{- fail (printf "%s is in both settings and secretSettings" $key) -}}
  {{- end -}}
  {{- $variable := print "SECRET_" (include "floodmark.variableName" $key) -}}
  {{- $_ := set $settings $key (printf "${secret:%s}" $variable) }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{ toJson $source }}
{{- end }}
{{- /* Kubernetes expands $(NAME) and $$ in a value, and the node applies the escapes of a properties file. */ -}}
{{- range $key, $value := $settings }}
- name: KAFKA_{{ include "floodmark.variableName" $key }}
  value: {{ $value | replace "\\" "\\\\" | replace "$" "$$" | toJson }}
{{- end }}
{{- end -}}

{{- define "floodmark.variableName" -}}
  {{- . | replace "_" "__" | replace "-" "___" | replace "." "_" | upper -}}
{{- end -}}
