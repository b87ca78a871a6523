"""Checks that the shipper loses no order, however often chaos makes it fail. The first command fails:

floodmark cluster --port 0 --temp --topic orders --topic shipments --chaos --seed 3 -- pytest -k commit_first
floodmark cluster --port 0 --temp --topic orders --topic shipments --chaos --seed 3 -- pytest -k ship_first
"""

import os
import time

import pytest
import shipper
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

CLIENT = {"bootstrap.servers": os.environ.get("KAFKA_BOOTSTRAP_SERVERS"), "client.id": "test"}
CONSUMER = {**CLIENT, "group.id": "shipper", "enable.auto.commit": False, "auto.offset.reset": "earliest"}
ORDERS = 10_000
FAILURES = 5


def run_until_it_fails(handle_order):
    """Runs the service once, and returns the offset of the order that it was given first."""
    consumer = Consumer(CONSUMER)
    consumer.assign([TopicPartition("orders", 0)])
    # Without retries, this stands for any step that can fail, such as a call to a database.
    producer = Producer({**CLIENT, "client.id": "shipper", "retries": 0})
    offsets = []
    with pytest.raises(KafkaException):
        while (order := consumer.poll(60)) is not None:
            if not order.error():
                offsets.append(order.offset())
                handle_order(consumer, producer, order)
                time.sleep(0.01)
    consumer.close()
    return offsets[0]


def read_shipments():
    consumer = Consumer({**CONSUMER, "enable.partition.eof": True})
    consumer.assign([TopicPartition("shipments", 0, OFFSET_BEGINNING)])
    shipped = set()
    while True:
        record = consumer.poll(60)
        if not record.error():
            shipped.add(int(record.value()))
        elif record.error().code() == KafkaError._PARTITION_EOF:
            return shipped


@pytest.mark.parametrize("handle_order", [shipper.commit_first, shipper.ship_first])
def test_no_order_is_lost(handle_order):
    producer = Producer({**CLIENT, "enable.idempotence": True})
    for number in range(ORDERS):
        producer.produce("orders", str(number))
    producer.flush()

    resumed_at = [run_until_it_fails(handle_order) for _ in range(FAILURES)]

    lost = set(range(resumed_at[-1])) - read_shipments()
    assert not lost, f"these orders were committed and never shipped: {sorted(lost)}"
