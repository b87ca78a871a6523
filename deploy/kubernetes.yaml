# Three nodes, for clients in the same namespace at floodmark:9092. It needs Kubernetes 1.28 or later.
# Set the image to your own build, and then: kubectl apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: floodmark
spec:
  selector: { app.kubernetes.io/name: floodmark }
  ports:
    - { name: kafka, port: 9092 }
---
apiVersion: v1
kind: Service
metadata:
  name: floodmark-nodes
spec:
  clusterIP: None
  # The nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: floodmark }
  ports:
    - { name: kafka, port: 9092 }
    - { name: controller, port: 9093 }
---
# No listener requires authentication, so this policy is the only access control.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: floodmark
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: floodmark }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: {} }]
      ports: [{ port: kafka }]
    - from: [{ podSelector: { matchLabels: { app.kubernetes.io/name: floodmark } } }]
      ports: [{ port: controller }]
    # Metrics, for a Prometheus in any namespace.
    - from: [{ namespaceSelector: {} }]
      ports: [{ port: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: floodmark
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: floodmark }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: floodmark
spec:
  serviceName: floodmark-nodes
  replicas: 3
  # No node becomes ready without a quorum, so Kubernetes must not wait for the first pod before it starts the others.
  podManagementPolicy: Parallel
  # With Parallel, a RollingUpdate would delete the highest pod even while a lower one is down, which loses the quorum.
  # Update with deploy/kubernetes-roll instead.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: floodmark }
  template:
    metadata:
      labels: { app.kubernetes.io/name: floodmark }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: { app.kubernetes.io/name: floodmark }
      containers:
        - name: floodmark
          image: localhost/floodmark:0.1.0
          ports:
            - { name: kafka, containerPort: 9092 }
            - { name: controller, containerPort: 9093 }
            - { name: http, containerPort: 8092 }
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - name: KAFKA_NODE_ID
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - name: NODES
              value: floodmark-nodes.$(NAMESPACE).svc
            - name: KAFKA_PROCESS_ROLES
              value: broker,controller
            - name: KAFKA_CONTROLLER_QUORUM_BOOTSTRAP_SERVERS
              value: floodmark-0.$(NODES):9093,floodmark-1.$(NODES):9093,floodmark-2.$(NODES):9093
            - name: KAFKA_LISTENERS
              value: PLAINTEXT://:9092,CONTROLLER://:9093
            - name: KAFKA_ADVERTISED_LISTENERS
              value: PLAINTEXT://floodmark-$(KAFKA_NODE_ID).$(NODES):9092,CONTROLLER://floodmark-$(KAFKA_NODE_ID).$(NODES):9093
            - name: KAFKA_HTTP_LISTENER
              value: 0.0.0.0:8092
            # The console shows records, so other pods get only the probes and the metrics. To open the console:
            #   kubectl port-forward floodmark-0 8092
            - name: KAFKA_HTTP_CONSOLE_LOCAL_ONLY
              value: "true"
            - name: KAFKA_LOGGING_FORMAT
              value: json
          # The pod counts as available to the disruption budget only once it is back in every ISR. It has a day
          # to get there.
          startupProbe:
            httpGet: { path: /readyz/in-sync, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 43200
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/kafka/data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
