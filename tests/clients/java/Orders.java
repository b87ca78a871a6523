import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.StateRestoreListener;
import org.apache.kafka.streams.processor.TimestampExtractor;
import org.apache.kafka.streams.state.Stores;

/**
 * The Kafka Streams application that tests/clients/streams.rs describes. Its arguments are the bootstrap servers and a
 * state directory.
 */
public class Orders {
    public static void main(String[] arguments) {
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
                "session.timeout.ms", 6000,
                "heartbeat.interval.ms", 1000,
                "task.timeout.ms", 600_000));
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> StreamThreadExceptionResponse.SHUTDOWN_CLIENT);
        streams.setGlobalStateRestoreListener(new Restorations());
        streams.setStateListener((state, before) -> System.out.println("now " + state));
        streams.start();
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
