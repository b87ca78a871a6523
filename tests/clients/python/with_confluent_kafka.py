"""Runs the scenario that tests/clients/tour.rs describes, with confluent-kafka."""

import tour
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

common = {"bootstrap.servers": tour.SERVERS}
admin = AdminClient(common)
admin.create_topics([NewTopic("t", 3, 3)])["t"].result()
producers = {codec: Producer(common | {"compression.type": codec}) for codec in tour.CODECS}
group = {"group.id": "g", "group.protocol": tour.PROTOCOL, "auto.offset.reset": "earliest", "enable.auto.commit": False}
consumer, seen = Consumer(common | group), set()
consumer.subscribe(["t"])

for half, total in tour.halves():
    for codec, producer in producers.items():
        for partition, value in tour.records(half, codec):
            producer.produce("t", value, partition=partition)
        producer.flush()
    while len(seen) < total:
        record = consumer.poll(1)
        if record is not None and not record.error():
            tour.show(record.value(), seen)
    consumer.commit(asynchronous=False)
consumer.close()
