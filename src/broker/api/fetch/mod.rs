//! Fetch, for consumers only: followers use the protocol between nodes. v7 adds sessions, v11 allows reading from a
//! follower, v13 names topics by id, and v16 adds leader hints.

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

use super::common::endpoints::BrokerEndpoint;
use super::common::timeouts::duration_from_millis;
use super::{PendingResponse, RequestContext};
use crate::failover::is_client_epoch_ahead;
use crate::topics::TopicRef;

/// The result of reading one partition.
struct PartitionRead {
    key: FetchKey,
    /// `None` if the topic was not found or the caller may not read it.
    partition: Option<PartitionId>,
    result: Result<ConsumerFetchResult, ErrorCode>,
}

/// The options that apply to every partition of a request.
#[derive(Clone, Copy)]
struct ReadOptions<'a> {
    isolation: IsolationLevel,
    /// The consumer's rack, if it gave one and rack-aware fetching is enabled.
    rack: Option<&'a str>,
    /// Whether the request claims to come from a replica. It is served like any consumer's, but also needs the
    /// ClusterAction permission.
    has_replica_id: bool,
}

/// Reads the session's partitions, again and again, until there is enough data or the request's `max_wait_ms` has
/// passed.
pub fn serve(context: RequestContext<'_>, body: Bytes) -> PendingResponse<'_> {
    Box::pin(async move {
        let request: FetchRequest = decode_request(body, context.header.version)?;
        context.broker.wait_for_metadata(|image| has_leader_epoch_ahead(&context, image, &request)).await;
        let isolation = IsolationLevel::from_wire(request.isolation_level);
        let encoder = response::FetchResponseEncoder {
            context: &context,
            lists_aborted_transactions: isolation == IsolationLevel::ReadCommitted,
        };
        let sessions = &context.broker.fetch_sessions;
        let mut session = match sessions.check_out(&request, &context) {
            Ok(session) => session,
            Err(error) => return Ok(encoder.encode(Err(error), Vec::new())),
        };
        if context.service.injected_error.is_some() {
            session.enqueue_all();
        }
        let Some(allowance) = context.quotas.fetch_allowance() else {
            return Ok(encoder.encode(Ok(sessions.check_in_throttled(session, &context)), Vec::new()));
        };
        let max_bytes = (request.max_bytes.max(0) as usize).min(context.broker.config.max_fetch_bytes).min(allowance);
        let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
        let deadline =
            Instant::now() + duration_from_millis(request.max_wait_ms).min(context.broker.config.connections.max_idle);
        let waker = session.waker.clone();
        let rack = Some(&*request.rack_id).filter(|rack| context.broker.config.rack_aware_fetch && !rack.is_empty());
        let options = ReadOptions {
            isolation,
            rack,
            has_replica_id: request.replica_id.0 >= 0 || request.replica_state.replica_id.0 >= 0,
        };
        let mut reads = loop {
            let reads = read_queued_partitions(&context, &mut session, max_bytes, options).await;
            if session.is_empty() || is_fetch_satisfied(&reads, min_bytes) || deadline <= Instant::now() {
                break reads;
            }
            let missing_bytes = bytes_until_satisfied(&session, &reads, min_bytes);
            // Drop the results and read again afterwards, so that a long wait holds neither records nor open files.
            drop(reads);
            // Whether a partition changes or the wait times out, the next step is to read once more.
            let _ = timeout_at(deadline, waker.wait_for(missing_bytes)).await;
        };
        session.record_response(&mut reads);
        let session_id = sessions.check_in(session, &context);
        Ok(encoder.encode(Ok(session_id), reads))
    })
}

/// Whether the request names a leader epoch that `image` does not have yet, in a topic that the caller may read.
fn has_leader_epoch_ahead(context: &RequestContext<'_>, image: &MetadataImage, request: &FetchRequest) -> bool {
    request.topics.iter().any(|requested| {
        let topic = TopicRef::new(&requested.topic, requested.topic_id, context.header.version >= 13).find(image);
        let topic = topic
            .ok()
            .filter(|topic| context.service.is_allowed(Operation::Read, Resource::Topic(&topic.name)))
            .ok_or(ErrorCode::UnknownTopicId);
        requested
            .partitions
            .iter()
            .any(|requested| is_client_epoch_ahead(image, topic, requested.partition, requested.current_leader_epoch))
    })
}

/// Reads each partition in the session's queue, up to `bytes_left` in total. Returns the results that the client may
/// need.
async fn read_queued_partitions(
    context: &RequestContext<'_>,
    session: &mut FetchSession,
    mut bytes_left: usize,
    ReadOptions { isolation, rack, has_replica_id }: ReadOptions<'_>,
) -> Vec<PartitionRead> {
    let image = context.broker.replicas.image();
    let mut reads = Vec::new();
    let mut has_records = false;
    let mut rewinding_partitions = BTreeSet::new();
    let is_in_client_rack = |id| {
        BrokerEndpoint::of_active_broker(&image, id, &context.client.listener)
            .is_some_and(|endpoint| endpoint.broker.rack.as_deref() == rack)
    };
    for (key, fetch) in session.partitions_to_read() {
        let lacks_permission =
            has_replica_id && context.service.authorize(Operation::ClusterAction, Resource::Cluster).is_err();
        let topic = if lacks_permission {
            Err(ErrorCode::TopicAuthorizationFailed)
        } else {
            context.service.authorized_topic(Operation::Read, &key.topic, &image)
        };
        let replica = topic.and_then(|topic| context.broker.find_replica(topic, key.index));
        let partition = topic.ok().map(|topic| PartitionId::new(topic.id, key.index));
        // The first batch of a response may exceed every limit. Otherwise a consumer could be stuck behind a large
        // batch for ever.
        let fetch = ConsumerFetch {
            max_bytes: fetch.max_bytes.min(bytes_left),
            at_least_one: !has_records,
            isolation,
            ..fetch
        };
        let result = match &replica {
            Ok(replica) => match rack.and_then(|_| replica.reader().redirect_to_follower(fetch, is_in_client_rack)) {
                Some(redirection) => Ok(redirection),
                None => replica.reader().fetch(fetch, &session.waker).await,
            },
            Err(error) => Err(*error),
        };
        let rewinds_consumer = match &result {
            Ok(result) => result.diverges_at.is_some(),
            Err(ErrorCode::OffsetOutOfRange) => {
                replica.is_ok_and(|replica| replica.reader().log_start() <= fetch.offset)
            }
            Err(_) => false,
        };
        if rewinds_consumer && let Some(partition) = partition {
            rewinding_partitions.insert(partition);
        }
        let read = PartitionRead { key, partition, result };
        bytes_left = bytes_left.saturating_sub(read.record_bytes());
        has_records |= read.record_bytes() > 0;
        if session.record_read(&read) {
            reads.push(read);
        }
    }
    // A consumer that is told that it is past the end of the log resets its position. A deposed leader may simply lack
    // the newest records, so only a leader that passes a leadership check may say so.
    let unconfirmed = context.broker.replicas.unconfirmed_leaderships(rewinding_partitions).await;
    for read in reads.iter_mut().filter(|read| read.partition.is_some_and(|id| unconfirmed.contains(&id))) {
        read.result = Err(ErrorCode::NotLeaderOrFollower);
    }
    reads
}

fn is_fetch_satisfied(reads: &[PartitionRead], min_bytes: usize) -> bool {
    reads.iter().any(PartitionRead::must_respond_now)
        || reads.iter().map(PartitionRead::record_bytes).sum::<usize>() >= min_bytes
}

/// The fewest further bytes that could satisfy the fetch, by reaching either `min_bytes` or one partition's limit.
fn bytes_until_satisfied(session: &FetchSession, reads: &[PartitionRead], min_bytes: usize) -> usize {
    let sizes = || reads.iter().map(PartitionRead::record_bytes);
    let until_min_bytes = min_bytes.saturating_sub(sizes().sum());
    // The usual fetch is satisfied by any record, and must not pay for a walk over all of its partitions.
    if until_min_bytes <= 1 {
        return until_min_bytes;
    }
    until_min_bytes.min(session.lowest_partition_limit().saturating_sub(sizes().max().unwrap_or(0)))
}

impl PartitionRead {
    fn record_bytes(&self) -> usize {
        self.result.as_ref().map_or(0, |result| result.fetched.records.len())
    }

    /// Whether waiting could not improve this result: it is an error or a redirect, or a size limit has left records
    /// unread.
    fn must_respond_now(&self) -> bool {
        match &self.result {
            Ok(result) => result.redirects_client() || result.fetched.has_more,
            Err(_) => true,
        }
    }
}
