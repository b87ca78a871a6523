//! The metrics that clients have pushed. Clients choose their names, so those are labels and never a metric's own name.

use std::fmt::Display;

use floodmark_metrics::{Exposition, MetricFamily};
use floodmark_security::{Operation, Resource};
use floodmark_wire::TopicId;
use tokio::time::Instant;

use crate::AuthorizedView;

impl AuthorizedView {
    pub(super) fn expose_telemetry(&self, out: &mut Exposition) {
        let help =
            "The last value of a gauge that a client has pushed. The client's own attributes are further labels.";
        self.add_pushed_series(out.gauge("floodmark_telemetry_value", help), false);
        let help = "A sum that a client has pushed to this broker. The client's own attributes are further labels.";
        self.add_pushed_series(out.counter("floodmark_telemetry_total", help), true);
        let help = "The pushed values that were left out, because they were too long or too many.";
        out.counter("floodmark_telemetry_dropped_total", help).add(&[], self.inspector.telemetry.lock().dropped_points);
    }

    fn add_pushed_series(&self, mut family: MetricFamily<'_>, is_counter: bool) {
        for ((principal, instance_id), client_id, series, value) in
            self.inspector.telemetry.lock().series(Instant::now())
        {
            let topic = series.labels.get("topic");
            if series.is_counter != is_counter
                || !topic.is_none_or(|topic| self.is_allowed(Operation::Describe, Resource::Topic(topic)))
            {
                continue;
            }
            let principal = principal.as_str();
            // Kafka writes every UUID in the same way as a topic's.
            let instance_id = TopicId(*instance_id);
            let mut labels: Vec<(&str, &dyn Display)> = vec![
                ("metric", &series.metric),
                ("principal", &principal),
                ("client_id", &client_id),
                ("client_instance_id", &instance_id),
            ];
            labels.extend(series.labels.iter().map(|(name, value)| (name.as_str(), value as &dyn Display)));
            family.add(&labels, value);
        }
    }
}
