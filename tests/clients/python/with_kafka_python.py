"""Runs the scenario that tests/clients/tour.rs describes, with kafka-python."""

import contextlib

import tour
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import NewTopic
from kafka.errors import KafkaConnectionError

common = {"bootstrap_servers": tour.SERVERS.split(",")}
admin = KafkaAdminClient(**common)
admin.create_topics([NewTopic("t", 3, 3)])
admin.close()
producers = {
    codec: KafkaProducer(**common, compression_type=None if codec == "none" else codec) for codec in tour.CODECS
}
consumer = KafkaConsumer("t", **common, group_id="g", auto_offset_reset="earliest", enable_auto_commit=False)
seen = set()


def commit():
    # When its search for the coordinator and its metadata request both go to a dead broker, kafka-python raises this
    # error, and leaves it to the application to commit again.
    while True:
        with contextlib.suppress(KafkaConnectionError):
            return consumer.commit()


for half, total in tour.halves():
    for codec, producer in producers.items():
        for sent in [producer.send("t", value, partition=partition) for partition, value in tour.records(half, codec)]:
            sent.get()
    while len(seen) < total:
        for records in consumer.poll(1000).values():
            for record in records:
                tour.show(record.value, seen)
    commit()
for client in [consumer, *producers.values()]:
    client.close()
