// Run this with Kafka's client on the class path:
//   floodmark cluster --port 0 --temp --topic orders:1 -- java -cp 'libs/*' Failover.java

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

public class Failover {
    static void chaos(String fault) throws Exception {
        HttpRequest request = HttpRequest.newBuilder(URI.create(System.getenv("FLOODMARK_CHAOS_URL") + "/faults"))
            .header("Authorization", "Bearer " + System.getenv("FLOODMARK_CHAOS_TOKEN"))
            .POST(HttpRequest.BodyPublishers.ofString(fault))
            .build();
        HttpResponse<String> response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) {
            throw new AssertionError(response.body());
        }
    }

    public static void main(String[] arguments) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", System.getenv("KAFKA_BOOTSTRAP_SERVERS"));
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            producer.send(new ProducerRecord<>("orders", "first")).get();
            chaos("{\"fault\": \"kill\", \"node\": \"leader:orders-0\"}");
            long offset = producer.send(new ProducerRecord<>("orders", "second")).get().offset();
            if (offset != 1) {
                throw new AssertionError("the second record has offset " + offset);
            }
        }
    }
}
