// Run this with kafkajs installed:
//   floodmark cluster --port 0 --temp --topic orders:1 -- node --test failover.test.mjs

import assert from "node:assert/strict";
import { test } from "node:test";
import { Kafka } from "kafkajs";

async function chaos(fault) {
  const response = await fetch(`${process.env.FLOODMARK_CHAOS_URL}/faults`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.FLOODMARK_CHAOS_TOKEN}` },
    body: JSON.stringify(fault),
  });
  assert.ok(response.ok, await response.text());
}

test("writes go on when the leader dies", async (context) => {
  const producer = new Kafka({ brokers: process.env.KAFKA_BOOTSTRAP_SERVERS.split(",") }).producer();
  await producer.connect();
  context.after(() => producer.disconnect());

  await producer.send({ topic: "orders", messages: [{ value: "first" }] });
  await chaos({ fault: "kill", node: "leader:orders-0" });
  const [written] = await producer.send({ topic: "orders", messages: [{ value: "second" }] });
  assert.equal(written.baseOffset, "1");
});
