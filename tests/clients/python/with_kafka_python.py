"""Runs the scenario that tests/clients/tour.rs describes, with kafka-python."""

import tour
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import NewTopic

common = {"bootstrap_servers": tour.SERVERS.split(",")}
admin = KafkaAdminClient(**common)
admin.create_topics([NewTopic("t", 3, 3)])
admin.close()
producers = {
    codec: KafkaProducer(**common, compression_type=None if codec == "none" else codec) for codec in tour.CODECS
}
consumer = KafkaConsumer("t", **common, group_id="g", auto_offset_reset="earliest", enable_auto_commit=False)
seen = set()

for half, total in tour.halves():
    for codec, producer in producers.items():
        for sent in [producer.send("t", value, partition=partition) for partition, value in tour.records(half, codec)]:
            sent.get()
    while len(seen) < total:
        for records in consumer.poll(1000).values():
            for record in records:
                tour.show(record.value, seen)
    consumer.commit()
for client in [consumer, *producers.values()]:
    client.close()
