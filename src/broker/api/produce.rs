//! Produce. v7 allows zstd, v10 adds leader hints, v11 TRANSACTION_ABORTABLE, with v12 a write adds its partition to its
//! transaction, and v13 names topics by id. From v9 a tagged field marks the copies of a mirror.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_metadata::{Topic, is_internal_topic};
use floodmark_replication::{Appended, Commit, Replica, WriteTerms};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{
    Allowance, BatchHeader, COPIES_TAG, Codec, Refusal, TimestampType, validate, validate_copies,
};
use floodmark_wire::{
    ApiError, ErrorCode, LeaderEpoch, Offset, PartitionId, RequestHead, TopicId, decode_request, encode_response,
};
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::*;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::{Instant, timeout_at};

use super::shared::{Reachable, leader_hint, millis};
use super::{Call, PendingReply, RefusedBatches};
use crate::broker::TopicRef;
use crate::connection::Closed;
use crate::transactions::{Opening, Warrants};

const ACKS_ALL: i16 = -1;
/// From the log's start a producer can tell whether its earlier records were lost, or merely deleted.
const TELL_LOG_START: [ErrorCode; 6] = [
    ErrorCode::InvalidTxnState,
    ErrorCode::InvalidRecord,
    ErrorCode::InvalidTimestamp,
    ErrorCode::OutOfOrderSequenceNumber,
    ErrorCode::InvalidProducerEpoch,
    ErrorCode::NotEnoughReplicas,
];

/// What has become of one partition's batch so far.
struct Outcome {
    /// Its place in the response.
    at: (usize, usize),
    partition: PartitionId,
    result: Result<Commit, ErrorCode>,
}

