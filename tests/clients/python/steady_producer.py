"""Writes a record to the topic `t` ten times a second, with confluent-kafka (librdkafka), until it is killed."""

import sys

from confluent_kafka import Producer

producer = Producer({"bootstrap.servers": sys.argv[1], "client.id": "python"})
while True:
    producer.produce("t", b"x")
    producer.flush()
    producer.poll(0.1)
