"""Tests that use the pytest fixture. Run them with `pytest test_failover.py`."""

import pytest
from confluent_kafka import KafkaError, Producer


def send(producer, value):
    """Writes one record, and returns its offset or its error."""
    reports = []
    producer.produce("orders", value, on_delivery=lambda error, record: reports.append(error or record.offset()))
    producer.flush()
    return reports[0]


@pytest.mark.floodmark(topics={"orders": 1})
def test_writes_go_on_when_the_leader_dies(floodmark_cluster):
    producer = Producer({"bootstrap.servers": floodmark_cluster.bootstrap_servers, "enable.idempotence": True})
    assert send(producer, "first") == 0
    floodmark_cluster.kill("leader:orders-0")
    assert send(producer, "second") == 1


@pytest.mark.floodmark(topics={"orders": 1})
@pytest.mark.parametrize(("is_idempotent", "offset"), [(True, 0), (False, 1)])
def test_only_idempotence_keeps_a_lost_reply_from_duplicating_a_record(floodmark_cluster, is_idempotent, offset):
    floodmark_cluster.requests(api="Produce", drop_reply=True, count=1)
    producer = Producer({"bootstrap.servers": floodmark_cluster.bootstrap_servers, "enable.idempotence": is_idempotent})
    assert send(producer, "once") == offset


@pytest.mark.floodmark(topics={"orders": 1})
def test_an_error_reaches_the_application(floodmark_cluster):
    floodmark_cluster.requests(api="Produce", error="TOPIC_AUTHORIZATION_FAILED")
    producer = Producer({"bootstrap.servers": floodmark_cluster.bootstrap_servers})
    assert send(producer, "refused").code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
