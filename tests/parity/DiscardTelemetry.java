import java.util.List;
import java.util.Map;
import org.apache.kafka.common.metrics.KafkaMetric;
import org.apache.kafka.common.metrics.MetricsReporter;
import org.apache.kafka.server.telemetry.ClientTelemetryExporter;
import org.apache.kafka.server.telemetry.ClientTelemetryExporterProvider;

/** A plugin that does nothing. Kafka offers the APIs of client telemetry only if it has a plugin of this kind. */
public class DiscardTelemetry implements MetricsReporter, ClientTelemetryExporterProvider {
    public ClientTelemetryExporter clientTelemetryExporter() {
        return (context, payload) -> {};
    }

    public void configure(Map<String, ?> settings) {}

    public void init(List<KafkaMetric> metrics) {}

    public void metricChange(KafkaMetric metric) {}

    public void metricRemoval(KafkaMetric metric) {}

    public void close() {}
}
