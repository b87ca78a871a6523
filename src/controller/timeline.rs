//! The recent events in the cluster, with their causes, as this node has seen them. The timeline is kept only in
//! memory, for the console and the metrics.

use std::collections::VecDeque;

use floodmark_host::Host;
use floodmark_metadata::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, PartitionChangeCause};
use floodmark_wire::{LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Partition events have a limit of their own, or one failover in a large cluster would evict every other event.
const MAX_PARTITION_ENTRIES: usize = 10_000;
const MAX_NODE_ENTRIES: usize = 500;

/// A bounded record of elections, ISR changes, truncations, and brokers and controllers that come and go.
pub struct Timeline {
    host: Host,
    /// `None` while the node catches up with metadata from before it started, which is not recorded.
    state: Mutex<Option<TimelineState>>,
}

#[derive(Default)]
struct TimelineState {
    partition_entries: VecDeque<TimelineEntry>,
    node_entries: VecDeque<TimelineEntry>,
    /// The highest metadata version of any entry that has been evicted.
    evicted_through_version: u64,
    /// The last Raft term for which a controller was recorded, so that each is recorded once.
    newest_term: u64,
    totals: TimelineTotals,
}

/// One event, and when it happened.
#[derive(Clone, Debug)]
pub struct TimelineEntry {
    pub at_ms: i64,
    /// The metadata version at the event. It orders the entries of different nodes, whatever their clocks say.
    pub version: u64,
    pub partition: Option<PartitionId>,
    pub event: TimelineEvent,
}

/// What happened. Events of the same metadata version sort in the order of these variants, which is the order in which
/// they happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TimelineEvent {
    Broker(NodeId, BrokerState),
    LeftIsr(NodeId, PartitionChangeCause),
    JoinedIsr(NodeId, PartitionChangeCause),
    LostLeader(PartitionChangeCause),
    Elected(NodeId, LeaderEpoch, PartitionChangeCause),
    Truncated { broker: NodeId, from: Offset, to: Offset },
    Controller { node: NodeId, term: u64 },
}

/// Counts of events since this node started recording.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimelineTotals {
    pub clean_elections: u64,
    pub unclean_elections: u64,
    pub isr_joins: u64,
    pub isr_departures: u64,
}

impl Timeline {
    pub(crate) fn new(host: Host) -> Self {
        Self { host, state: Mutex::default() }
    }

    /// Starts recording events. Call it once this node's metadata is up to date.
    pub fn start_recording(&self) {
        self.state.lock().get_or_insert_default();
    }

    pub fn totals(&self) -> TimelineTotals {
        self.state.lock().as_ref().map(|state| state.totals).unwrap_or_default()
    }

    /// Returns a copy of the entries, so that no reader holds up the control plane, and the highest metadata version
    /// from which any have been evicted.
    pub fn entries(&self) -> (Vec<TimelineEntry>, u64) {
        let copy = |state: &TimelineState| {
            (
                state.node_entries.iter().chain(&state.partition_entries).cloned().collect(),
                state.evicted_through_version,
            )
        };
        self.state.lock().as_ref().map(copy).unwrap_or_default()
    }

    pub fn record(&self, version: u64, partition: Option<PartitionId>, event: TimelineEvent) {
        if let Some(state) = &mut *self.state.lock() {
            state.add(TimelineEntry { at_ms: self.host.wall_clock_ms(), version, partition, event });
        }
    }

    /// Records the events in a metadata change. `image` is the image that the change is about to be applied to.
    pub(crate) fn record_change(&self, image: &MetadataImage, change: &MetadataChange) {
        let record = |partition, event| self.record(image.version + 1, partition, event);
        match change {
            MetadataChange::Put(MetadataRecord::Broker(new)) => {
                let was_active = image.active_broker(new.id).is_some();
                let is_unregistering = new.state == BrokerState::Unregistered && !new.is_reconciled;
                if was_active != (new.state == BrokerState::Active) || is_unregistering {
                    record(None, TimelineEvent::Broker(new.id, new.state));
                }
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) => {
                let Some(old) = image.partition(*id) else { return };
                for event in partition_events(old, new) {
                    record(Some(*id), event);
                }
            }
            _ => {}
        }
    }
}

impl TimelineState {
    fn add(&mut self, entry: TimelineEntry) {
        match entry.event {
            TimelineEvent::Elected(_, _, PartitionChangeCause::UncleanElection) => self.totals.unclean_elections += 1,
            TimelineEvent::Elected(..) => self.totals.clean_elections += 1,
            TimelineEvent::JoinedIsr(..) => self.totals.isr_joins += 1,
            TimelineEvent::LeftIsr(..) => self.totals.isr_departures += 1,
            TimelineEvent::Controller { term, .. } if term <= self.newest_term => return,
            TimelineEvent::Controller { term, .. } => self.newest_term = term,
            TimelineEvent::Broker(..) | TimelineEvent::LostLeader(_) | TimelineEvent::Truncated { .. } => {}
        }
        let (entries, max_entries) = match entry.partition {
            Some(_) => (&mut self.partition_entries, MAX_PARTITION_ENTRIES),
            None => (&mut self.node_entries, MAX_NODE_ENTRIES),
        };
        if entries.len() == max_entries
            && let Some(oldest) = entries.pop_front()
        {
            self.evicted_through_version = oldest.version.max(self.evicted_through_version);
        }
        entries.push_back(entry);
    }
}

/// The ISR changes and the election between two records of a partition.
fn partition_events(old: &Partition, new: &Partition) -> impl Iterator<Item = TimelineEvent> {
    let before = &old.in_sync_replicas;
    let after = &new.in_sync_replicas;
    let cause = new.cause;
    let left = before.iter().filter(|id| !after.contains(id)).map(move |&id| TimelineEvent::LeftIsr(id, cause));
    let joined = after.iter().filter(|id| !before.contains(id)).map(move |&id| TimelineEvent::JoinedIsr(id, cause));
    let election =
        new.leader.map_or(TimelineEvent::LostLeader(cause), |id| TimelineEvent::Elected(id, new.leader_epoch, cause));
    left.chain(joined).chain((new.leader != old.leader).then_some(election))
}
