import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Properties;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;

import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The failover benchmark's producer program for Kafka's Java client. mod.rs describes its input and output. */
public class SteadyProducer {
    private static final int PARTITIONS = 12;
    private static final long INTERVAL_MS = 10;
    private static final Duration FLUSH_TIME = Duration.ofSeconds(30);
    private static final byte[] VALUE = new byte[100];
    private static final PrintStream REPORTS = new PrintStream(new BufferedOutputStream(System.out));

    public static void main(String[] arguments) throws IOException, InterruptedException {
        var orders = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = orders.readLine()) != null; ) {
            String[] words = order.split(" ");
            var producer = connect(words[0], words.length > 2 ? words[2] : null);
            ScheduledExecutorService ticker = Executors.newSingleThreadScheduledExecutor();
            ticker.scheduleAtFixedRate(() -> writeToAll(producer, words[1]), 0, INTERVAL_MS, TimeUnit.MILLISECONDS);

            orders.readLine();
            ticker.shutdown();
            ticker.awaitTermination(FLUSH_TIME.toSeconds(), TimeUnit.SECONDS);
            producer.close(FLUSH_TIME);
            REPORTS.println("stopped");
            REPORTS.flush();
        }
    }

    /** Creates a producer. Idempotence and acks=all are the client's defaults. */
    private static KafkaProducer<byte[], byte[]> connect(String bootstrap, String timeoutMs) {
        var settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        if (timeoutMs != null) {
            settings.put("request.timeout.ms", timeoutMs);
            settings.put("socket.connection.setup.timeout.ms", timeoutMs);
            settings.put("socket.connection.setup.timeout.max.ms", timeoutMs);
        }
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    private static void writeToAll(KafkaProducer<byte[], byte[]> producer, String topic) {
        for (int partition = 0; partition < PARTITIONS; partition++) {
            long sent = now();
            try {
                producer.send(new ProducerRecord<>(topic, partition, null, VALUE), (written, error) -> {
                    if (error == null) {
                        REPORTS.println("acknowledged " + written.partition() + " " + sent + " " + now());
                    } else {
                        reportFailure(error);
                    }
                });
            } catch (RuntimeException error) {
                reportFailure(error);
            }
        }
        REPORTS.flush();
    }

    private static void reportFailure(Exception error) {
        REPORTS.println("failed " + error.toString().replace('\n', ' '));
    }

    private static long now() {
        return ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
    }
}
