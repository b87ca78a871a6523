import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * The features of KafkaShareConsumer. Each case has a topic and a share group of the same name. The argument is the
 * bootstrap server of a cluster with one node, which allows locks of one second.
 */
public class ShareCases {
    static final Duration POLL = Duration.ofMillis(100);
    static final Map<String, Object> EXPLICIT = Map.of("share.acknowledgement.mode", "explicit");

    static Map<String, Object> common;
    static Admin admin;
    static KafkaProducer<String, String> producer;

    public static void main(String[] arguments) throws Exception {
        common = Map.of("bootstrap.servers", arguments[0]);
        admin = Admin.create(common);
        producer = producer(Map.of("compression.type", "zstd", "linger.ms", 60_000));
        implicitAcknowledgement();
        explicitAcknowledgement();
        recordLimit();
        renewal();
        anExpiredLock();
        transactions();
        deadLetters();
        System.exit(0);
    }

    static void implicitAcknowledgement() throws Exception {
        createQueue("implicit", Map.of(), "a", "b");
        try (var consumer = consumer("implicit", Map.of())) {
            expect(consumer, "a#1", "b#1");
            write("implicit", "c");
            expect(consumer, "c#1");
        }
        // A poll accepts the records of the poll before it, whereas closing releases them.
        try (var consumer = consumer("implicit", Map.of())) {
            expect(consumer, "c#2");
            commit(consumer);
        }
        waitForNoLag("implicit");
    }

    static void explicitAcknowledgement() throws Exception {
        createQueue("explicit", Map.of(), "accepted", "released", "rejected");
        try (var consumer = consumer("explicit", EXPLICIT)) {
            var records = expect(consumer, "accepted#1", "released#1", "rejected#1");
            consumer.acknowledge(records.get(0), AcknowledgeType.ACCEPT);
            consumer.acknowledge(records.get(1), AcknowledgeType.RELEASE);
            consumer.acknowledge(records.get(2), AcknowledgeType.REJECT);
            commit(consumer);
            consumer.acknowledge(expect(consumer, "released#2").get(0));
        }
        waitForNoLag("explicit");
    }

    /** Two consumers divide one batch between them. */
    static void recordLimit() throws Exception {
        createQueue("limited", Map.of(), "a", "b", "c", "d", "e");
        Map<String, Object> settings = Map.of("share.acquire.mode", "record_limit", "max.poll.records", 2);
        try (var first = consumer("limited", settings); var second = consumer("limited", settings)) {
            expect(first, "a#1", "b#1");
            expect(second, "c#1", "d#1");
            expect(first, "e#1");
        }
    }

    static void renewal() throws Exception {
        createQueue("renewed", Map.of("share.record.lock.duration.ms", "45000"), "slow");
        try (var consumer = consumer("renewed", EXPLICIT)) {
            var record = expect(consumer, "slow#1").get(0);
            requireEqual(Optional.of(45_000), consumer.acquisitionLockTimeoutMs());
            // The first renewal goes in a ShareAcknowledge, and the second in a ShareFetch. After each, the client
            // returns the record again.
            consumer.acknowledge(record, AcknowledgeType.RENEW);
            commit(consumer);
            consumer.acknowledge(expect(consumer, "slow#1").get(0), AcknowledgeType.RENEW);
            consumer.acknowledge(expect(consumer, "slow#1").get(0));
            commit(consumer);
        }
        waitForNoLag("renewed");
    }

    static void anExpiredLock() throws Exception {
        createQueue("expired", Map.of("share.record.lock.duration.ms", "1000"), "stuck");
        var settings = with(EXPLICIT, Map.of("share.acquire.mode", "record_limit"));
        try (var stuck = consumer("expired", settings); var other = consumer("expired", settings)) {
            expect(stuck, "stuck#1");
            expect(other, "stuck#2");
        }
    }

    static void transactions() throws Exception {
        createQueue("committed", Map.of("share.isolation.level", "read_committed"));
        try (var transactional = producer(Map.of("transactional.id", "payer"))) {
            transactional.initTransactions();
            for (String value : List.of("first", "aborted", "last")) {
                transactional.beginTransaction();
                transactional.send(new ProducerRecord<>("committed", value)).get();
                if (value.equals("aborted")) {
                    transactional.abortTransaction();
                } else {
                    transactional.commitTransaction();
                }
            }
        }
        // The client acknowledges a final marker only with a later record, so the log ends with a record.
        write("committed", "plain");
        try (var consumer = consumer("committed", Map.of())) {
            expect(consumer, "first#1", "last#1", "plain#1");
            commit(consumer);
        }
        waitForNoLag("committed");
    }

