//! The metrics of one client, as series that Prometheus can take.

use std::collections::BTreeMap;

use floodmark_wire::Malformed;

use super::otlp::{DataPoint, PointKind, for_each_point};

/// The most series of one client.
pub const MAX_SERIES_PER_CLIENT: usize = 2000;
/// The most bytes in a series' name and attributes together.
const MAX_SERIES_BYTES: usize = 512;
/// The labels that the broker sets itself. An attribute with one of these names is left out.
const RESERVED_LABELS: [&str; 6] = ["client_id", "client_instance_id", "instance", "job", "metric", "principal"];

/// What tells one of a client's series from its others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesKey {
    pub is_counter: bool,
    pub metric: String,
    pub labels: BTreeMap<String, String>,
}

pub type Series = BTreeMap<SeriesKey, f64>;

/// The series of one push.
#[derive(Default)]
pub struct PushedSeries {
    values: BTreeMap<SeriesKey, (PointKind, f64)>,
    /// How many points were left out for their size or number.
    pub dropped: u64,
}

impl PushedSeries {
    /// Keeps the metrics whose names begin with one of `prefixes`.
    pub fn parse(metrics_data: &[u8], prefixes: &[String]) -> Result<Self, Malformed> {
        let mut pushed = Self::default();
        for_each_point(metrics_data, |point| {
            let attribute_bytes = point.attributes.iter().map(|(name, value)| name.len() + value.len());
            let is_too_long = point.metric.len() + attribute_bytes.sum::<usize>() > MAX_SERIES_BYTES;
            if is_too_long || pushed.values.len() >= MAX_SERIES_PER_CLIENT {
                pushed.dropped += 1;
            } else if prefixes.iter().any(|prefix| prefix == "*" || point.metric.starts_with(prefix)) {
                pushed.values.insert(key_of(&point), (point.kind, point.value));
            }
        })?;
        Ok(pushed)
    }

    /// Returns the client's series after this push, up to `max_count` of them. A series that the push lacks is gone.
    pub fn apply_to(&mut self, previous: &Series, max_count: usize) -> Series {
        self.dropped += self.values.len().saturating_sub(max_count) as u64;
        let add_up = |(key, (kind, value)): (SeriesKey, (PointKind, f64))| {
            let earlier = previous.get(&key).filter(|_| kind == PointKind::Increase).copied().unwrap_or_default();
            (key, earlier + value)
        };
        std::mem::take(&mut self.values).into_iter().take(max_count).map(add_up).collect()
    }
}

fn key_of(point: &DataPoint<'_>) -> SeriesKey {
    let labels = point.attributes.iter().filter_map(|(name, value)| Some((label_name(name)?, value.to_string())));
    // To Prometheus, an empty label is the same as none, and so would make two series clash.
    let labels = labels.filter(|(_, value)| !value.is_empty()).collect();
    SeriesKey { is_counter: point.kind != PointKind::Gauge, metric: point.metric.to_owned(), labels }
}

/// Turns an attribute's name into a valid label name, or returns `None` if it is to be left out.
fn label_name(attribute: &str) -> Option<String> {
    let name = attribute.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphabetic());
    (is_valid && !RESERVED_LABELS.contains(&name.as_str())).then_some(name)
}
