# The name of the StatefulSet and of the Service for clients. If empty: the name of the release.
name: ""

image:
  # Build the image and push it to a registry of your own.
  repository: localhost/floodmark
  # If empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The number of pods. Drain a broker before you remove its pod.
replicas: 3
# How many of the first pods form the metadata quorum: 1, 3 or 5. Only a new cluster takes its voters from this.
voters: 3

# Each pod's volume. Kubernetes does not let these change after the installation.
storage:
  size: 20Gi
  # If empty: the default storage class.
  className: ""

resources:
  requests: { cpu: 500m, memory: 512Mi }

# Settings of every node, under their names in server.properties:
#   log.retention.ms: 86400000
settings: {}
# Settings whose values are in Secrets:
#   listener.name.clients.plain.sasl.jaas.config: { name: kafka-users, key: jaas }
secretSettings: {}
# The name of a Secret whose keys become files in /etc/kafka/secrets, for settings that name a file.
secretFiles: ""

tls:
  # The name of a Secret. If set, every listener uses TLS, including HTTP.
  secretName: ""
  # The Secret's PEM file with the unencrypted private key and its certificate chain.
  keystore: tls-combined.pem
  # The Secret's PEM file with the authority's certificate.
  truststore: ca.crt
  # Whether a client needs a certificate from that authority.
  requireClientCertificate: false

sasl:
  # The name of a Secret with the nodes' password under the key `password`. If set, every listener needs a login, and
  # ACLs are on.
  secretName: ""
  # The user as which the nodes log in to each other.
  nodeUser: floodmark-node
  # The mechanisms for clients.
  mechanisms: [SCRAM-SHA-512, SCRAM-SHA-256]
  # Principals that need no ACL, besides the nodes. For example: [User:admin]
  superUsers: []

# Who may connect, as lists of a NetworkPolicy's peers. An empty list admits nobody.
networkPolicy:
  # By default, pods in the same namespace.
  clients: [{ podSelector: {} }]
  # By default, a Prometheus in any namespace.
  metrics: [{ namespaceSelector: {} }]

# The pods are spread evenly over the values of each of these node labels.
spreadOver: [kubernetes.io/hostname]
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
