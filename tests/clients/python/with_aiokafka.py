"""Runs the scenario that tests/clients/tour.rs describes, with aiokafka."""

import asyncio

import tour
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic


async def main():
    common = {"bootstrap_servers": tour.SERVERS.split(",")}
    admin = AIOKafkaAdminClient(**common)
    await admin.start()
    await admin.create_topics([NewTopic("t", 3, 3)])
    await admin.close()
    producers = {
        codec: AIOKafkaProducer(**common, acks="all", compression_type=None if codec == "none" else codec)
        for codec in tour.CODECS
    }
    consumer = AIOKafkaConsumer("t", **common, group_id="g", auto_offset_reset="earliest", enable_auto_commit=False)
    clients, seen = [*producers.values(), consumer], set()
    for client in clients:
        await client.start()

    for half, total in tour.halves():
        for codec, producer in producers.items():
            records = tour.records(half, codec)
            await asyncio.gather(*[await producer.send("t", value, partition=at) for at, value in records])
        while len(seen) < total:
            tour.show((await consumer.getone()).value, seen)
        await consumer.commit()
    for client in clients:
        await client.stop()


asyncio.run(main())
