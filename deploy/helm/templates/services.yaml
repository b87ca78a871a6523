apiVersion: v1
kind: Service
metadata:
  name: {{ include "floodmark.name" . | quote }}
  labels: {{ include "floodmark.labels" . }}
spec:
  selector: {{ include "floodmark.selector" . }}
  ports:
    - { name: kafka, port: 9092 }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "floodmark.name" . }}-nodes
  labels: {{ include "floodmark.labels" . }}
spec:
  clusterIP: None
  # The nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector: {{ include "floodmark.selector" . }}
  ports:
    - { name: kafka, port: 9092 }
    - { name: controller, port: 9093 }
    - { name: internal, port: 9094 }
