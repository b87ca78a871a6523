//! Produce. v7 allows zstd, v10 adds leader hints, v11 TRANSACTION_ABORTABLE, with v12 a write adds its partition to its
//! transaction, and v13 names topics by id. From v9 a tagged field marks the copies of a mirror.

mod append;
mod refused;
mod response;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_metadata::{Topic, is_internal_topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{BatchHeader, MIRRORED_BATCHES_TAG, ValidationBudget};
use floodmark_wire::{ErrorCode, PartitionId, decode_request};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::TopicProduceData;

use append::BatchAppender;
pub use refused::RefusedBatches;
use response::ProduceResponseBuilder;

use super::shared::duration_from_millis;
use super::{PendingResponse, RequestContext};
use crate::connection::CloseReason;
use crate::topics::TopicRef;
use crate::transactions::{TransactionalWrite, VerificationGuards};

/// A batch keeps its whole request in memory for as long as it is cached, unless it is less than this part of it.
const SMALL_BATCH_DIVISOR: usize = 4;

/// What a request has for one partition.
struct PartitionWrite {
    /// The place of its topic in the request.
    topic_position: usize,
    topic_ref: TopicRef,
    topic: Result<Arc<Topic>, ErrorCode>,
    partition: PartitionId,
    records: Bytes,
    /// `None` unless the records are one whole batch.
    header: Option<BatchHeader>,
    /// The topic that a mirror has them from.
    mirror_source: Option<Bytes>,
}

pub async fn serve(
    call: RequestContext<'_>,
    body: Bytes,
    refused: &mut RefusedBatches,
) -> Result<Option<PendingResponse<'static>>, CloseReason> {
    let request_bytes = body.len();
    call.quotas.charge_produced(request_bytes);
    let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } =
        decode_request(body, call.header.version)?;
    let transactional_id =
        transactional_id.filter(|id| call.authorize(Operation::Write, Resource::TransactionalId(id)).is_ok());
    let mut reply = ProduceResponseBuilder::new(&call, &topic_data);
    let writes = resolve_writes(&call, topic_data, request_bytes);

    let followed = followed_partitions(&call, &writes);
    if !followed.is_empty() {
        call.broker.wait_for_election(&followed).await;
    }
    let warrants = match &transactional_id {
        Some(id) => Some(obtain_verification_guards(&call, id, &writes, duration_from_millis(timeout_ms)).await),
        None => None,
    };
    let mut appender = BatchAppender {
        context: &call,
        acks,
        verification_guards: warrants,
        allowance: ValidationBudget::for_request(request_bytes),
        refused,
    };
    writes.into_iter().for_each(|write| reply.add(write.topic_position, appender.append(write)));
    if acks == 0 {
        reply.finish_without_response(&call).map(|()| None)
    } else {
        Ok(Some(reply.respond_once_committed(&call, duration_from_millis(timeout_ms))))
    }
}

fn resolve_writes(
    call: &RequestContext<'_>,
    topics: Vec<TopicProduceData>,
    request_bytes: usize,
) -> Vec<PartitionWrite> {
    let (image, mut writes) = (call.broker.replicas.image(), Vec::new());
    for (topic_at, data) in topics.into_iter().enumerate() {
        let named = TopicRef::new(&data.name, data.topic_id, call.header.version >= 13);
        let topic = call.authorized_topic(Operation::Write, &named, &image);
        writes.extend(data.partition_data.into_iter().map(|mut data| {
            let records = data.records.unwrap_or_default();
            let is_small = records.len() < request_bytes / SMALL_BATCH_DIVISOR;
            PartitionWrite {
                topic_position: topic_at,
                topic_ref: named.clone(),
                topic: topic.cloned(),
                partition: PartitionId::new(topic.map(|topic| topic.id).unwrap_or_default(), data.index),
                header: BatchHeader::parse(&records).ok().filter(|header| header.size == records.len()),
                records: if is_small { Bytes::copy_from_slice(&records) } else { records },
                mirror_source: data.unknown_tagged_fields.remove(&MIRRORED_BATCHES_TAG),
            }
        }));
    }
    writes
}

/// Those that this broker does not lead, and could be about to.
fn followed_partitions(call: &RequestContext<'_>, writes: &[PartitionWrite]) -> Vec<PartitionId> {
    let (image, me) = (call.broker.replicas.image(), call.broker.id);
    let is_followed =
        |id: &PartitionId| image.partition(*id).is_some_and(|each| each.leader != Some(me) && each.is_electable(me));
    writes.iter().map(|write| write.partition).filter(is_followed).collect()
}

/// For the transactional batches, which must all be from one producer.
async fn obtain_verification_guards(
    call: &RequestContext<'_>,
    transactional_id: &str,
    writes: &[PartitionWrite],
    patience: Duration,
) -> VerificationGuards {
    let allowed = writes.iter().filter(|write| write.topic.as_ref().is_ok_and(|topic| !is_internal_topic(&topic.name)));
    let pairs = BTreeSet::from_iter(
        allowed.filter_map(|write| Some((write.header?.transactional_producer()?, write.partition))),
    );
    let (producers, partitions): (BTreeSet<_>, Vec<_>) = pairs.into_iter().unzip();
    let (Some(&producer), 1) = (producers.first(), producers.len()) else {
        return partitions.into_iter().map(|id| (id, Err(ErrorCode::InvalidProducerIdMapping))).collect();
    };
    let (adds_partitions, knows_abortable) = (call.header.version >= 12, call.header.version >= 11);
    let opening = TransactionalWrite {
        transactional_id,
        producer,
        adds_partitions,
        supports_abortable_error: knows_abortable,
        timeout: patience,
    };
    call.broker.obtain_verification_guards(opening, &partitions).await
}
