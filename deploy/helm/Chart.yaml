apiVersion: v2
name: floodmark
description: A Kafka-compatible clustered broker in one binary
type: application
version: 0.1.0
appVersion: 0.1.0
# A pod takes its node id from the pod-index label.
kubeVersion: ">=1.28.0-0"
