// Runs the scenario that tests/clients/tour.rs describes, with kafkajs.
import { existsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import kafkajs from "kafkajs";

const { CompressionTypes, Kafka, Partitioners, logLevel } = kafkajs;
const [servers, goOn] = process.argv.slice(2);
const codecs = { none: CompressionTypes.None, gzip: CompressionTypes.GZIP };
const records = 30;

async function until(condition) {
  while (!(await condition())) await setTimeout(20);
}

const kafka = new Kafka({ brokers: servers.split(","), logLevel: logLevel.WARN });
const admin = kafka.admin();
const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
// kafkajs looks for a new coordinator only once its retries have run out, and then joins as a new member.
const timing = { maxWaitTimeInMs: 500, sessionTimeout: 6000, heartbeatInterval: 1000, retry: { retries: 2 } };
const consumer = kafka.consumer({ groupId: "g", ...timing });
await Promise.all([admin, producer, consumer].map((client) => client.connect()));
await admin.createTopics({ topics: [{ topic: "t", numPartitions: 3, replicationFactor: 3 }] });

const seen = new Set();
let committed = 0;
const positions = new Map();
consumer.on(consumer.events.COMMIT_OFFSETS, ({ payload }) => {
  for (const { partition, offset } of payload.topics[0].partitions) positions.set(partition, Number(offset));
  committed = [...positions.values()].reduce((sum, offset) => sum + offset);
});
await consumer.subscribe({ topics: ["t"], fromBeginning: true });
await consumer.run({
  eachMessage: async ({ message }) => {
    console.log(`read ${message.value}`);
    seen.add(`${message.value}`);
  },
});

for (const half of [1, 2]) {
  for (const [codec, compression] of Object.entries(codecs)) {
    const message = (_, number) => ({ partition: number % 3, value: `${half} ${codec} ${number} ${".".repeat(200)}` });
    await producer.send({ topic: "t", compression, messages: Array.from({ length: records }, message) });
  }
  await until(() => seen.size === half * records * Object.keys(codecs).length && committed >= seen.size);
  if (half === 1) {
    console.log("halfway");
    await until(() => existsSync(goOn));
  }
}
await Promise.all([admin, producer, consumer].map((client) => client.disconnect()));
