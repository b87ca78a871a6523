import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * The application that tests/clients/migration.rs migrates. Its arguments are "write" or "read", the bootstrap servers,
 * and the path of a stop file. It runs until that file exists.
 */
public class Shop {
    public static void main(String[] arguments) throws Exception {
        Path stop = Path.of(arguments[2]);
        if (arguments[0].equals("write")) {
            write(arguments[1], stop);
        } else {
            read(arguments[1], stop);
        }
    }

    /**
     * Writes each order to "orders", and under one of ten keys to the compacted topic "latest". Aborts every third
     * transaction, and prints the orders of the others.
     */
    static void write(String servers, Path stop) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", servers, "transactional.id", "shop", "compression.type", "lz4");
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            producer.initTransactions();
            for (int number = 0; !Files.exists(stop); number += 10) {
                boolean commits = number % 30 != 0;
                StringBuilder orders = new StringBuilder();
                producer.beginTransaction();
                for (int key = 0; key < 10; key++) {
                    String order = stop.getFileName() + "-" + (number + key);
                    var record = new ProducerRecord<>("orders", order, order);
                    record.headers().add("from", "shop".getBytes());
                    producer.send(record);
                    producer.send(new ProducerRecord<>("latest", "key" + key, order));
                    orders.append(order).append('\n');
                }
                producer.flush();
                if (commits) {
                    producer.commitTransaction();
                    System.out.print(orders);
                } else {
                    producer.abortTransaction();
                }
            }
        }
    }

    /** Reads both topics in a group, and prints each committed record's topic and value. */
    static void read(String servers, Path stop) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", servers,
                "group.id", "billing",
                "isolation.level", "read_committed",
                "auto.offset.reset", "earliest",
                "enable.auto.commit", false);
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of("orders", "latest"));
            while (!Files.exists(stop)) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    System.out.println(record.topic() + " " + record.value());
                }
                consumer.commitSync();
            }
        }
    }
}
