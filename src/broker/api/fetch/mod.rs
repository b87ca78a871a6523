//! Fetch, for consumers; followers have a protocol of their own. v7 adds sessions, v11 allows reading from a follower,
//! v13 names topics by id, and v16 adds leader hints.

mod response;
mod session;

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_metadata::MetadataImage;
use floodmark_replication::{ConsumerFetch, ConsumerFetchResult, IsolationLevel};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, PartitionId, decode_request};
use kafka_protocol::messages::FetchRequest;
use tokio::time::{Instant, timeout_at};

pub use session::FetchSessions;
use session::{FetchKey, FetchSession};

use super::shared::{BrokerEndpoint, duration_from_millis};
use super::{PendingResponse, RequestContext};
use crate::failover::is_client_epoch_ahead;
use crate::topics::TopicRef;

/// What one partition has to say.
struct PartitionRead {
    key: FetchKey,
    partition: Option<PartitionId>,
    result: Result<ConsumerFetchResult, ErrorCode>,
}

/// What holds for every partition of a request.
#[derive(Clone, Copy)]
struct ReadOptions<'a> {
    isolation: IsolationLevel,
    rack: Option<&'a str>,
    /// It is served as any consumer is, and needs a broker's permission as well.
    has_replica_id: bool,
}

pub fn serve(call: RequestContext<'_>, body: Bytes) -> PendingResponse<'_> {
    Box::pin(async move {
        let request: FetchRequest = decode_request(body, call.header.version)?;
        call.broker.wait_for_metadata(|image| has_leader_epoch_ahead(&call, image, &request)).await;
        let isolation = IsolationLevel::from_wire(request.isolation_level);
        let reply = response::FetchResponseEncoder {
            context: &call,
            lists_aborted_transactions: isolation == IsolationLevel::ReadCommitted,
        };
        let sessions = &call.broker.fetch_sessions;
        let mut session = match sessions.check_out(&request, &call) {
            Ok(session) => session,
            Err(error) => return Ok(reply.encode(Err(error), Vec::new())),
        };
        let Some(allowance) = call.quotas.fetch_allowance() else {
            return Ok(reply.encode(Ok(sessions.check_in_throttled(session, &call)), Vec::new()));
        };
        let max_bytes = (request.max_bytes.max(0) as usize).min(call.broker.config.max_fetch_bytes).min(allowance);
        let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
        let deadline =
            Instant::now() + duration_from_millis(request.max_wait_ms).min(call.broker.config.connections.max_idle);
        let waker = session.changed_partitions.clone();
        let rack = Some(&*request.rack_id).filter(|rack| call.broker.config.rack_aware_fetch && !rack.is_empty());
        let reading = ReadOptions {
            isolation,
            rack,
            has_replica_id: request.replica_id.0 >= 0 || request.replica_state.replica_id.0 >= 0,
        };
        let mut answers = loop {
            let answers = read_queued_partitions(&call, &mut session, max_bytes, reading).await;
            if session.is_empty() || is_fetch_satisfied(&answers, min_bytes) || deadline <= Instant::now() {
                break answers;
            }
            // They are read again, so that a long wait holds neither records nor files.
            drop(answers);
            let _ = timeout_at(deadline, waker.wait()).await;
        };
        session.record_response(&mut answers);
        let id = sessions.check_in(session, &call);
        Ok(reply.encode(Ok(id), answers))
    })
}

fn has_leader_epoch_ahead(call: &RequestContext<'_>, image: &MetadataImage, request: &FetchRequest) -> bool {
    request.topics.iter().any(|asked| {
        let topic = TopicRef::new(&asked.topic, asked.topic_id, call.header.version >= 13).find(image);
        let topic = topic
            .ok()
            .filter(|topic| call.is_allowed(Operation::Read, Resource::Topic(&topic.name)))
            .ok_or(ErrorCode::UnknownTopicId);
        asked
            .partitions
            .iter()
            .any(|asked| is_client_epoch_ahead(image, topic, asked.partition, asked.current_leader_epoch))
    })
}

async fn read_queued_partitions(
    call: &RequestContext<'_>,
    session: &mut FetchSession,
    mut bytes_left: usize,
    ReadOptions { isolation, rack, has_replica_id: is_as_broker }: ReadOptions<'_>,
) -> Vec<PartitionRead> {
    let (image, mut answers, mut has_records) = (call.broker.replicas.image(), Vec::new(), false);
    let mut setbacks = BTreeSet::new();
    let is_near = |id| {
        BrokerEndpoint::of_active_broker(&image, id, &call.client.listener)
            .is_some_and(|near| near.broker.rack.as_deref() == rack)
    };
    for (key, from) in session.partitions_to_read() {
        let topic = match is_as_broker {
            true if call.authorize(Operation::ClusterAction, Resource::Cluster).is_err() => {
                Err(ErrorCode::TopicAuthorizationFailed)
            }
            _ => call.authorized_topic(Operation::Read, &key.topic, &image),
        };
        let replica = topic.and_then(|topic| call.broker.find_replica(topic, key.index));
        let partition = topic.ok().map(|topic| PartitionId::new(topic.id, key.index));
        // The first batch of a reply may break every limit, or a consumer could be stuck behind it for good.
        let from =
            ConsumerFetch { max_bytes: from.max_bytes.min(bytes_left), at_least_one: !has_records, isolation, ..from };
        let result = match &replica {
            Ok(replica) => match rack.and_then(|_| replica.redirect_to_follower(from, is_near)) {
                Some(redirection) => Ok(redirection),
                None => replica.fetch(from, &session.changed_partitions).await,
            },
            Err(error) => Err(*error),
        };
        let is_setback = match &result {
            Ok(consumed) => consumed.diverges_at.is_some(),
            Err(ErrorCode::OffsetOutOfRange) => replica.is_ok_and(|replica| replica.log_start() <= from.offset),
            Err(_) => false,
        };
        setbacks.extend(partition.filter(|_| is_setback));
        let answer = PartitionRead { key, partition, result };
        bytes_left = bytes_left.saturating_sub(answer.record_bytes());
        has_records |= answer.record_bytes() > 0;
        if session.record_read(&answer) {
            answers.push(answer);
        }
    }
    // A client that is told that it has read past the end goes back, so only a leader with no successor may say so.
    let unconfirmed = call.broker.replicas.unconfirmed_leaderships(setbacks).await;
    for answer in answers.iter_mut().filter(|answer| answer.partition.is_some_and(|id| unconfirmed.contains(&id))) {
        answer.result = Err(ErrorCode::NotLeaderOrFollower);
    }
    answers
}

fn is_fetch_satisfied(answers: &[PartitionRead], min_bytes: usize) -> bool {
    answers.iter().any(PartitionRead::must_respond_now)
        || answers.iter().map(PartitionRead::record_bytes).sum::<usize>() >= min_bytes
}

impl PartitionRead {
    fn record_bytes(&self) -> usize {
        self.result.as_ref().map_or(0, |consumed| consumed.fetched.records.len())
    }

    /// Whether waiting could not make it any better.
    fn must_respond_now(&self) -> bool {
        !self.result.as_ref().is_ok_and(|consumed| !consumed.redirects_client() && !consumed.fetched.has_more)
    }
}
