//! The events of the timeline, exactly as the quorum stores them.
//!
//! The encoding is positional, so these types may change only by adding enum variants at the end.

use std::sync::Arc;

use floodmark_security::Caller;
use floodmark_wire::NodeId;
use serde::{Deserialize, Serialize};

use crate::{BrokerState, PartitionChangeCause};

/// A change with more values than this is split into several events, so that each fits on a page and in a log line.
const MAX_VALUES_PER_EVENT: usize = 100;
/// A longer client id, name or value is cut short.
const MAX_TEXT_BYTES: usize = 1000;

/// Something that has happened in the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// By the clock of the node that has seen it happen.
    pub at_ms: i64,
    pub detail: EventDetail,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventDetail {
    Admin(AdminChange),
    /// A broker has gone into service or out of it.
    Broker(NodeId, BrokerState),
    NewController {
        node: NodeId,
        term: u64,
    },
    /// A voter has found a controller again, after much longer than an election takes.
    QuorumRegained {
        node: NodeId,
        lost_for_ms: u64,
    },
    /// The same thing has happened to several partitions at once.
    Partitions {
        event: PartitionEvent,
        partitions: Vec<AffectedPartition>,
        /// How many further partitions are not listed.
        omitted: u32,
    },
}

/// A change that somebody has asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdminChange {
    pub action: AdminAction,
    /// `None` if Floodmark has made the change by itself.
    pub actor: Option<Actor>,
    /// What the change is about. With none of these three, it is about the whole cluster.
    pub topic: Option<Arc<str>>,
    pub group: Option<Arc<str>>,
    pub node: Option<NodeId>,
    pub values: Vec<ValueChange>,
}

/// The client that has asked for a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub caller: Caller,
    pub client_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AdminAction {
    CreateTopic,
    DeleteTopic,
    AddPartitions,
    DeleteRecords,
    ChangeSettings,
    ChangeLogLevels,
    Reassign,
    CancelReassignment,
    MoveToDirectory,
    ElectLeaders,
    SetOffsets,
    DeleteOffsets,
    DeleteGroup,
    EndTransaction,
    ChangeAcls,
    ChangeUsers,
    ChangeQuotas,
    AddVoter,
    RemoveVoter,
    UnregisterBroker,
    RaiseFormatLevel,
    UnregisterController,
    ChangeDelegationTokens,
    ChangeSubscription,
}

/// One value before and after a change. `None` means that it is not set. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValueChange {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// What has happened to a partition. The events of one batch are recorded in this order, which is the order in which
/// they follow from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PartitionEvent {
    LeftIsr(NodeId, PartitionChangeCause),
    JoinedIsr(NodeId, PartitionChangeCause),
    LostLeader(PartitionChangeCause),
    Elected(NodeId, PartitionChangeCause),
    Truncated(NodeId),
    ReassignmentEnded,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AffectedPartition {
    pub topic: Arc<str>,
    pub index: i32,
    /// For a truncation, the log end offset before and after it. Otherwise, the leader epoch before and after the event.
    pub old: i64,
    pub new: i64,
}

impl Actor {
    pub fn new(caller: Caller, client_id: &str) -> Self {
        Self { caller, client_id: shorten(client_id.to_owned()) }
    }
}

impl AdminChange {
    /// A change to the whole cluster, with no values and no actor yet.
    pub fn new(action: AdminAction) -> Self {
        Self { action, actor: None, topic: None, group: None, node: None, values: Vec::new() }
    }

    pub fn of_topic(action: AdminAction, topic: &str) -> Self {
        Self { topic: Some(topic.into()), ..Self::new(action) }
    }

    pub fn of_group(action: AdminAction, group: &str) -> Self {
        Self { group: Some(group.into()), ..Self::new(action) }
    }

    pub fn of_node(action: AdminAction, node: NodeId) -> Self {
        Self { node: Some(node), ..Self::new(action) }
    }

    #[must_use]
    pub fn with_values(mut self, values: impl IntoIterator<Item = ValueChange>) -> Self {
        self.values.extend(values);
        self
    }

    pub fn unless_without_values(self) -> Option<Self> {
        (!self.values.is_empty()).then_some(self)
    }

    /// One event, or several if the change has many values.
    pub fn into_events(mut self, actor: Option<&Actor>, at_ms: i64) -> Vec<Event> {
        let values = std::mem::take(&mut self.values);
        let event_with = |values: &[ValueChange]| {
            let change = Self { actor: actor.cloned(), values: values.to_vec(), ..self.clone() };
            Event { at_ms, detail: EventDetail::Admin(change) }
        };
        if values.is_empty() {
            return vec![event_with(&[])];
        }
        values.chunks(MAX_VALUES_PER_EVENT).map(event_with).collect()
    }
}

impl PartitionEvent {
    /// The broker whose replica this has happened to.
    pub fn broker(self) -> Option<NodeId> {
        match self {
            Self::LeftIsr(id, _) | Self::JoinedIsr(id, _) | Self::Elected(id, _) | Self::Truncated(id) => Some(id),
            Self::LostLeader(_) | Self::ReassignmentEnded => None,
        }
    }
}

impl ValueChange {
    pub fn new(name: impl ToString, old: Option<impl ToString>, new: Option<impl ToString>) -> Self {
        let old = old.map(|old| shorten(old.to_string()));
        let new = new.map(|new| shorten(new.to_string()));
        Self { name: shorten(name.to_string()), old, new }
    }

    pub fn added(name: impl ToString, value: impl ToString) -> Self {
        Self::new(name, None::<&str>, Some(value))
    }

    pub fn removed(name: impl ToString, value: impl ToString) -> Self {
        Self::new(name, Some(value), None::<&str>)
    }

    pub fn of_partition(index: i32, old: Option<impl ToString>, new: Option<impl ToString>) -> Self {
        Self::new(format_args!("partition {index}"), old, new)
    }
}

fn shorten(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}
