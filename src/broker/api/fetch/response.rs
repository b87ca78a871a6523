//! Encodes the Fetch response by hand, because `kafka-protocol` would copy the records into it.

use std::collections::BTreeMap;

use bytes::{BufMut, BytesMut};
use floodmark_host::Payload;
use floodmark_metadata::MetadataImage;
use floodmark_replication::ConsumerFetchResult;
use floodmark_wire::{ErrorCode, FrameWriter, LeaderEpoch, NodeId, Offset, PutExt, error_code};

use super::PartitionRead;
use crate::api::RequestContext;
use crate::api::common::endpoints::{BrokerEndpoint, leader_hint};
use crate::topics::TopicRef;

const DIVERGING_EPOCH_TAG: u32 = 0;
const CURRENT_LEADER_TAG: u32 = 1;
const NODE_ENDPOINTS_TAG: u32 = 0;

/// Encodes the response to one Fetch request, in that request's version.
pub struct FetchResponseEncoder<'a> {
    pub context: &'a RequestContext<'a>,
    /// True only for a read_committed fetch. Some clients apply a list of aborted transactions whatever isolation level
    /// they asked for.
    pub lists_aborted_transactions: bool,
}

impl FetchResponseEncoder<'_> {
    /// Builds the response frame, and charges its records to the client's quota. `session` is the session id or the
    /// top-level error.
    pub(super) fn encode(&self, session: Result<i32, ErrorCode>, reads: Vec<PartitionRead>) -> Payload {
        let image = self.context.broker.replicas.image();
        let mut leaders = BTreeMap::new();
        let mut frame = FrameWriter::default();
        frame.fields.put_i32(self.context.header.correlation_id);
        self.put_tagged_fields(&mut frame.fields, None);
        self.context.quotas.charge_fetched(reads.iter().map(PartitionRead::record_bytes).sum());
        self.record_metrics(session, &reads);
        frame.fields.put_i32(self.context.quotas.throttle_ms());
        if self.version() >= 7 {
            frame.fields.put_i16(error_code(&session));
            frame.fields.put_i32(session.unwrap_or(0));
        }
        let topics = reads.chunk_by(|one, next| one.key.topic == next.key.topic);
        let topics: Vec<_> = topics.map(|reads| (reads[0].key.topic.clone(), reads.len())).collect();
        self.put_length(&mut frame.fields, Some(topics.len()));
        let mut reads = reads.into_iter();
        for (topic, count) in topics {
            match topic {
                TopicRef::WithId(id) => frame.fields.put_u128(id.0),
                TopicRef::Named(name) if self.is_flexible() => frame.fields.put_compact_string(&name),
                TopicRef::Named(name) => frame.fields.put_string(&name),
            }
            self.put_length(&mut frame.fields, Some(count));
            for read in reads.by_ref().take(count) {
                self.put_partition(&mut frame, read, &image, &mut leaders);
            }
            self.put_tagged_fields(&mut frame.fields, None);
        }
        let endpoints = (!leaders.is_empty()).then(|| (NODE_ENDPOINTS_TAG, self.encode_node_endpoints(&leaders)));
        self.put_tagged_fields(&mut frame.fields, endpoints);
        frame.finish()
    }

    fn record_metrics(&self, session: Result<i32, ErrorCode>, reads: &[PartitionRead]) {
        let context = self.context;
        let topic_of = |read: &PartitionRead| read.partition.map(|id| id.topic);
        if let Err(error) = session {
            context.record_error_metric(error.code(), None);
        }
        for read in reads {
            if let Err(error) = read.result {
                context.record_error_metric(error.code(), topic_of(read));
            }
        }
        for topic_reads in reads.chunk_by(|one, next| topic_of(one) == topic_of(next)) {
            let Some(topic) = topic_of(&topic_reads[0]) else { continue };
            context.record_fetched(topic, topic_reads.iter().map(PartitionRead::record_bytes).sum());
        }
    }

    /// Writes one partition. If it gets a leader hint, that leader is added to `leaders`, whose addresses end the
    /// response.
    fn put_partition<'a>(
        &self,
        frame: &mut FrameWriter,
        read: PartitionRead,
        image: &'a MetadataImage,
        leaders: &mut BTreeMap<NodeId, BrokerEndpoint<'a>>,
    ) {
        let error = read.result.as_ref().err().copied();
        let is_unknown = matches!(
            error,
            Some(ErrorCode::UnknownTopicOrPartition | ErrorCode::UnknownTopicId | ErrorCode::TopicAuthorizationFailed)
        );
        frame.fields.put_i32(read.key.index);
        frame.fields.put_i16(match error {
            // A client this old does not know KAFKA_STORAGE_ERROR, and would give up instead of retrying.
            Some(ErrorCode::KafkaStorageError) if self.version() <= 5 => ErrorCode::NotLeaderOrFollower.code(),
            _ => error_code(&read.result),
        });
        let result = read.result.unwrap_or(ConsumerFetchResult {
            high_watermark: Offset(-1),
            last_stable_offset: Offset(-1),
            log_start: Offset(-1),
            ..ConsumerFetchResult::default()
        });

        frame.fields.put_i64(result.high_watermark.0);
        frame.fields.put_i64(result.last_stable_offset.0);
        if self.version() >= 5 {
            frame.fields.put_i64(result.log_start.0);
        }
        let has_abort_list = self.lists_aborted_transactions || is_unknown;
        self.put_length(&mut frame.fields, has_abort_list.then_some(result.aborts.len()));
        for abort in &result.aborts {
            frame.fields.put_i64(abort.producer_id.0);
            frame.fields.put_i64(abort.first_offset.0);
            self.put_tagged_fields(&mut frame.fields, None);
        }
        if self.version() >= 11 {
            frame.fields.put_i32(NodeId::to_wire(result.preferred_read_replica));
        }
        // The records are never null, even with an error: librdkafka treats null as a protocol error.
        self.put_length(&mut frame.fields, Some(result.fetched.records.len()));
        frame.splice(result.fetched.records);

        // Each of these tagged fields is a struct, whose final zero byte says that it has no tagged fields itself.
        let diverging = result.diverges_at.map(|end| {
            (
                DIVERGING_EPOCH_TAG,
                [&LeaderEpoch::to_wire(end.epoch).to_be_bytes()[..], &end.end_offset.0.to_be_bytes(), &[0]].concat(),
            )
        });
        let mut current_leader = None;
        if self.version() >= 16
            && let Some((id, error)) = read.partition.zip(error)
            && let Some((leader, epoch)) = leader_hint(image, id, error, &self.context.client.listener)
        {
            leaders.insert(leader.broker.id, leader);
            let content = [&leader.id().0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat();
            current_leader = Some((CURRENT_LEADER_TAG, content));
        }
        self.put_tagged_fields(&mut frame.fields, diverging.or(current_leader));
    }

    fn encode_node_endpoints(&self, leaders: &BTreeMap<NodeId, BrokerEndpoint<'_>>) -> Vec<u8> {
        let mut out = BytesMut::new();
        self.put_length(&mut out, Some(leaders.len()));
        for (id, leader) in leaders {
            out.put_i32(id.0);
            out.put_compact_string(&leader.address.host);
            out.put_i32(leader.port());
            out.put_compact_bytes(leader.broker.rack.as_deref().map(str::as_bytes));
            self.put_tagged_fields(&mut out, None);
        }
        out.into()
    }

    /// Writes the length of an array or a byte string. `None` writes null.
    fn put_length(&self, out: &mut BytesMut, len: Option<usize>) {
        if self.is_flexible() {
            out.put_unsigned_varint(len.map_or(0, |len| len as u64 + 1));
        } else {
            out.put_i32(len.map_or(-1, |len| len as i32));
        }
    }

    /// Writes the tagged fields that end a struct in flexible versions. No struct here ever has more than one.
    fn put_tagged_fields(&self, out: &mut BytesMut, field: Option<(u32, Vec<u8>)>) {
        if self.is_flexible() {
            out.put_tagged_fields(field.as_ref().map(|(tag, content)| (*tag, &content[..])).as_slice());
        }
    }

    fn version(&self) -> i16 {
        self.context.header.version
    }

    fn is_flexible(&self) -> bool {
        self.version() >= 12
    }
}
