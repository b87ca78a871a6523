//! The usage of each client of this broker. A client is a principal together with a client id.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use floodmark_metadata::MetadataImage;
use floodmark_security::{Caller, Principal};
use floodmark_wire::TopicId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::usage::UsageMeter;
use super::{ClientRow, Usage, keep_heaviest};

/// Client ids that begin alike for this long count as one.
const MAX_CLIENT_ID_BYTES: usize = 256;
/// How many clients without a connection survive a sweep. Those with one always do.
const KEPT_DISCONNECTED: usize = 1000;
const MIN_CLIENTS_BEFORE_SWEEP: usize = 4 * KEPT_DISCONNECTED;
/// The most pairs of a client and a topic that are counted.
const MAX_TOPIC_METERS: usize = 20_000;
/// Once half of those are in use, a pair is forgotten after it has been idle for this long.
const TOPIC_METER_IDLE_TIME: Duration = Duration::from_secs(60);

pub struct ClientTable {
    shared: Arc<Shared>,
    state: Mutex<TableState>,
}

/// What all the meters of a table have in common.
struct Shared {
    started_at: Instant,
    topic_meter_count: AtomicUsize,
}

#[derive(Default)]
struct TableState {
    clients: BTreeMap<(Principal, Arc<str>), Arc<ClientMeter>>,
    size_after_sweep: usize,
    /// The total usage of the clients that have been swept away.
    forgotten: Usage,
}

/// Counts one client's usage. All of that client's connections share it.
pub struct ClientMeter {
    shared: Arc<Shared>,
    principal: Principal,
    client_id: Arc<str>,
    state: Mutex<ClientState>,
}

struct ClientState {
    usage: UsageMeter,
    topics: BTreeMap<TopicId, UsageMeter>,
    connections: usize,
    /// This and `software` are those of the newest connection.
    address: IpAddr,
    software: Option<ClientSoftware>,
}

/// A client library's name and version (KIP-511).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientSoftware {
    pub name: String,
    pub version: String,
}

/// Counts as one of a client's connections, for as long as it exists.
pub struct ConnectedClient(pub Arc<ClientMeter>);

impl Default for ClientTable {
    fn default() -> Self {
        let shared = Shared { started_at: Instant::now(), topic_meter_count: AtomicUsize::new(0) };
        Self { shared: Arc::new(shared), state: Mutex::default() }
    }
}

impl ClientTable {
    pub fn connect(&self, caller: &Caller, client_id: &str) -> ConnectedClient {
        let mut state = self.state.lock();
        if state.clients.len() >= MIN_CLIENTS_BEFORE_SWEEP.max(2 * state.size_after_sweep) {
            state.sweep();
        }
        let key = (caller.principal.clone(), shorten(client_id).into());
        let meter = state.clients.entry(key).or_insert_with_key(|(principal, client_id)| {
            let usage = UsageMeter::new(self.shared.started_at.elapsed());
            let state =
                ClientState { usage, topics: BTreeMap::new(), connections: 0, address: caller.address, software: None };
            Arc::new(ClientMeter {
                shared: self.shared.clone(),
                principal: principal.clone(),
                client_id: client_id.clone(),
                state: Mutex::new(state),
            })
        });
        let mut client = meter.state.lock();
        client.connections += 1;
        client.address = caller.address;
        ConnectedClient(meter.clone())
    }

    /// A row for each client, and the total usage of the clients that are no longer known.
    pub(crate) fn client_rows(&self) -> (Vec<ClientRow>, Usage) {
        let (meters, forgotten) = self.meters();
        (meters.iter().map(|meter| meter.client_row()).collect(), forgotten)
    }

    /// A row for each pair of a client and a topic. This also forgets the pairs that are no longer worth keeping.
    pub(crate) fn topic_rows(&self, image: &MetadataImage) -> Vec<ClientRow> {
        let is_crowded = 2 * self.shared.topic_meter_count.load(Relaxed) > MAX_TOPIC_METERS;
        let (meters, _) = self.meters();
        meters.iter().flat_map(|meter| meter.topic_rows(image, is_crowded)).collect()
    }

    fn meters(&self) -> (Vec<Arc<ClientMeter>>, Usage) {
        let state = self.state.lock();
        (state.clients.values().cloned().collect(), state.forgotten)
    }
}

impl TableState {
    /// Forgets all but the heaviest of the clients that have no connection.
    fn sweep(&mut self) {
        let disconnected = self.clients.extract_if(.., |_, meter| meter.state.lock().connections == 0);
        let mut candidates = Vec::from_iter(disconnected.map(|(key, meter)| (meter.client_row(), key, meter)));
        for (row, ..) in keep_heaviest(&mut candidates, |(row, ..)| row, KEPT_DISCONNECTED) {
            self.forgotten += row.total;
        }
        self.clients.extend(candidates.into_iter().map(|(_, key, meter)| (key, meter)));
        self.size_after_sweep = self.clients.len();
    }
}

