"""The login program that tests/clients/security.rs describes, for confluent-kafka (librdkafka)."""

import sys
import time

from confluent_kafka import Consumer, Producer

SERVERS, TRUST, KEY, TOKEN_URL, *MECHANISMS = sys.argv[1:]

for mechanism in MECHANISMS:
    settings = {"bootstrap.servers": SERVERS, "ssl.ca.location": TRUST}
    if mechanism == "SSL":
        settings |= {"security.protocol": "SSL", "ssl.key.location": KEY, "ssl.certificate.location": KEY}
    else:
        settings |= {"security.protocol": "SASL_SSL", "sasl.mechanism": mechanism}
    if mechanism == "OAUTHBEARER":
        grant = {"method": "oidc", "token.endpoint.url": TOKEN_URL, "client.id": "alice"}
        grant["client.secret"] = "alice-password"
        settings |= {f"sasl.oauthbearer.{key}": value for key, value in grant.items()}
    elif mechanism != "SSL":
        settings |= {"sasl.username": "alice", "sasl.password": "alice-password"}

    topic = f"librdkafka-{mechanism}"
    producer = Producer(settings | {"enable.idempotence": True})
    consumer = Consumer(settings | {"group.id": topic, "auto.offset.reset": "earliest"})
    for number in range(12):
        producer.produce(topic, b"x" * 50_000)
        producer.flush()
        if number == 0:
            consumer.subscribe([topic])
        while (record := consumer.poll(1)) is None or record.error():
            pass
        time.sleep(0.25)
    consumer.close()
    print(topic)
