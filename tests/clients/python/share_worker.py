"""The worker that tests/clients/share_workers.rs describes, with confluent-kafka (librdkafka)."""

import sys

from confluent_kafka import AcknowledgeType, ShareConsumer

settings = {"group.id": "workers", "share.acknowledgement.mode": "explicit", "fetch.wait.max.ms": 100}
consumer = ShareConsumer({"bootstrap.servers": sys.argv[1]} | settings)
consumer.subscribe(["jobs"])
while True:
    for record in consumer.poll(1):
        job = record.value().decode()
        print("job", job, record.delivery_count(), flush=True)
        fails = job.endswith("0") and record.delivery_count() == 1
        consumer.acknowledge(record, AcknowledgeType.RELEASE if fails else AcknowledgeType.ACCEPT)