impl ClientMeter {
    pub fn has_client_id(&self, client_id: &str) -> bool {
        *self.client_id == *shorten(client_id)
    }

    pub fn set_software(&self, software: ClientSoftware) {
        self.state.lock().software = Some(software);
    }

    pub fn record(&self, usage: Usage) {
        let now = self.shared.started_at.elapsed();
        self.state.lock().usage.add(usage, now);
    }

    pub fn record_response(&self, bytes: usize) {
        self.record(Usage { bytes_out: bytes as f64, ..Usage::default() });
    }

    /// Records an error code in a response. `topic` is the topic of a Produce or Fetch request that the error is about.
    pub fn record_error(&self, topic: Option<TopicId>) {
        let usage = Usage { errors: 1.0, ..Usage::default() };
        self.record(usage);
        if let Some(topic) = topic {
            self.record_for_topic(topic, usage);
        }
    }

    /// Records the part of a request that is about one topic. That is in addition to [`Self::record`].
    pub fn record_for_topic(&self, topic: TopicId, usage: Usage) {
        let now = self.shared.started_at.elapsed();
        let topics = &mut self.state.lock().topics;
        if let Some(meter) = topics.get_mut(&topic) {
            meter.add(usage, now);
        } else if self.shared.topic_meter_count.load(Relaxed) < MAX_TOPIC_METERS {
            self.shared.topic_meter_count.fetch_add(1, Relaxed);
            topics.entry(topic).or_insert(UsageMeter::new(now)).add(usage, now);
        }
    }

    fn client_row(&self) -> ClientRow {
        let state = self.state.lock();
        self.row(&state, &state.usage, None)
    }

    fn topic_rows(&self, image: &MetadataImage, drops_idle: bool) -> Vec<ClientRow> {
        let now = self.shared.started_at.elapsed();
        let mut state = self.state.lock();
        let count_before = state.topics.len();
        state.topics.retain(|&id, meter| {
            image.topic(id).is_some() && !(drops_idle && meter.idle_for(now) > TOPIC_METER_IDLE_TIME)
        });
        self.shared.topic_meter_count.fetch_sub(count_before - state.topics.len(), Relaxed);
        let row = |(&id, meter)| self.row(&state, meter, image.topic(id).map(|topic| topic.name.clone()));
        state.topics.iter().map(row).collect()
    }

    fn row(&self, state: &ClientState, meter: &UsageMeter, topic: Option<Arc<str>>) -> ClientRow {
        ClientRow {
            principal: Some(self.principal.clone()),
            client_id: Some(self.client_id.clone()),
            topic,
            software: state.software.iter().cloned().collect(),
            addresses: vec![state.address],
            connections: state.connections,
            total: meter.total,
            per_second: meter.rate(self.shared.started_at.elapsed()),
        }
    }
}

impl ClientSoftware {
    pub fn new(name: &str, version: &str) -> Self {
        Self { name: shorten(name).to_owned(), version: shorten(version).to_owned() }
    }
}

impl Drop for ClientMeter {
    fn drop(&mut self) {
        self.shared.topic_meter_count.fetch_sub(self.state.get_mut().topics.len(), Relaxed);
    }
}

impl Drop for ConnectedClient {
    fn drop(&mut self) {
        self.0.state.lock().connections -= 1;
    }
}

/// Cuts off a name that a client has chosen, so that it cannot take much room.
pub(crate) fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_CLIENT_ID_BYTES)]
}

#[cfg(test)]
#[allow(clippy::disallowed_methods, reason = "an async test blocks on its runtime")]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[tokio::test]
    async fn among_100_000_client_ids_the_heavy_and_the_connected_ones_stay_and_the_total_is_kept() {
        let table = ClientTable::default();
        let caller = Caller { principal: Principal::anonymous(), address: Ipv4Addr::LOCALHOST.into() };
        let request = Usage { requests: 1.0, ..Usage::default() };
        let _connected = table.connect(&caller, "quiet");
        for number in 0..100_000 {
            table.connect(&caller, &number.to_string()).0.record(request);
            if number % 100 == 0 {
                table.connect(&caller, "heavy").0.record(request);
            }
        }
        let (rows, forgotten) = table.client_rows();
        assert!(rows.len() <= MIN_CLIENTS_BEFORE_SWEEP);
        let requests_of = |id| rows.iter().find(|row| row.client_id.as_deref() == Some(id)).unwrap().total.requests;
        assert_eq!(["heavy", "quiet"].map(requests_of), [1000.0, 0.0]);
        assert_eq!(forgotten.requests + rows.iter().map(|row| row.total.requests).sum::<f64>(), 101_000.0);
    }
}
