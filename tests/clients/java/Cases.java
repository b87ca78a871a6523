import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Cases in which Kafka's Java clients have failed against other brokers. The argument is the bootstrap servers. Node 3
 * must be in the rack "c".
 */
public class Cases {
    static Map<String, Object> common;
    static Admin admin;
    static KafkaProducer<String, String> producer;

    public static void main(String[] arguments) throws Exception {
        common = Map.of("bootstrap.servers", arguments[0]);
        admin = Admin.create(common);
        producer = new KafkaProducer<>(common, new StringSerializer(), new StringSerializer());
        writesStraightAfterCreation();
        lookupsWithNoMatch();
        anIdleSession();
        aFollowerInTheSameRack();
        aTopicCreatedAgain();
        System.exit(0);
    }

    static void writesStraightAfterCreation() throws Exception {
        List<NewTopic> topics = new ArrayList<>();
        for (int number = 0; number < 10; number++) {
            topics.add(new NewTopic("new" + number, Optional.empty(), Optional.empty()));
        }
        admin.createTopics(topics).all().get();
        for (int number = 9; number >= 0; number--) {
            require(write("new" + number, "v") == 0, "a first write is at offset 0");
        }
        require(write("never-created", "v") == 0, "a write creates its topic");
    }

    static void lookupsWithNoMatch() {
        var partition = new TopicPartition("new0", 0);
        try (var consumer = reader("new0", Map.of())) {
            var found = consumer.offsetsForTimes(Map.of(partition, System.currentTimeMillis() + 3_600_000));
            require(found.containsKey(partition) && found.get(partition) == null, "a time after the last has no offset");
        }
    }

    /** Requires idle fetches to wait. A slow machine only makes them take longer, so it cannot fail this check. */
    static void anIdleSession() {
        try (var consumer = reader("new1", Map.of("fetch.max.wait.ms", 500))) {
            long began = System.nanoTime();
            while (metric(consumer, "fetch-total") < 8) {
                consumer.poll(Duration.ofMillis(100));
            }
            require(Duration.ofNanos(System.nanoTime() - began).toMillis() >= 2500, "an idle fetch waits");
        }
    }

    static void aFollowerInTheSameRack() throws Exception {
        admin.createTopics(List.of(new NewTopic("near", Map.of(0, List.of(1, 2, 3))))).all().get();
        try (var consumer = reader("near", Map.of("client.rack", "c", "metadata.max.age.ms", 300))) {
            boolean wasNear = false;
            for (int round = 0; round < 5 || !wasNear; round++) {
                write("near", "v" + round);
                readUntil(consumer, "v" + round);
                wasNear |= metric(consumer, "preferred-read-replica") == 3;
                consumer.poll(Duration.ofMillis(400));
            }
        }
    }

    static void aTopicCreatedAgain() throws Exception {
        var topic = List.of(new NewTopic("twice", Map.of(0, List.of(2, 1, 3))));
        admin.createTopics(topic).all().get();
        try (var consumer = reader("twice", Map.of("allow.auto.create.topics", false))) {
            for (String value : List.of("a", "b", "c")) {
                write("twice", value);
            }
            readUntil(consumer, "c");
            admin.deleteTopics(List.of("twice")).all().get();
            admin.createTopics(topic).all().get();
            require(write("twice", "again") == 0, "the new topic starts at offset 0");
            readUntil(consumer, "again");
        }
    }

    static long write(String topic, String value) throws Exception {
        return producer.send(new ProducerRecord<>(topic, value)).get().offset();
    }

    static KafkaConsumer<String, String> reader(String topic, Map<String, Object> more) {
        Map<String, Object> settings = new HashMap<>(common);
        settings.putAll(more);
        settings.put("auto.offset.reset", "earliest");
        var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        consumer.assign(List.of(new TopicPartition(topic, 0)));
        return consumer;
    }

    static void readUntil(KafkaConsumer<String, String> consumer, String wanted) {
        while (true) {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                if (record.value().equals(wanted)) {
                    return;
                }
            }
        }
    }

    static double metric(KafkaConsumer<String, String> consumer, String name) {
        var named = consumer.metrics().entrySet().stream().filter(each -> each.getKey().name().equals(name));
        return named.mapToDouble(each -> ((Number) each.getValue().metricValue()).doubleValue()).max().orElse(-1);
    }

    static void require(boolean holds, String claim) {
        if (!holds) {
            System.err.println("It is not so that " + claim);
            System.exit(1);
        }
    }
}
