//! The queues of share groups as text: what waits in each partition, who holds what, and what has failed.

use floodmark_inspection::{QueueView, RecordHolder};
use floodmark_wire::printable;

use super::lag::Lag;
use crate::cli::output::{format_list, format_table};

/// Returns `None` if none of `lags` is of a share group on Floodmark.
pub fn format_queues(lags: &[Lag]) -> Option<String> {
    let row = |(entry, queue): (&Lag, &QueueView)| {
        [
            printable(&entry.group),
            entry.topic_partition.to_string(),
            format_list(entry.committed),
            format_list(entry.end),
            format_waiting(queue),
            format_list(queue.in_flight),
            queue.redelivered.to_string(),
            format_dead(queue),
            entry.format_age(),
        ]
    };
    let rows = Vec::from_iter(with_queues(lags).map(row));
    let header = ["GROUP", "PARTITION", "START", "END", "WAITING", "IN FLIGHT", "REDELIVERED", "DEAD", "OLDEST"];
    (!rows.is_empty()).then(|| format_table(header, rows))
}

/// Returns `None` if nobody holds a record.
pub fn format_holders(lags: &[Lag]) -> Option<String> {
    let mut rows = Vec::new();
    for (entry, queue) in with_queues(lags) {
        for RecordHolder { member, records } in &queue.holders {
            let [id, client_id, host] = [&member.id, &member.client_id, &member.host].map(|name| printable(name));
            rows.push([entry.topic_partition.to_string(), records.to_string(), id, client_id, host]);
        }
    }
    (!rows.is_empty()).then(|| format_table(["PARTITION", "IN FLIGHT", "WITH MEMBER", "CLIENT ID", "HOST"], rows))
}

fn with_queues(lags: &[Lag]) -> impl Iterator<Item = (&Lag, &QueueView)> {
    lags.iter().filter_map(|entry| Some((entry, entry.queue.as_deref()?)))
}

fn format_waiting(queue: &QueueView) -> String {
    with_parts(format_list(queue.waiting), queue.waiting_parts())
}

fn format_dead(queue: &QueueView) -> String {
    with_parts(queue.dead.to_string(), queue.dead_parts())
}

fn with_parts(total: String, parts: Vec<(i64, &str)>) -> String {
    let parts = Vec::from_iter(parts.into_iter().map(|(count, state)| format!("{count} {state}")));
    if parts.is_empty() { total } else { format!("{total} ({})", parts.join(", ")) }
}
