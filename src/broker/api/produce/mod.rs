//! Produce. v7 allows zstd, v10 adds leader hints, and v11 TRANSACTION_ABORTABLE. From v12 a write adds its partition
//! to its transaction, and v13 names topics by id. From v9, Floodmark's mirror marks the batches that it copies with a
//! tagged field.

mod append;
mod refused;
mod response;

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use floodmark_inspection::Usage;
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{BatchHeader, MIRRORED_BATCHES_TAG, ValidationBudget};
use floodmark_wire::{ErrorCode, PartitionId, decode_request};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::TopicProduceData;

use append::BatchAppender;
pub use refused::RefusedBatches;
use response::ProduceResponseBuilder;

use super::common::timeouts::duration_from_millis;
use super::{PendingResponse, RequestContext};
use crate::connection::CloseReason;
use crate::service::WritableTopic;
use crate::topics::TopicRef;
use crate::transactions::{TransactionalWrite, VerificationGuards};

/// A batch smaller than its request's size divided by this is copied out of the request. Otherwise it stays a slice of
/// the request, and keeps all of it in memory for as long as the batch is cached.
const SMALL_BATCH_DIVISOR: usize = 4;

/// The part of a request that is for one partition.
struct PartitionWrite {
    /// The position of the partition's topic in the request, which is also its position in the response.
    topic_position: usize,
    topic_ref: TopicRef,
    topic: Result<WritableTopic, ErrorCode>,
    partition: PartitionId,
    records: Bytes,
    /// `None` unless the records are one whole batch.
    header: Option<BatchHeader>,
    /// For mirrored batches, the id of the topic that they were copied from.
    mirror_source: Option<Bytes>,
}

/// Appends the request's batches. Returns a future for the response, which waits for them to be committed, or `None`
/// with acks=0.
pub async fn serve(
    context: RequestContext<'_>,
    body: Bytes,
    refused: &mut RefusedBatches,
) -> Result<Option<PendingResponse<'static>>, CloseReason> {
    let request_bytes = body.len();
    context.quotas.charge_produced(request_bytes);
    let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } =
        decode_request(body, context.header.version)?;
    let transactional_id = transactional_id
        .filter(|id| context.service.authorize(Operation::Write, Resource::TransactionalId(id)).is_ok());
    let mut builder = ProduceResponseBuilder::new(&context, &topic_data);
    let writes = resolve_writes(&context, topic_data, request_bytes);

    let followed = followed_partitions(&context, &writes);
    if !followed.is_empty() {
        context.broker.wait_for_election(&followed).await;
    }
    let guards = match &transactional_id {
        Some(id) => Some(obtain_verification_guards(&context, id, &writes, duration_from_millis(timeout_ms)).await),
        None => None,
    };
    let mut appender = BatchAppender {
        context: &context,
        acks,
        verification_guards: guards,
        validation_budget: ValidationBudget::for_request(request_bytes),
        refused,
    };
    for write in writes {
        let topic_position = write.topic_position;
        builder.add(topic_position, appender.append(write));
    }
    if acks == 0 {
        builder.finish_without_response(&context).map(|()| None)
    } else {
        Ok(Some(builder.respond_once_committed(&context, duration_from_millis(timeout_ms))))
    }
}

/// Splits a request into one write for each partition. Each topic is looked up and authorized only once.
fn resolve_writes(
    context: &RequestContext<'_>,
    topics: Vec<TopicProduceData>,
    request_bytes: usize,
) -> Vec<PartitionWrite> {
    let image = context.broker.replicas.image();
    let mut writes = Vec::new();
    for (topic_position, data) in topics.into_iter().enumerate() {
        let topic_ref = TopicRef::new(&data.name, data.topic_id, context.header.version >= 13);
        let topic = context.service.writable_topic(&topic_ref, &image);
        if let Ok(topic) = &topic {
            context.meter.record_for_topic(topic.id(), usage_of_topic(context, &data));
        }
        writes.extend(data.partition_data.into_iter().map(|mut data| {
            let records = data.records.unwrap_or_default();
            let is_small = records.len() < request_bytes / SMALL_BATCH_DIVISOR;
            PartitionWrite {
                topic_position,
                topic_ref: topic_ref.clone(),
                topic: topic.clone(),
                partition: PartitionId::new(topic.as_ref().map(WritableTopic::id).unwrap_or_default(), data.index),
                header: BatchHeader::parse(&records).ok().filter(|header| header.size == records.len()),
                records: if is_small { Bytes::copy_from_slice(&records) } else { records },
                mirror_source: data.unknown_tagged_fields.remove(&MIRRORED_BATCHES_TAG),
            }
        }));
    }
    writes
}

fn usage_of_topic(context: &RequestContext<'_>, data: &TopicProduceData) -> Usage {
    let records = data.partition_data.iter().flat_map(|partition| &partition.records);
    let bytes_in = records.map(Bytes::len).sum::<usize>() as f64;
    Usage { requests: 1.0, bytes_in, throttled_seconds: context.quotas.throttle_seconds(), ..Usage::default() }
}

/// The partitions in `writes` that this broker does not lead but could be elected to lead.
fn followed_partitions(context: &RequestContext<'_>, writes: &[PartitionWrite]) -> Vec<PartitionId> {
    let image = context.broker.replicas.image();
    let own_id = context.broker.id;
    let is_followed = |id: &PartitionId| {
        image.partition(*id).is_some_and(|partition| partition.leader != Some(own_id) && partition.is_electable(own_id))
    };
    writes.iter().map(|write| write.partition).filter(is_followed).collect()
}

/// Verifies the partitions of the request's transactional batches, which must all come from one producer.
async fn obtain_verification_guards(
    context: &RequestContext<'_>,
    transactional_id: &str,
    writes: &[PartitionWrite],
    max_wait: Duration,
) -> VerificationGuards {
    let allowed = writes.iter().filter(|write| write.topic.as_ref().is_ok_and(|topic| !topic.is_internal()));
    let pairs = BTreeSet::from_iter(
        allowed.filter_map(|write| Some((write.header?.transactional_producer()?, write.partition))),
    );
    let (producers, partitions): (BTreeSet<_>, Vec<_>) = pairs.into_iter().unzip();
    let only_producer = producers.first().filter(|_| producers.len() == 1);
    let Some(&producer) = only_producer else {
        return partitions.into_iter().map(|id| (id, Err(ErrorCode::InvalidProducerIdMapping))).collect();
    };
    let write = TransactionalWrite {
        transactional_id,
        producer,
        adds_partitions: context.header.version >= 12,
        supports_abortable_error: context.header.version >= 11,
        timeout: max_wait,
    };
    context.broker.obtain_verification_guards(write, &partitions).await
}
