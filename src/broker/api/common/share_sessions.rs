//! What ShareFetch and ShareAcknowledge have in common: finding the share session, and applying acknowledgements.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metadata::MetadataImage;
use floodmark_security::{Operation, Resource};
use floodmark_share::{ShareSession, parse_acknowledgements};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, PartitionId, TopicId};
use futures_util::future::join_all;
use kafka_protocol::messages::GroupId;
use kafka_protocol::protocol::StrBytes;

use super::endpoints::{BrokerEndpoint, leader_hint};
use crate::api::RequestContext;
use crate::service::invalid_request;
use crate::topics::{TopicRef, find_partition};

pub const OPENING_EPOCH: i32 = 0;
pub const CLOSING_EPOCH: i32 = -1;
/// As in Kafka, a member id is no longer than a UUID.
const MAX_MEMBER_ID_BYTES: usize = 36;

/// Each partition's acknowledgement batches, with their first offset, last offset and types.
pub type AcknowledgementBatches<'a> = BTreeMap<PartitionId, Vec<(i64, i64, &'a [i8])>>;

/// The session of the request that is being served. If that is its last request, dropping this closes it.
pub struct RequestSession<'a> {
    context: &'a RequestContext<'a>,
    pub session: Arc<ShareSession>,
    is_closing: bool,
}

pub fn check_share_member_id(member_id: &str) -> Result<(), ApiError> {
    if member_id.trim().is_empty() || member_id.len() > MAX_MEMBER_ID_BYTES {
        let problem = format!("A member id must have 1 to {MAX_MEMBER_ID_BYTES} characters, unlike {member_id:.100?}.");
        return Err(invalid_request(problem));
    }
    Ok(())
}

impl<'a> RequestSession<'a> {
    /// Authorizes the request, and opens or finds its session.
    pub fn find(
        context: &'a RequestContext<'a>,
        group: Option<&GroupId>,
        member: Option<&StrBytes>,
        epoch: i32,
    ) -> Result<Self, ApiError> {
        let group =
            group.filter(|group| !group.is_empty()).ok_or_else(|| invalid_request("The group id is missing."))?;
        context.service.authorize_with_reason(Operation::Read, Resource::Group(group))?;
        let member = member.map_or("", StrBytes::as_str);
        check_share_member_id(member)?;
        let shares = &context.broker.shares;
        let session = match epoch {
            OPENING_EPOCH => {
                let owner = context.client.share_sessions.get_or_init(|| shares.new_session_owner());
                shares.open_session(group, member, owner)?
            }
            CLOSING_EPOCH => shares.take_session(group, member)?,
            _ => shares.resume_session(group, member, epoch)?,
        };
        Ok(Self { context, session, is_closing: epoch == CLOSING_EPOCH })
    }

    /// Applies each partition's acknowledgements, and waits until they are stored.
    pub async fn acknowledge(
        &self,
        batches: &AcknowledgementBatches<'_>,
        may_renew: bool,
    ) -> BTreeMap<PartitionId, Result<(), ApiError>> {
        let acknowledge = async |partition: PartitionId| {
            authorize_partition(self.context, partition)?;
            let acknowledgements = parse_acknowledgements(batches[&partition].iter().copied(), may_renew)?;
            self.context.broker.shares.acknowledge(&self.session, partition, &acknowledgements).await
        };
        let outcomes = join_all(batches.keys().copied().map(acknowledge)).await;
        batches.keys().copied().zip(outcomes).collect()
    }

    pub fn lock_duration_ms(&self) -> i32 {
        self.context.broker.shares.lock_duration(&self.session).as_millis() as i32
    }
}

impl Drop for RequestSession<'_> {
    fn drop(&mut self) {
        if self.is_closing {
            self.context.broker.shares.close_session(&self.session);
        }
    }
}

/// Checks that the partition exists, and that the caller may read it.
pub fn authorize_partition(context: &RequestContext<'_>, partition: PartitionId) -> Result<(), ErrorCode> {
    let image = context.broker.replicas.image();
    let topic = context.service.authorized_topic(Operation::Read, &TopicRef::WithId(partition.topic), &image)?;
    find_partition(topic, partition.index).map(drop)
}

/// The leaders that a response points its client to (KIP-951).
pub struct LeaderHints<'a> {
    image: &'a MetadataImage,
    listener: &'a str,
    named: BTreeMap<NodeId, BrokerEndpoint<'a>>,
}

impl<'a> LeaderHints<'a> {
    pub fn new(image: &'a MetadataImage, listener: &'a str) -> Self {
        Self { image, listener, named: BTreeMap::new() }
    }

    /// The partition's leader and its epoch, if `error` says that the client has asked the wrong broker. It is -1 for
    /// both if there is no leader, and otherwise, as in Kafka, 0 for both.
    pub fn for_partition(&mut self, partition: PartitionId, error: Option<&ApiError>) -> (i32, i32) {
        let Some(error @ ErrorCode::NotLeaderOrFollower) = error.map(ApiError::code) else { return (0, 0) };
        let Some((leader, LeaderEpoch(epoch))) = leader_hint(self.image, partition, error, self.listener) else {
            return (-1, -1);
        };
        self.named.insert(leader.broker.id, leader);
        (leader.broker.id.0, epoch)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &BrokerEndpoint<'a>> {
        self.named.values()
    }
}

/// Groups the parts of a response, which must be sorted by partition, by their topics.
pub fn by_topic<T>(parts: impl IntoIterator<Item = (PartitionId, T)>) -> Vec<(TopicId, Vec<T>)> {
    let mut topics = Vec::<(TopicId, Vec<T>)>::new();
    for (partition, part) in parts {
        match topics.last_mut() {
            Some((topic, parts)) if *topic == partition.topic => parts.push(part),
            _ => topics.push((partition.topic, vec![part])),
        }
    }
    topics
}
