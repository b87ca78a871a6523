//! One member of a consumer group.

use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_config::Assignor;
use floodmark_security::TopicViewer;
use floodmark_wire::PartitionId;

use crate::messages::member_slots;
use crate::reconciler::{Member, MemberMetadata, Unit};
use crate::{ConsumerMemberDescription, MemberAtFault, MemberIdentity, MemberProtocol};

pub type ConsumerMember = Member<ConsumerMemberMetadata>;

/// What a member has said about itself in its heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerMemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// The caller whose ACLs decide which topics `pattern` matches. It is not stored.
    pub viewer: Option<TopicViewer>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// The session timeout and the protocols of a member that speaks the classic protocol.
    pub classic: Option<(Duration, Vec<MemberProtocol>)>,
}

impl Unit for PartitionId {}

impl MemberMetadata for ConsumerMemberMetadata {
    type Unit = PartitionId;
    type Claim = PartitionId;
    /// The fingerprint of the subscribed topics.
    type AssignmentInputs = i64;
    const MAX_SIZE_SETTING: &'static str = "group.consumer.max.size";

    fn claims(&self, partition: &PartitionId) -> impl Iterator<Item = PartitionId> {
        std::iter::once(*partition)
    }

    fn instance_id(&self) -> Option<&str> {
        self.instance_id.as_deref()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.rebalance_timeout
    }

    fn member_slots(&self) -> usize {
        member_slots(self.classic.as_ref().map_or(&[], |(_, protocols)| protocols), &self.topics)
    }

    fn at_fault(&self, member_id: &str) -> MemberAtFault {
        MemberAtFault::new(member_id, &self.client_id, &self.client_host)
    }

    fn classic_session_timeout(&self) -> Option<Duration> {
        self.classic.as_ref().map(|&(session_timeout, _)| session_timeout)
    }
}

impl ConsumerMember {
    pub fn describe(&self, id: &str) -> ConsumerMemberDescription {
        let ConsumerMemberMetadata { instance_id, rack, client_id, client_host, topics, pattern, .. } =
            self.metadata.clone();
        ConsumerMemberDescription {
            identity: MemberIdentity { member_id: id.to_owned(), instance_id },
            client_id,
            client_host,
            rack,
            is_classic: self.is_classic(),
            epoch: self.current.epoch,
            topics,
            pattern,
            assigned: self.current.assigned.clone(),
            target: self.target.clone(),
        }
    }
}
