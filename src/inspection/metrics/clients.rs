//! The metrics of this broker's clients. Only the heaviest get series of their own, since clients choose their ids.

use std::fmt::Display;

use floodmark_metrics::{Exposition, MetricFamily};

use crate::clients::keep_heaviest;
use crate::{AuthorizedView, ClientRow, Usage};

/// The most clients that have series, and also the most pairs of a client and a topic.
const MAX_LISTED: usize = 100;

/// One amount of a [`Usage`], with its metrics.
struct Amount {
    pick: fn(&Usage) -> f64,
    /// The name and the help of the metric for all clients, for each client, and for each client and topic.
    metrics: [(&'static str, &'static str); 3],
}

const AMOUNTS: [Amount; 5] = [
    Amount {
        pick: |usage| usage.requests,
        metrics: [
            ("floodmark_clients_requests_total", "The requests of all clients."),
            ("floodmark_client_requests_total", "The requests of one of the heaviest clients."),
            (
                "floodmark_client_topic_requests_total",
                "A client's Produce and Fetch requests whose response names a topic.",
            ),
        ],
    },
    Amount {
        pick: |usage| usage.bytes_in,
        metrics: [
            ("floodmark_clients_in_bytes_total", "The size of all clients' requests."),
            ("floodmark_client_in_bytes_total", "The size of a client's requests."),
            ("floodmark_client_topic_in_bytes_total", "The size of the batches that a client has sent to a topic."),
        ],
    },
    Amount {
        pick: |usage| usage.bytes_out,
        metrics: [
            ("floodmark_clients_out_bytes_total", "The size of the responses to all clients."),
            ("floodmark_client_out_bytes_total", "The size of the responses to a client."),
            (
                "floodmark_client_topic_out_bytes_total",
                "The size of the batches that a client has fetched from a topic.",
            ),
        ],
    },
    Amount {
        pick: |usage| usage.errors,
        metrics: [
            ("floodmark_clients_errors_total", "The error codes in the responses to all clients."),
            ("floodmark_client_errors_total", "The error codes in the responses to a client."),
            ("floodmark_client_topic_errors_total", "The error codes for a topic in a client's writes and fetches."),
        ],
    },
    Amount {
        pick: |usage| usage.throttled_seconds,
        metrics: [
            ("floodmark_clients_throttled_seconds_total", "The time for which quotas have held up all clients."),
            (
                "floodmark_client_throttled_seconds_total",
                "The time for which quotas have held up a client's connections.",
            ),
            ("floodmark_client_topic_throttled_seconds_total", "The throttle time of a client's requests for a topic."),
        ],
    },
];

impl AuthorizedView {
    pub(super) fn expose_clients(&self, out: &mut Exposition) {
        let (mut clients, mut total) = self.inspector.clients.client_rows();
        for client in &clients {
            total += client.total;
        }
        let connections: usize = clients.iter().map(|client| client.connections).sum();
        let mut topics = self.visible_topic_rows();
        keep_heaviest(&mut clients, |row| row, MAX_LISTED);
        keep_heaviest(&mut topics, |row| row, MAX_LISTED);

        out.gauge("floodmark_clients_connections", "The open connections of all clients that have sent a request.")
            .add(&[], connections);
        let mut family = out.gauge("floodmark_client_connections", "The open connections of a client.");
        for client in &clients {
            add_series(&mut family, client, &[], client.connections);
        }
        let mut family = out.gauge("floodmark_client_info", "Always 1. The labels say which software a client runs.");
        for client in &clients {
            for software in &client.software {
                add_series(&mut family, client, &[("software", &software.name), ("version", &software.version)], 1);
            }
        }
        for Amount { pick, metrics: [of_all, of_client, of_topic] } in AMOUNTS {
            out.counter(of_all.0, of_all.1).add(&[], pick(&total));
            for ((name, help), rows) in [(of_client, &clients), (of_topic, &topics)] {
                let mut family = out.counter(name, help);
                for row in rows {
                    add_series(&mut family, row, &[], pick(&row.total));
                }
            }
        }
    }
}

fn add_series(family: &mut MetricFamily<'_>, row: &ClientRow, more: &[(&str, &dyn Display)], value: impl Display) {
    let principal = row.principal.as_ref().map_or("", |principal| principal.as_str());
    let client_id = row.client_id.as_deref().unwrap_or_default();
    let mut labels: Vec<(&str, &dyn Display)> = vec![("principal", &principal), ("client_id", &client_id)];
    labels.extend(row.topic.as_ref().map(|topic| ("topic", topic as &dyn Display)));
    labels.extend_from_slice(more);
    family.add(&labels, value);
}
