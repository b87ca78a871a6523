//! Produce. v7 allows zstd, v10 adds leader hints, v11 TRANSACTION_ABORTABLE, with v12 a write adds its partition to its
//! transaction, and v13 names topics by id. From v9 a tagged field marks the copies of a mirror.

mod append;
mod refused;
mod reply;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_metadata::{Topic, is_internal_topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{Allowance, BatchHeader, COPIES_TAG};
use floodmark_wire::{ErrorCode, PartitionId, decode_request};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::TopicProduceData;

use append::Appender;
pub use refused::RefusedBatches;
use reply::Reply;

use super::shared::millis;
use super::{Call, PendingReply};
use crate::connection::Closed;
use crate::topics::TopicRef;
use crate::transactions::{Opening, Warrants};

/// A batch keeps its whole request in memory for as long as it is cached, unless it is less than this part of it.
const SMALLEST_SHARE: usize = 4;

/// What a request has for one partition.
struct Write {
    /// The place of its topic in the request.
    topic_at: usize,
    named: TopicRef,
    topic: Result<Arc<Topic>, ErrorCode>,
    partition: PartitionId,
    records: Bytes,
    /// `None` unless the records are one whole batch.
    header: Option<BatchHeader>,
    /// The topic that a mirror has them from.
    source: Option<Bytes>,
}

pub async fn serve(
    call: Call<'_>,
    body: Bytes,
    refused: &mut RefusedBatches,
) -> Result<Option<PendingReply<'static>>, Closed> {
    let request_bytes = body.len();
    call.account.charge_produced(request_bytes);
    let ProduceRequest { transactional_id, acks, timeout_ms, topic_data, .. } =
        decode_request(body, call.head.version)?;
    let transactional_id =
        transactional_id.filter(|id| call.authorize(Operation::Write, Resource::TransactionalId(id)).is_ok());
    let mut reply = Reply::new(&call, &topic_data);
    let writes = resolve(&call, topic_data, request_bytes);

    let followed = followed_partitions(&call, &writes);
    if !followed.is_empty() {
        call.broker.outwait_election(&followed).await;
    }
    let warrants = match &transactional_id {
        Some(id) => Some(obtain_warrants(&call, id, &writes, millis(timeout_ms)).await),
        None => None,
    };
    let mut appender =
        Appender { call: &call, acks, warrants, allowance: Allowance::for_request(request_bytes), refused };
    writes.into_iter().for_each(|write| reply.add(write.topic_at, appender.append(write)));
    if acks == 0 { reply.omit(&call).map(|()| None) } else { Ok(Some(reply.once_committed(&call, millis(timeout_ms)))) }
}

fn resolve(call: &Call<'_>, topics: Vec<TopicProduceData>, request_bytes: usize) -> Vec<Write> {
    let (image, mut writes) = (call.broker.replicas.image(), Vec::new());
    for (topic_at, data) in topics.into_iter().enumerate() {
        let named = TopicRef::new(&data.name, data.topic_id, call.head.version >= 13);
        let topic = call.topic(Operation::Write, &named, &image);
        writes.extend(data.partition_data.into_iter().map(|mut data| {
            let records = data.records.unwrap_or_default();
            let is_small = records.len() < request_bytes / SMALLEST_SHARE;
            Write {
                topic_at,
                named: named.clone(),
                topic: topic.cloned(),
                partition: PartitionId::new(topic.map(|topic| topic.id).unwrap_or_default(), data.index),
                header: BatchHeader::parse(&records).ok().filter(|header| header.size == records.len()),
                records: if is_small { Bytes::copy_from_slice(&records) } else { records },
                source: data.unknown_tagged_fields.remove(&COPIES_TAG),
            }
        }));
    }
    writes
}

/// Those that this broker does not lead, and could be about to.
fn followed_partitions(call: &Call<'_>, writes: &[Write]) -> Vec<PartitionId> {
    let (image, me) = (call.broker.replicas.image(), call.broker.id);
    let is_followed =
        |id: &PartitionId| image.partition(*id).is_some_and(|each| each.leader != Some(me) && each.is_electable(me));
    writes.iter().map(|write| write.partition).filter(is_followed).collect()
}

/// For the transactional batches, which must all be from one producer.
async fn obtain_warrants(call: &Call<'_>, transactional_id: &str, writes: &[Write], patience: Duration) -> Warrants {
    let allowed = writes.iter().filter(|write| write.topic.as_ref().is_ok_and(|topic| !is_internal_topic(&topic.name)));
    let pairs = BTreeSet::from_iter(allowed.filter_map(|write| Some((write.header?.transaction()?, write.partition))));
    let (producers, partitions): (BTreeSet<_>, Vec<_>) = pairs.into_iter().unzip();
    let (Some(&producer), 1) = (producers.first(), producers.len()) else {
        return partitions.into_iter().map(|id| (id, Err(ErrorCode::InvalidProducerIdMapping))).collect();
    };
    let (adds_partitions, knows_abortable) = (call.head.version >= 12, call.head.version >= 11);
    let opening = Opening { transactional_id, producer, adds_partitions, knows_abortable, patience };
    call.broker.obtain_warrants(opening, &partitions).await
}
