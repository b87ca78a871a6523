//! Why a group has rebalanced, and which member was at fault. The record of that is kept only in memory.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

/// How many of its latest rebalances a group remembers.
const MAX_REMEMBERED: usize = 10;
/// Whatever a client has chosen is cut to this size.
const MAX_TEXT_BYTES: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RebalanceReason {
    MemberJoined,
    MemberLeft,
    SessionTimeout,
    /// A member has not sent SyncGroup, or has not given up its partitions, within its rebalance timeout.
    RebalanceTimeout,
    SubscriptionChanged,
    /// A classic member has joined again, with the same topics.
    MemberRejoined,
    StaticMemberRestarted,
    TopicsChanged,
    ProtocolChanged,
    AssignmentNotStored,
    Forced,
    /// A member of a streams group has changed its process id, endpoint, tags or the like.
    MemberChanged,
    /// The number of standby replicas, or the tags that spread them, have changed.
    SettingsChanged,
}

/// A member, as far as an operator needs to find its process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberAtFault {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rebalance {
    pub at_ms: i64,
    pub reason: RebalanceReason,
    pub member: Option<MemberAtFault>,
    /// How many further members have left or expired at the same moment.
    pub other_members: usize,
    /// The member's own explanation (KIP-800).
    pub client_reason: Option<String>,
    /// The first member that has held this rebalance up until it was removed, or until the wait for it ended.
    pub late_member: Option<MemberAtFault>,
}

/// What a group's members have caused, on its way to the [`RebalanceHistory`].
pub(crate) enum RebalanceNote {
    Began(Box<Rebalance>),
    HeldUpBy(MemberAtFault),
}

/// A group's rebalances since this broker became its coordinator.
#[derive(Clone, Debug, Default)]
pub struct RebalanceHistory {
    /// Oldest first.
    pub latest: VecDeque<Rebalance>,
    pub counts: BTreeMap<RebalanceReason, u64>,
}

impl RebalanceReason {
    /// A stable name, for metrics and scripts.
    pub fn name(self) -> &'static str {
        self.name_and_words().0
    }

    /// The words follow the member's name, if the reason is a member.
    fn name_and_words(self) -> (&'static str, &'static str) {
        match self {
            Self::MemberJoined => ("member_joined", "joined"),
            Self::MemberLeft => ("member_left", "left"),
            Self::SessionTimeout => ("session_timeout", "sent no heartbeat within its session timeout"),
            Self::RebalanceTimeout => ("rebalance_timeout", "did not finish the last rebalance in time"),
            Self::SubscriptionChanged => ("subscription_changed", "changed its subscription or its assignor"),
            Self::MemberRejoined => ("member_rejoined", "asked for a rebalance"),
            Self::StaticMemberRestarted => ("static_member_restarted", "restarted"),
            Self::TopicsChanged => ("topics_changed", "a subscribed topic was created, grown or deleted"),
            Self::ProtocolChanged => ("protocol_changed", "the group went back to the classic protocol"),
            Self::AssignmentNotStored => ("assignment_not_stored", "the coordinator could not store the assignment"),
            Self::Forced => ("forced", "`floodmark chaos` forced it"),
            Self::MemberChanged => ("member_changed", "changed its process id, endpoint, tags or other details"),
            Self::SettingsChanged => ("settings_changed", "the group's settings for standby replicas changed"),
        }
    }
}

impl MemberAtFault {
    pub(crate) fn new(id: &str, client_id: &str, client_host: &str) -> Self {
        Self { id: shorten(id), client_id: shorten(client_id), client_host: shorten(client_host) }
    }
}

impl Rebalance {
    pub(crate) fn new(reason: RebalanceReason, at_ms: i64) -> Self {
        Self { at_ms, reason, member: None, other_members: 0, client_reason: None, late_member: None }
    }

    pub(crate) fn caused_by(member: MemberAtFault, reason: RebalanceReason, at_ms: i64) -> Self {
        Self { member: Some(member), ..Self::new(reason, at_ms) }
    }

    /// The rebalance that the first of these departures causes. `None` if there are none.
    pub(crate) fn after_departures(departures: &[(MemberAtFault, RebalanceReason)], at_ms: i64) -> Option<Self> {
        let ((member, reason), others) = departures.split_first()?;
        Some(Self { other_members: others.len(), ..Self::caused_by(member.clone(), *reason, at_ms) })
    }

    pub(crate) fn with_client_reason(self, reason: Option<&str>) -> Self {
        Self { client_reason: reason.filter(|reason| !reason.is_empty()).map(shorten), ..self }
    }
}

impl RebalanceHistory {
    /// Logs the note too.
    pub(crate) fn add(&mut self, group: &str, note: RebalanceNote) {
        match note {
            RebalanceNote::Began(rebalance) => {
                tracing::info!("the group {group:.300?} rebalances, because {rebalance}");
                *self.counts.entry(rebalance.reason).or_default() += 1;
                if self.latest.len() == MAX_REMEMBERED {
                    self.latest.pop_front();
                }
                // Most groups rebalance once or twice, and there may be very many of them.
                self.latest.reserve_exact(1);
                self.latest.push_back(*rebalance);
            }
            RebalanceNote::HeldUpBy(member) => {
                tracing::info!("the group {group:.300?} has waited in vain for {member} to join its rebalance");
                if let Some(current) = self.latest.back_mut() {
                    current.late_member.get_or_insert(member);
                }
            }
        }
    }
}

impl fmt::Display for MemberAtFault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.client_host.trim_start_matches('/').escape_debug();
        write!(formatter, "the member {:?} (client {:?} at {host})", self.id, self.client_id)
    }
}

/// Writes a clause that completes "because …".
impl fmt::Display for Rebalance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(member) = &self.member {
            write!(formatter, "{member} ")?;
        }
        formatter.write_str(self.reason.name_and_words().1)?;
        if let Some(reason) = &self.client_reason {
            write!(formatter, ", saying {reason:?}")?;
        }
        if self.other_members > 0 {
            write!(formatter, ", and {} more went with it", self.other_members)?;
        }
        if let Some(member) = &self.late_member {
            write!(formatter, "; the group then waited in vain for {member}")?;
        }
        Ok(())
    }
}

fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}
