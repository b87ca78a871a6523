{{- include "floodmark.checkValues" . -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secretName) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "floodmark.name" . | quote }}
  labels: {{ include "floodmark.labels" . }}
spec:
  serviceName: {{ include "floodmark.name" . }}-nodes
  replicas: {{ int .Values.replicas }}
  # No node becomes ready without a quorum, so Kubernetes must not wait for the first pod before it starts the others.
  podManagementPolicy: Parallel
  # With Parallel, a RollingUpdate would delete the highest pod even while a lower one is down, which loses the quorum.
  # Update with deploy/kubernetes-roll instead.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: {{ include "floodmark.selector" . }}
  template:
    metadata:
      labels: {{ include "floodmark.selector" . }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ toJson . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ toJson . }}
      {{- end }}
      {{- with .Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ toJson . }}
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {{ include "floodmark.selector" $ }}
        {{- end }}
      {{- end }}
      containers:
        - name: floodmark
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [as-node, serve]
          ports:
            - { name: kafka, containerPort: 9092 }
            - { name: controller, containerPort: 9093 }
            - { name: internal, containerPort: 9094 }
            - { name: http, containerPort: 8092 }
          env:
            {{- include "floodmark.environment" . | nindent 12 }}
          # The pod counts as available to the disruption budget only once it is back in every ISR. It has a day
          # to get there.
          startupProbe:
            httpGet: { path: /readyz/in-sync, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 43200
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/kafka/data }
            {{- if .Values.tls.secretName }}
            - { name: tls, mountPath: /etc/floodmark/tls, readOnly: true }
            {{- end }}
            {{- if .Values.secretFiles }}
            - { name: secret-files, mountPath: /etc/kafka/secrets, readOnly: true }
            {{- end }}
      {{- if or .Values.tls.secretName .Values.secretFiles }}
      volumes:
        {{- if .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ toJson .Values.tls.secretName }}
            items:
              - { key: {{ toJson .Values.tls.keystore }}, path: keystore.pem }
              - { key: {{ toJson .Values.tls.truststore }}, path: truststore.pem }
        {{- end }}
        {{- with .Values.secretFiles }}
        - name: secret-files
          secret: { secretName: {{ toJson . }} }
        {{- end }}
      {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ toJson . }}
        {{- end }}
        resources:
          requests: { storage: {{ toJson .Values.storage.size }} }
