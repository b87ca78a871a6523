import java.io.FileReader;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * The login program that tests/clients/security.rs describes, for Kafka's Java client. Its arguments are the bootstrap
 * servers, and then a properties file for each mechanism.
 */
public class Logins {
    public static void main(String[] args) throws Exception {
        for (var file : Arrays.copyOfRange(args, 1, args.length)) {
            var settings = new Properties();
            settings.load(new FileReader(file));
            var topic = "java-" + settings.getProperty("sasl.mechanism", "SSL");
            settings.putAll(Map.of("bootstrap.servers", args[0], "group.id", topic, "auto.offset.reset", "earliest"));
            System.setProperty("org.apache.kafka.sasl.oauthbearer.allowed.urls",
                    settings.getProperty("sasl.oauthbearer.token.endpoint.url", ""));
            try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
                    var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
                consumer.subscribe(List.of(topic));
                // This takes longer than a SASL session lasts, so the clients must re-authenticate.
                for (int number = 0; number < 12; number++) {
                    producer.send(new ProducerRecord<>(topic, "x".repeat(50_000))).get();
                    while (consumer.poll(Duration.ofSeconds(1)).isEmpty()) {}
                    Thread.sleep(250);
                }
                System.out.println(topic);
            }
        }
    }
}