pub async fn serve(
    call: Call<'_>,
    body: Bytes,
    refused: &mut RefusedBatches,
) -> Result<Option<PendingReply<'static>>, Closed> {
    let RequestHead { api_key, version, correlation_id, .. } = call.head;
    call.account.charge_produced(body.len());
    let mut allowance = Allowance::for_request(body.len());
    let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } = decode_request(body, version)?;
    let transactional_id =
        transactional_id.filter(|id| call.authorize(Operation::Write, Resource::TransactionalId(id)).is_ok());
    let followed = followed_partitions(&call, &topic_data);
    if !followed.is_empty() {
        call.broker.outwait_election(&followed).await;
    }
    let warrants = match &transactional_id {
        Some(id) => obtain_warrants(&call, id, &topic_data, millis(timeout_ms)).await,
        None => Warrants::new(),
    };
    let (image, mut response, mut outcomes) = (call.broker.replicas.image(), ProduceResponse::default(), Vec::new());
    response.throttle_time_ms = call.account.throttle_ms();
    for data in topic_data {
        let named = TopicRef::new(&data.name, data.topic_id, version >= 13);
        let topic = call.topic(Operation::Write, &named, &image);
        let mut partitions = Vec::with_capacity(data.partition_data.len());
        for data in data.partition_data {
            let (partition, records) = (
                PartitionId::new(topic.map(|topic| topic.id).unwrap_or_default(), data.index),
                data.records.unwrap_or_default(),
            );
            let header = BatchHeader::parse(&records).ok().filter(|header| header.size == records.len());
            let size = records.len();
            let producer = header.and_then(|header| header.producer);
            let is_transactional = header.is_some_and(|header| header.is_transactional());
            let terms = warrants.get(&partition).copied().transpose().map(|warrant| WriteTerms {
                needs_commit: acks == ACKS_ALL,
                leader_epoch: None,
                // A transaction with an epoch of its own numbers its batches from the start.
                sequence_if_unknown: (is_transactional && version >= 12)
                    .then_some(0)
                    .or(refused.first(&named, data.index, producer)),
                warrant,
            });
            let appended = match topic.and_then(|topic| Ok((topic, terms?))) {
                _ if is_transactional && transactional_id.is_none() => {
                    Err(ErrorCode::TransactionalIdAuthorizationFailed.into())
                }
                _ if !(ACKS_ALL..=1).contains(&acks) => Err(ErrorCode::InvalidRequiredAcks.into()),
                Ok((topic, terms)) => replica_for_writing(&call, topic, data.index).and_then(|replica| {
                    match data.unknown_tagged_fields.get(&COPIES_TAG) {
                        Some(source) => append_copies(&replica, source, records, &mut allowance),
                        None => append(&call, &replica, records, terms, &mut allowance),
                    }
                }),
                Err(error) => Err(error.into()),
            };
            if let Ok((Appended { written, is_retry: false, .. }, _)) = &appended {
                let records = (written.end_offset - written.base_offset) as u64;
                call.broker.inspector.traffic.note_produced(&image, partition.topic, records, size);
            }
            let (mut answer, result) = describe(data.index, appended);
            if header.is_some() && terms.is_ok() && result.as_ref().is_err_and(|error| TELL_LOG_START.contains(error)) {
                answer.log_start_offset =
                    Offset::to_wire(call.broker.replicas.get(partition).map(|replica| replica.log_start()));
            }
            let result = result
                .inspect(|_| refused.note_accepted(&named, data.index, producer))
                .map_err(|error| refused.note_refused(&named, data.index, producer, error));
            outcomes.push(Outcome { at: (response.responses.len(), partitions.len()), partition, result });
            partitions.push(answer);
        }
        // A copy, so that a waiting reply does not keep the request's records in memory.
        let topic =
            TopicProduceResponse::default().with_name(floodmark_wire::text(&data.name)).with_topic_id(data.topic_id);
        response.responses.push(topic.with_partition_responses(partitions));
    }

    if acks == 0 {
        // Closing is the only way to tell such a client that its metadata is stale.
        let error = outcomes.into_iter().find_map(|outcome| outcome.result.err());
        error.inspect(|error| call.note_error(error.code()));
        return error
            .map_or(Ok(None), |error| Err(Closed::Quietly(format!("a write with acks=0 failed with {error:?}"))));
    }
    let (replicas, listener, deadline) =
        (call.broker.replicas.clone(), call.client.listener.clone(), Instant::now() + millis(timeout_ms));
    let (me, requests) = (call.broker.id, call.broker.inspector.requests.clone());
    Ok(Some(Box::pin(async move {
        for Outcome { at, partition, result } in outcomes {
            let result = match result {
                Ok(commit) => timeout_at(deadline, commit.wait()).await.unwrap_or(Err(ErrorCode::RequestTimedOut)),
                // A deposed leader has not seen what its successor took, and clients treat this refusal as final.
                Err(ErrorCode::OutOfOrderSequenceNumber) if !replicas.unconfirmed([partition]).await.is_empty() => {
                    Err(ErrorCode::NotLeaderOrFollower)
                }
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                requests.note_error(api_key, error.code());
                response.responses[at.0].partition_responses[at.1].error_code = error.code();
                if version >= 10 {
                    let image = replicas.image();
                    let hint =
                        leader_hint(&image, partition, error, &listener).filter(|(leader, _)| leader.broker.id != me);
                    hint.inspect(|&(leader, epoch)| add_hint(&mut response, at, leader, epoch));
                }
            }
        }
        encode_response(&response, version, correlation_id)
    })))
}

/// For the transactional batches, which must all be from one producer.
async fn obtain_warrants(
    call: &Call<'_>,
    transactional_id: &str,
    topics: &[TopicProduceData],
    patience: Duration,
) -> Warrants {
    let (image, version, mut writes) = (call.broker.replicas.image(), call.head.version, BTreeSet::new());
    for data in topics {
        let topic = call.topic(Operation::Write, &TopicRef::new(&data.name, data.topic_id, version >= 13), &image);
        let Some(topic) = topic.ok().filter(|topic| !is_internal_topic(&topic.name)) else { continue };
        writes.extend(data.partition_data.iter().filter_map(|data| {
            Some((
                BatchHeader::parse(data.records.as_ref()?).ok()?.transaction()?,
                PartitionId::new(topic.id, data.index),
            ))
        }));
    }
    let (producers, partitions): (BTreeSet<_>, Vec<_>) = writes.into_iter().unzip();
    let (Some(&producer), 1) = (producers.first(), producers.len()) else {
        return partitions.into_iter().map(|id| (id, Err(ErrorCode::InvalidProducerIdMapping))).collect();
    };
    let opening = Opening {
        transactional_id,
        producer,
        adds_partitions: version >= 12,
        knows_abortable: version >= 11,
        patience,
    };
    call.broker.obtain_warrants(opening, &partitions).await
}