    static void deadLetters() throws Exception {
        var target = new NewTopic("dlq.failing", 1, (short) 1);
        admin.createTopics(List.of(target.configs(Map.of("errors.deadletterqueue.group.enable", "true")))).all().get();
        var settings = Map.of(
                "errors.deadletterqueue.topic.name", target.name(),
                "errors.deadletterqueue.copy.record.enable", "true",
                "share.delivery.count.limit", "2");
        createQueue("failing", settings, "rejected", "exhausted");
        try (var consumer = consumer("failing", EXPLICIT);
                var reader = new KafkaConsumer<>(common, new StringDeserializer(), new StringDeserializer())) {
            var partitions = List.of(new TopicPartition(target.name(), 0));
            reader.assign(partitions);
            reader.seek(partitions.get(0), 0);

            var records = expect(consumer, "rejected#1", "exhausted#1");
            consumer.acknowledge(records.get(0), AcknowledgeType.REJECT);
            consumer.acknowledge(records.get(1), AcknowledgeType.RELEASE);
            commit(consumer);
            requireEqual("rejected from offset 0 after 1", nextDeadLetter(reader));
            consumer.acknowledge(expect(consumer, "exhausted#2").get(0), AcknowledgeType.RELEASE);
            commit(consumer);
            requireEqual("exhausted from offset 1 after 2", nextDeadLetter(reader));
        }
        waitForNoLag("failing");
    }

    static String nextDeadLetter(KafkaConsumer<String, String> reader) {
        while (true) {
            for (var record : reader.poll(POLL)) {
                return "%s from offset %s after %s"
                        .formatted(record.value(), header(record, "offset"), header(record, "delivery.count"));
            }
        }
    }

    static String header(ConsumerRecord<String, String> record, String name) {
        return new String(record.headers().lastHeader("__dlq.errors." + name).value(), StandardCharsets.UTF_8);
    }

    /** Creates a topic with these values in one batch, and sets up the group to read it from the start. */
    static void createQueue(String name, Map<String, String> groupSettings, String... values) throws Exception {
        List<AlterConfigOp> edits = new ArrayList<>();
        for (var setting : with(groupSettings, Map.of("share.auto.offset.reset", "earliest")).entrySet()) {
            var entry = new ConfigEntry(setting.getKey(), setting.getValue());
            edits.add(new AlterConfigOp(entry, AlterConfigOp.OpType.SET));
        }
        admin.incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.GROUP, name), edits)).all().get();
        admin.createTopics(List.of(new NewTopic(name, 1, (short) 1))).all().get();
        write(name, values);
    }

    static void write(String topic, String... values) {
        for (String value : values) {
            producer.send(new ProducerRecord<>(topic, value));
        }
        producer.flush();
    }

    static KafkaProducer<String, String> producer(Map<String, Object> settings) {
        return new KafkaProducer<>(with(common, settings), new StringSerializer(), new StringSerializer());
    }

    static KafkaShareConsumer<String, String> consumer(String name, Map<String, Object> settings) {
        var all = with(with(common, settings), Map.of("group.id", name, "fetch.max.wait.ms", 100));
        var consumer = new KafkaShareConsumer<>(all, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(name));
        return consumer;
    }

    /** Polls for the next records, and requires them to be these, each given as "value#delivery count". */
    static List<ConsumerRecord<String, String>> expect(KafkaShareConsumer<String, String> consumer, String... wanted) {
        List<ConsumerRecord<String, String>> records = new ArrayList<>();
        while (records.size() < wanted.length) {
            consumer.poll(POLL).forEach(records::add);
        }
        var received = records.stream().map(record -> record.value() + "#" + record.deliveryCount().orElseThrow());
        requireEqual(List.of(wanted), received.toList());
        return records;
    }

    static void commit(KafkaShareConsumer<String, String> consumer) {
        requireEqual(List.of(Optional.empty()), List.copyOf(consumer.commitSync().values()));
    }

    static void waitForNoLag(String name) throws Exception {
        while (true) {
            var listed = admin.listShareGroupOffsets(Map.of(name, new ListShareGroupOffsetsSpec()));
            var offsets = listed.partitionsToOffsetInfo(name).get().get(new TopicPartition(name, 0));
            if (offsets != null && offsets.lag().equals(Optional.of(0L))) {
                return;
            }
            Thread.sleep(20);
        }
    }

    static <V> Map<String, V> with(Map<String, V> settings, Map<String, V> more) {
        Map<String, V> all = new HashMap<>(settings);
        all.putAll(more);
        return all;
    }

    static void requireEqual(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            new AssertionError("expected " + expected + ", and got " + actual).printStackTrace();
            System.exit(1);
        }
    }
}
