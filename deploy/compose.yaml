# Three nodes, for clients on localhost:9092, 9093 and 9094, with consoles on 8092, 8093 and 8094:
#   docker compose --file deploy/compose.yaml up
# Other containers on the same network use node-1:19092.
name: floodmark

x-node: &node
  build: ..
  restart: unless-stopped
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8092/readyz"]
    interval: 5s

x-settings: &settings
  KAFKA_PROCESS_ROLES: broker,controller
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@node-1:19093,2@node-2:19093,3@node-3:19093
  KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:19093
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
  KAFKA_HTTP_LISTENER: 0.0.0.0:8092

services:
  node-1:
    <<: *node
    hostname: node-1
    ports: ["127.0.0.1:9092:9092", "127.0.0.1:8092:8092"]
    volumes: ["node-1:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: "1"
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-1:19092,OUTSIDE://localhost:9092
      KAFKA_HTTP_ADVERTISED_URL: http://localhost:8092
  node-2:
    <<: *node
    hostname: node-2
    ports: ["127.0.0.1:9093:9092", "127.0.0.1:8093:8092"]
    volumes: ["node-2:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: "2"
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-2:19092,OUTSIDE://localhost:9093
      KAFKA_HTTP_ADVERTISED_URL: http://localhost:8093
  node-3:
    <<: *node
    hostname: node-3
    ports: ["127.0.0.1:9094:9092", "127.0.0.1:8094:8092"]
    volumes: ["node-3:/var/lib/kafka/data"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: "3"
      KAFKA_ADVERTISED_LISTENERS: INSIDE://node-3:19092,OUTSIDE://localhost:9094
      KAFKA_HTTP_ADVERTISED_URL: http://localhost:8094

volumes:
  node-1:
  node-2:
  node-3:
