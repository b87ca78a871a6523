//! Puts events into words. The log, `floodmark events` and the console all use these.

use std::fmt;

use floodmark_wire::printable;
use serde::{Deserialize, Serialize};

use super::{Actor, AdminAction, AdminChange, AffectedPartition, EventDetail, PartitionEvent, ValueChange};
use crate::PartitionChangeCause;

/// One line about an event, in parts that a page can style. Whatever a client has chosen is escaped in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sentence {
    pub opening: String,
    /// The topic and index of the partition that is named after `opening`.
    pub partition: Option<(String, i32)>,
    pub closing: String,
    /// The cause of the event, or the values that it has changed.
    pub explanation: String,
}

impl fmt::Display for Sentence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.opening)?;
        if let Some((topic, index)) = &self.partition {
            write!(formatter, "{topic}-{index}")?;
        }
        write!(formatter, "{}{}", self.closing, self.explanation)
    }
}

impl EventDetail {
    /// A stable name for this kind of event, for scripts.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Admin(change) => change.action.kind_and_verb().0,
            Self::Broker(..) => "broker_state_changed",
            Self::NewController { .. } => "controller_elected",
            Self::QuorumRegained { .. } => "quorum_regained",
            Self::Partitions { event, .. } => match event {
                PartitionEvent::LeftIsr(..) => "isr_left",
                PartitionEvent::JoinedIsr(..) => "isr_joined",
                PartitionEvent::LostLeader(_) => "leader_lost",
                PartitionEvent::Elected(_, PartitionChangeCause::UncleanElection) => "leader_elected_uncleanly",
                PartitionEvent::Elected(..) => "leader_elected",
                PartitionEvent::Truncated(_) => "log_truncated",
                PartitionEvent::ReassignmentEnded => "reassignment_ended",
            },
        }
    }

    pub fn sentence(&self) -> Sentence {
        let opening = match self {
            Self::Admin(change) => {
                return change.sentence(change.actor.as_ref().map_or("Floodmark".to_owned(), Actor::to_string));
            }
            Self::Partitions { event, partitions, omitted } => return event.sentence(partitions, *omitted as usize),
            Self::Broker(id, state) => format!("Broker {id} {}", state.describe_transition()),
            Self::NewController { node, term } => format!("Node {node} is the controller, in term {term}"),
            Self::QuorumRegained { node, lost_for_ms } => {
                format!("Node {node} has a controller again, after {} s without a quorum", lost_for_ms / 1000)
            }
        };
        Sentence { opening, ..Sentence::default() }
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let principal = printable(self.caller.principal.as_str());
        write!(formatter, "{principal} at {} (client {:?})", self.caller.address, self.client_id)
    }
}

impl AdminChange {
    /// `who` is the sentence's subject.
    pub fn sentence(&self, who: String) -> Sentence {
        let subjects = [
            self.group.as_ref().map(|group| format!("the group {group:?}")),
            self.topic.as_ref().map(|topic| format!("the topic {topic}")),
            self.node.map(|node| format!("node {node}")),
        ];
        let subjects = Vec::from_iter(subjects.into_iter().flatten());
        let preposition = if self.group.is_some() { " in " } else { " on " };
        let subject = if subjects.is_empty() { "the cluster".to_owned() } else { subjects.join(preposition) };
        let values = Vec::from_iter(self.values.iter().map(|value| value.describe(self.action)));
        Sentence {
            opening: format!("{who} {} {subject}", self.action.kind_and_verb().1),
            explanation: if values.is_empty() { String::new() } else { format!(": {}", values.join("; ")) },
            ..Sentence::default()
        }
    }
}

impl AdminAction {
    /// The action's name for scripts, and the words that go before what it was done to.
    fn kind_and_verb(self) -> (&'static str, &'static str) {
        match self {
            Self::CreateTopic => ("topic_created", "created"),
            Self::DeleteTopic => ("topic_deleted", "deleted"),
            Self::AddPartitions => ("partitions_added", "added partitions to"),
            Self::DeleteRecords => ("records_deleted", "deleted records, by moving the start of"),
            Self::ChangeSettings => ("settings_changed", "changed the settings of"),
            Self::ChangeLogLevels => ("log_levels_changed", "changed the log levels of"),
            Self::Reassign => ("reassignment_started", "began to reassign the replicas of"),
            Self::CancelReassignment => ("reassignment_cancelled", "cancelled a reassignment of"),
            Self::MoveToDirectory => ("directory_move_started", "chose log directories for"),
            Self::ElectLeaders => ("election_requested", "had leaders elected for"),
            Self::SetOffsets => ("offsets_set", "set, without being a member, the offsets of"),
            Self::DeleteOffsets => ("offsets_deleted", "deleted offsets of"),
            Self::DeleteGroup => ("group_deleted", "deleted"),
            Self::EndTransaction => ("transaction_ended", "ended a transaction in"),
            Self::ChangeAcls => ("acls_changed", "changed the ACLs of"),
            Self::ChangeUsers => ("users_changed", "changed the users of"),
            Self::ChangeQuotas => ("quotas_changed", "changed the quotas of"),
            Self::AddVoter => ("voter_added", "gave a vote to"),
            Self::RemoveVoter => ("voter_removed", "took the vote from"),
            Self::UnregisterBroker => ("broker_unregistered", "unregistered"),
            Self::ChangeDelegationTokens => ("delegation_tokens_changed", "changed the delegation tokens of"),
            Self::ChangeSubscription => ("subscription_changed", "changed a subscription to clients' metrics in"),
            Self::UnregisterController => ("controller_unregistered", "unregistered"),
            Self::RaiseFormatLevel => ("format_level_raised", "raised the format level of"),
        }
    }
}

impl ValueChange {
    fn describe(&self, action: AdminAction) -> String {
        let name = &self.name;
        let text = match (action, self.old.as_deref(), self.new.as_deref()) {
            (AdminAction::CreateTopic, _, Some(value)) | (AdminAction::DeleteTopic, Some(value), _) => {
                format!("{name} {value}")
            }
            (AdminAction::ChangeAcls | AdminAction::ChangeUsers, old, new) => {
                let verb = if old.is_none() { "added" } else { new.map_or("removed", |_| "replaced") };
                format!("{verb} {name}")
            }
            (_, old, new) => format!("{name} from {} to {}", old.unwrap_or("none"), new.unwrap_or("none")),
        };
        printable(&text)
    }
}

impl PartitionEvent {
    fn sentence(self, partitions: &[AffectedPartition], omitted: usize) -> Sentence {
        let (opening, cause) = match self {
            Self::LeftIsr(id, cause) => (format!("Broker {id} leaves the ISR of "), Some(cause)),
            Self::JoinedIsr(id, cause) => (format!("Broker {id} joins the ISR of "), Some(cause)),
            Self::LostLeader(cause) => ("No leader is left for ".to_owned(), Some(cause)),
            Self::Elected(id, cause @ PartitionChangeCause::UncleanElection) => {
                (format!("Broker {id} is elected uncleanly to lead "), Some(cause))
            }
            Self::Elected(id, cause) => (format!("Broker {id} is elected to lead "), Some(cause)),
            Self::Truncated(id) => (format!("Broker {id} truncates "), None),
            Self::ReassignmentEnded => ("The reassignment has ended for ".to_owned(), None),
        };
        let others = (partitions.len() + omitted).saturating_sub(1);
        let closing = match (self, partitions, others) {
            (Self::Elected(..), [only], 0) => format!(" in epoch {}", only.new),
            (Self::Truncated(_), [only], 0) => format!(" from offset {} to {}", only.old, only.new),
            (.., 0) => String::new(),
            (.., 1) => " and 1 other partition".to_owned(),
            _ => format!(" and {others} other partitions"),
        };
        let explanation = match self {
            Self::Truncated(_) => ", dropping what the leader may not have".to_owned(),
            _ => cause.map(|cause| format!(", because {cause}")).unwrap_or_default(),
        };
        let partition = partitions.first().map(|first| (first.topic.to_string(), first.index));
        Sentence { opening, partition, closing, explanation }
    }
}
