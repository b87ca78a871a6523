//! What has lately happened to the cluster, and why, as far as this node has seen. It is kept in memory.

use std::collections::VecDeque;

use floodmark_host::Host;
use floodmark_metadata::{BrokerState, Cause, Change, Image, Partition, Record};
use floodmark_wire::{LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Those of partitions are kept apart, or one failover in a large cluster would push out all the others.
const MAX_OF_PARTITIONS: usize = 10_000;
const MAX_OF_NODES: usize = 500;

pub struct Timeline {
    host: Host,
    /// `None` while the node catches up with what happened before its time.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    of_partitions: VecDeque<Entry>,
    of_nodes: VecDeque<Entry>,
    forgotten_through: u64,
    newest_term: u64,
    totals: Totals,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub at_ms: i64,
    /// That of the metadata. It orders the entries of different nodes, whatever their clocks say.
    pub version: u64,
    pub partition: Option<PartitionId>,
    pub event: Event,
}

/// Those of one version happened in the order of their variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Event {
    Broker(NodeId, BrokerState),
    LeftIsr(NodeId, Cause),
    JoinedIsr(NodeId, Cause),
    LostLeader(Cause),
    Elected(NodeId, LeaderEpoch, Cause),
    Truncated { broker: NodeId, from: Offset, to: Offset },
    Controller { node: NodeId, term: u64 },
}

/// Since this node has been ready.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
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
    pub fn begin(&self) {
        self.state.lock().get_or_insert_default();
    }

    pub fn totals(&self) -> Totals {
        self.state.lock().as_ref().map(|state| state.totals).unwrap_or_default()
    }

    /// A copy, so that no reader holds up the control plane, and the last version of which some are forgotten.
    pub fn entries(&self) -> (Vec<Entry>, u64) {
        let copy = |state: &State| {
            (state.of_nodes.iter().chain(&state.of_partitions).cloned().collect(), state.forgotten_through)
        };
        self.state.lock().as_ref().map(copy).unwrap_or_default()
    }

    pub fn note(&self, version: u64, partition: Option<PartitionId>, event: Event) {
        if let Some(state) = &mut *self.state.lock() {
            state.add(Entry { at_ms: self.host.wall_clock_ms(), version, partition, event });
        }
    }

    /// For each change, with the image that it is about to be applied to.
    pub(crate) fn note_change(&self, image: &Image, change: &Change) {
        let note = |partition, event| self.note(image.version + 1, partition, event);
        match change {
            Change::Put(Record::Broker(new)) => {
                let was_active = image.active_broker(new.id).is_some();
                let is_unregistering = new.state == BrokerState::Unregistered && !new.is_swept;
                if was_active != (new.state == BrokerState::Active) || is_unregistering {
                    note(None, Event::Broker(new.id, new.state));
                }
            }
            Change::Put(Record::Partition(id, new)) => {
                image
                    .partition(*id)
                    .into_iter()
                    .flat_map(|old| events(old, new))
                    .for_each(|event| note(Some(*id), event));
            }
            _ => {}
        }
    }
}

impl State {
    fn add(&mut self, entry: Entry) {
        match entry.event {
            Event::Elected(_, _, Cause::UncleanElection) => self.totals.unclean_elections += 1,
            Event::Elected(..) => self.totals.clean_elections += 1,
            Event::JoinedIsr(..) => self.totals.isr_joins += 1,
            Event::LeftIsr(..) => self.totals.isr_departures += 1,
            Event::Controller { term, .. } if term <= self.newest_term => return,
            Event::Controller { term, .. } => self.newest_term = term,
            Event::Broker(..) | Event::LostLeader(_) | Event::Truncated { .. } => {}
        }
        let (entries, most) = match entry.partition {
            Some(_) => (&mut self.of_partitions, MAX_OF_PARTITIONS),
            None => (&mut self.of_nodes, MAX_OF_NODES),
        };
        if entries.len() == most
            && let Some(oldest) = entries.pop_front()
        {
            self.forgotten_through = oldest.version.max(self.forgotten_through);
        }
        entries.push_back(entry);
    }
}

fn events(old: &Partition, new: &Partition) -> impl Iterator<Item = Event> {
    let (before, after, cause) = (&old.in_sync_replicas, &new.in_sync_replicas, new.cause);
    let left = before.iter().filter(|id| !after.contains(id)).map(move |&id| Event::LeftIsr(id, cause));
    let joined = after.iter().filter(|id| !before.contains(id)).map(move |&id| Event::JoinedIsr(id, cause));
    let election = new.leader.map_or(Event::LostLeader(cause), |id| Event::Elected(id, new.leader_epoch, cause));
    left.chain(joined).chain((new.leader != old.leader).then_some(election))
}
