import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Runs the scenario that tests/clients/tour.rs describes, with Kafka's Java client. */
public class Tour {
    static final List<String> CODECS = List.of("none", "gzip", "snappy", "lz4", "zstd");
    static final int RECORDS = 30;

    public static void main(String[] args) throws Exception {
        try (var admin = Admin.create(Map.of("bootstrap.servers", args[0]))) {
            admin.createTopics(List.of(new NewTopic("t", 3, (short) 3))).all().get();
        }
        var producers = new HashMap<String, KafkaProducer<String, String>>();
        for (var codec : CODECS) {
            Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "compression.type", codec);
            producers.put(codec, new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer()));
        }
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "group.id", "g", "group.protocol", args[2],
                "auto.offset.reset", "earliest", "enable.auto.commit", false);
        var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of("t"));

        var seen = new HashSet<String>();
        for (int half = 1; half <= 2; half++) {
            for (var codec : CODECS) {
                for (int number = 0; number < RECORDS; number++) {
                    var value = half + " " + codec + " " + number + " " + ".".repeat(200);
                    producers.get(codec).send(new ProducerRecord<>("t", number % 3, null, value));
                }
                producers.get(codec).flush();
            }
            while (seen.size() < half * CODECS.size() * RECORDS) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    System.out.println("read " + record.value());
                    seen.add(record.value());
                }
            }
            consumer.commitSync();
            if (half == 1) {
                System.out.println("halfway");
                while (!Files.exists(Path.of(args[1]))) {
                    Thread.sleep(20);
                }
            }
        }
        consumer.close();
        producers.values().forEach(KafkaProducer::close);
    }
}