/// Those of the request that this broker does not lead, and could be about to.
fn followed_partitions(call: &Call<'_>, topics: &[TopicProduceData]) -> Vec<PartitionId> {
    let (image, me, mut followed) = (call.broker.replicas.image(), call.broker.id, Vec::new());
    for data in topics {
        let Ok(topic) =
            call.topic(Operation::Write, &TopicRef::new(&data.name, data.topic_id, call.head.version >= 13), &image)
        else {
            continue;
        };
        let is_followed = |id: &PartitionId| {
            image.partition(*id).is_some_and(|each| each.leader != Some(me) && each.is_electable(me))
        };
        followed
            .extend(data.partition_data.iter().map(|data| PartitionId::new(topic.id, data.index)).filter(is_followed));
    }
    followed
}

fn replica_for_writing(call: &Call<'_>, topic: &Topic, index: i32) -> Result<Arc<Replica>, Refusal> {
    if is_internal_topic(&topic.name) {
        let problem = format!("Cannot append to internal topic {}", topic.name);
        return Err(ApiError::new(ErrorCode::InvalidTopicException, problem).into());
    }
    Ok(call.broker.replica(topic, index)?)
}

fn append_copies(
    replica: &Replica,
    source: &[u8],
    records: Bytes,
    allowance: &mut Allowance,
) -> Result<(Appended, bool), Refusal> {
    let unnamed = |_| ApiError::new(ErrorCode::InvalidRequest, "Copies must name their source by a topic's id.");
    let source = TopicId(u128::from_be_bytes(source.try_into().map_err(unnamed)?));
    let batches = validate_copies(records, &replica.config().produce, allowance)?;
    Ok((replica.append_mirrored(source, batches)?, false))
}

/// Also says whether the records now carry the broker's time.
fn append(
    call: &Call<'_>,
    replica: &Replica,
    records: Bytes,
    terms: WriteTerms,
    allowance: &mut Allowance,
) -> Result<(Appended, bool), Refusal> {
    let rules = &replica.config().produce;
    let batch = validate(records, rules, allowance, call.broker.host.wall_clock_ms())?;
    if call.head.version < 7 && batch.header().codec() == Ok(Codec::Zstd) {
        return Err(ErrorCode::UnsupportedCompressionType.into());
    }

    Ok((replica.append(batch, terms)?, rules.timestamp_type == TimestampType::LogAppendTime))
}

fn describe(
    index: i32,
    appended: Result<(Appended, bool), Refusal>,
) -> (PartitionProduceResponse, Result<Commit, ErrorCode>) {
    let answer = PartitionProduceResponse::default().with_index(index);
    match appended {
        Ok((Appended { written, is_retry, log_start, commit }, has_log_append_time)) => {
            let answer = answer.with_base_offset(written.base_offset.0).with_log_start_offset(log_start.0);
            (
                answer.with_log_append_time_ms(if has_log_append_time || is_retry {
                    written.max_timestamp
                } else {
                    -1
                }),
                Ok(commit),
            )
        }
        Err(Refusal { error, records }) => {
            let record_errors = records.into_iter().map(|(index, problem)| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(index)
                    .with_batch_index_error_message(Some(problem.into()))
            });
            (
                answer
                    .with_base_offset(-1)
                    .with_error_message(error.wire_message())
                    .with_record_errors(record_errors.collect()),
                Err(error.code()),
            )
        }
    }
}

fn add_hint(response: &mut ProduceResponse, at: (usize, usize), leader: Reachable<'_>, epoch: LeaderEpoch) {
    let hint = LeaderIdAndEpoch::default().with_leader_id(leader.id()).with_leader_epoch(epoch.0);
    response.responses[at.0].partition_responses[at.1].current_leader = hint;
    if response.node_endpoints.iter().all(|known| known.node_id != leader.id()) {
        let endpoint =
            NodeEndpoint::default().with_node_id(leader.id()).with_host(leader.host()).with_port(leader.port());
        response.node_endpoints.push(endpoint.with_rack(leader.rack()));
    }
}
