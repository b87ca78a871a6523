import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StoreQueryParameters;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.InvalidStateStoreException;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.StateRestoreListener;
import org.apache.kafka.streams.processor.TimestampExtractor;
import org.apache.kafka.streams.state.QueryableStoreTypes;
import org.apache.kafka.streams.state.Stores;

/**
 * The Kafka Streams application that tests/clients/streams.rs describes. Its arguments are the bootstrap servers, a
 * state directory, the group protocol and the instance's number.
 */
public class Orders {
    public static void main(String[] arguments) throws InterruptedException {
        Duration window = Duration.ofSeconds(100), forEver = Duration.ofDays(100 * 365);
        StreamsBuilder builder = new StreamsBuilder();
        var regions = builder.<String, String>table(
                "customers", timed((record, latest) -> 0), Materialized.as(Stores.inMemoryKeyValueStore("regions")));
        builder.stream("orders", timed((record, latest) -> 1000 * Long.parseLong(field(record.value(), 1))))
                .selectKey((none, order) -> field(order, 0))
                .leftJoin(regions, (order, region) -> String.valueOf(region))
                .groupBy((customer, region) -> region)
                .windowedBy(TimeWindows.ofSizeAndGrace(window, forEver))
                .count(Materialized.as("tallies"))
                .toStream()
                .map((key, count) -> KeyValue.pair(key.key() + "@" + key.window().start() / 1000, count.toString()))
                .to("counts");

        Properties settings = new Properties();
        settings.putAll(Map.of(
                "bootstrap.servers", arguments[0],
                "state.dir", arguments[1],
                "application.id", "orders",
                "processing.guarantee", "exactly_once_v2",
                "default.key.serde", Serdes.StringSerde.class,
                "default.value.serde", Serdes.StringSerde.class,
                "statestore.cache.max.bytes", 0,
                "group.protocol", arguments[2],
                "task.timeout.ms", 600_000));
        boolean isClassic = arguments[2].equals("classic");
        if (isClassic) {
            settings.putAll(Map.of("session.timeout.ms", 6000, "heartbeat.interval.ms", 1000));
        } else {
            // The endpoint only names the instance. Nothing listens on it, or connects to it.
            settings.putAll(Map.of("num.stream.threads", 2, "application.server", "127.0.0.1:" + arguments[3]));
        }
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> StreamThreadExceptionResponse.SHUTDOWN_CLIENT);
        streams.setGlobalStateRestoreListener(new Restorations());
        streams.setStateListener((state, before) -> System.out.println("now " + state));
        streams.start();
        while (!isClassic) {
            System.out.println("queries" + query(streams));
            Thread.sleep(200);
        }
    }

    /**
     * For each customer, gives the instances that have the active and the standby copy of its region, and the region
     * that this instance finds in its own copy.
     */
    static String query(KafkaStreams streams) {
        StringBuilder answers = new StringBuilder();
        try {
            for (int number = 0; number < 20; number++) {
                String customer = "c" + number;
                var hosts = streams.queryMetadataForKey("regions", customer, Serdes.String().serializer());
                if (hosts == null || hosts.partition() < 0) {
                    return " unavailable";
                }
                var store = StoreQueryParameters.fromNameAndType("regions", QueryableStoreTypes.keyValueStore());
                var region = streams.store(store.withPartition(hosts.partition()).enableStaleStores()).get(customer);
                answers.append(" ").append(hosts.activeHost().port());
                hosts.standbyHosts().forEach(host -> answers.append("+").append(host.port()));
                answers.append("=").append(region);
            }
        } catch (InvalidStateStoreException rebalancing) {
            return " unavailable";
        }
        return answers.toString();
    }

    static Consumed<String, String> timed(TimestampExtractor extractor) {
        return Consumed.<String, String>with(extractor);
    }

    static String field(Object line, int index) {
        return line.toString().split(" ")[index];
    }

    static class Restorations implements StateRestoreListener {
        public void onRestoreStart(TopicPartition changelog, String store, long from, long until) {}

        public void onBatchRestored(TopicPartition changelog, String store, long until, long records) {}

        public void onRestoreEnd(TopicPartition changelog, String store, long records) {
            if (records > 0 && changelog.topic().endsWith("-changelog")) {
                System.out.println("restored " + store);
            }
        }
    }
}
