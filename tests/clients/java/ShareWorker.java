import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** The worker that tests/clients/share_workers.rs describes. */
public class ShareWorker {
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", arguments[0],
                "group.id", "workers",
                "share.acknowledgement.mode", "explicit",
                "fetch.max.wait.ms", 100);
        var consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of("jobs"));
        while (true) {
            for (var record : consumer.poll(Duration.ofSeconds(1))) {
                short count = record.deliveryCount().orElseThrow();
                System.out.println("job " + record.value() + " " + count);
                boolean fails = record.value().endsWith("0") && count == 1;
                consumer.acknowledge(record, fails ? AcknowledgeType.RELEASE : AcknowledgeType.ACCEPT);
            }
        }
    }
}
