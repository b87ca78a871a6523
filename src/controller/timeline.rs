//! What has lately happened to the cluster, and why, as far as this node has seen. It is kept in memory.

use std::collections::VecDeque;

use floodmark_host::Host;
use floodmark_metadata::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, Partition, PartitionChangeCause};
use floodmark_wire::{LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Those of partitions are kept apart, or one failover in a large cluster would push out all the others.
const MAX_PARTITION_ENTRIES: usize = 10_000;
const MAX_NODE_ENTRIES: usize = 500;

pub struct Timeline {
    host: Host,
    /// `None` while the node catches up with what happened before its time.
    state: Mutex<Option<TimelineState>>,
}

#[derive(Default)]
struct TimelineState {
    partition_entries: VecDeque<TimelineEntry>,
    node_entries: VecDeque<TimelineEntry>,
    evicted_through_version: u64,
    newest_term: u64,
    totals: TimelineTotals,
}

#[derive(Clone, Debug)]
pub struct TimelineEntry {
    pub at_ms: i64,
    /// That of the metadata. It orders the entries of different nodes, whatever their clocks say.
    pub version: u64,
    pub partition: Option<PartitionId>,
    pub event: TimelineEvent,
}

/// Those of one version happened in the order of their variants.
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

/// Since this node has been ready.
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

    /// For when this node's metadata is up to date.
    pub fn start_recording(&self) {
        self.state.lock().get_or_insert_default();
    }

    pub fn totals(&self) -> TimelineTotals {
        self.state.lock().as_ref().map(|state| state.totals).unwrap_or_default()
    }

    /// A copy, so that no reader holds up the control plane, and the last version of which some are forgotten.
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

    /// For each change, with the image that it is about to be applied to.
    pub(crate) fn record_change(&self, image: &MetadataImage, change: &MetadataChange) {
        let note = |partition, event| self.record(image.version + 1, partition, event);
        match change {
            MetadataChange::Put(MetadataRecord::Broker(new)) => {
                let was_active = image.active_broker(new.id).is_some();
                let is_unregistering = new.state == BrokerState::Unregistered && !new.is_reconciled;
                if was_active != (new.state == BrokerState::Active) || is_unregistering {
                    note(None, TimelineEvent::Broker(new.id, new.state));
                }
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) => {
                image
                    .partition(*id)
                    .into_iter()
                    .flat_map(|old| partition_events(old, new))
                    .for_each(|event| note(Some(*id), event));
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
        let (entries, most) = match entry.partition {
            Some(_) => (&mut self.partition_entries, MAX_PARTITION_ENTRIES),
            None => (&mut self.node_entries, MAX_NODE_ENTRIES),
        };
        if entries.len() == most
            && let Some(oldest) = entries.pop_front()
        {
            self.evicted_through_version = oldest.version.max(self.evicted_through_version);
        }
        entries.push_back(entry);
    }
}

fn partition_events(old: &Partition, new: &Partition) -> impl Iterator<Item = TimelineEvent> {
    let (before, after, cause) = (&old.in_sync_replicas, &new.in_sync_replicas, new.cause);
    let left = before.iter().filter(|id| !after.contains(id)).map(move |&id| TimelineEvent::LeftIsr(id, cause));
    let joined = after.iter().filter(|id| !before.contains(id)).map(move |&id| TimelineEvent::JoinedIsr(id, cause));
    let election =
        new.leader.map_or(TimelineEvent::LostLeader(cause), |id| TimelineEvent::Elected(id, new.leader_epoch, cause));
    left.chain(joined).chain((new.leader != old.leader).then_some(election))
}
