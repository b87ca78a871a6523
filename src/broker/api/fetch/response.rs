//! The Fetch response, written by hand because `kafka-protocol` would copy the records into it.

use std::collections::BTreeMap;

use bytes::{BufMut, BytesMut};
use floodmark_host::Payload;
use floodmark_metadata::MetadataImage;
use floodmark_replication::ConsumerFetchResult;
use floodmark_wire::{ErrorCode, FrameWriter, LeaderEpoch, NodeId, Offset, PutExt, error_code};

use super::PartitionRead;
use crate::api::RequestContext;
use crate::api::shared::{BrokerEndpoint, leader_hint};
use crate::topics::TopicRef;

const DIVERGING_EPOCH_TAG: u32 = 0;
const CURRENT_LEADER_TAG: u32 = 1;
const NODE_ENDPOINTS_TAG: u32 = 0;

pub struct FetchResponseEncoder<'a> {
    pub context: &'a RequestContext<'a>,
    /// Only a read_committed fetch gets a list of aborted transactions. Some clients apply it whatever they asked for.
    pub lists_aborted_transactions: bool,
}

impl FetchResponseEncoder<'_> {
    pub(super) fn encode(&self, session: Result<i32, ErrorCode>, answers: Vec<PartitionRead>) -> Payload {
        let (image, mut leaders) = (self.context.broker.replicas.image(), BTreeMap::new());
        let mut frame = FrameWriter::default();
        frame.fields.put_i32(self.context.header.correlation_id);
        self.put_tagged_fields(&mut frame.fields, None);
        self.context.quotas.charge_fetched(answers.iter().map(PartitionRead::record_bytes).sum());
        self.record_metrics(session, &answers);
        frame.fields.put_i32(self.context.quotas.throttle_ms());
        if self.version() >= 7 {
            frame.fields.put_i16(error_code(&session));
            frame.fields.put_i32(session.unwrap_or(0));
        }
        let topics = answers.chunk_by(|one, next| one.key.topic == next.key.topic);
        let topics: Vec<_> = topics.map(|answers| (answers[0].key.topic.clone(), answers.len())).collect();
        self.put_length(&mut frame.fields, Some(topics.len()));
        let mut answers = answers.into_iter();
        for (topic, count) in topics {
            match topic {
                TopicRef::WithId(id) => frame.fields.put_u128(id.0),
                TopicRef::Named(name) if self.is_flexible() => frame.fields.put_compact_string(&name),
                TopicRef::Named(name) => frame.fields.put_string(&name),
            }
            self.put_length(&mut frame.fields, Some(count));
            answers
                .by_ref()
                .take(count)
                .for_each(|answer| self.put_partition(&mut frame, answer, &image, &mut leaders));
            self.put_tagged_fields(&mut frame.fields, None);
        }
        self.put_tagged_fields(
            &mut frame.fields,
            (!leaders.is_empty()).then(|| (NODE_ENDPOINTS_TAG, self.encode_node_endpoints(&leaders))),
        );
        frame.finish()
    }

    fn record_metrics(&self, session: Result<i32, ErrorCode>, answers: &[PartitionRead]) {
        let errors = answers.iter().filter_map(|answer| answer.result.as_ref().err().copied()).chain(session.err());
        errors.for_each(|error| self.context.record_error_metric(error.code()));
        for answer in answers.iter().filter(|answer| answer.record_bytes() > 0) {
            answer
                .partition
                .inspect(|id| self.context.broker.inspector.traffic.record_fetched(id.topic, answer.record_bytes()));
        }
    }

    fn put_partition<'a>(
        &self,
        frame: &mut FrameWriter,
        answer: PartitionRead,
        image: &'a MetadataImage,
        leaders: &mut BTreeMap<NodeId, BrokerEndpoint<'a>>,
    ) {
        let error = answer.result.as_ref().err().copied();
        let is_unknown = matches!(
            error,
            Some(ErrorCode::UnknownTopicOrPartition | ErrorCode::UnknownTopicId | ErrorCode::TopicAuthorizationFailed)
        );
        frame.fields.put_i32(answer.key.index);
        frame.fields.put_i16(match error {
            // A client this old does not know the code, and would give up.
            Some(ErrorCode::KafkaStorageError) if self.version() <= 5 => ErrorCode::NotLeaderOrFollower.code(),
            _ => error_code(&answer.result),
        });
        let consumed = answer.result.unwrap_or(ConsumerFetchResult {
            high_watermark: Offset(-1),
            last_stable_offset: Offset(-1),
            log_start: Offset(-1),
            ..ConsumerFetchResult::default()
        });

        frame.fields.put_i64(consumed.high_watermark.0);
        frame.fields.put_i64(consumed.last_stable_offset.0);
        if self.version() >= 5 {
            frame.fields.put_i64(consumed.log_start.0);
        }
        self.put_length(
            &mut frame.fields,
            (self.lists_aborted_transactions || is_unknown).then_some(consumed.aborts.len()),
        );
        for abort in &consumed.aborts {
            frame.fields.put_i64(abort.producer_id.0);
            frame.fields.put_i64(abort.first_offset.0);
            self.put_tagged_fields(&mut frame.fields, None);
        }
        if self.version() >= 11 {
            frame.fields.put_i32(NodeId::to_wire(consumed.preferred_read_replica));
        }
        // Never null, even with an error: librdkafka takes that for a protocol fault.
        self.put_length(&mut frame.fields, Some(consumed.fetched.records.len()));
        frame.splice(consumed.fetched.records);

        let diverging = consumed.diverges_at.map(|end| {
            (
                DIVERGING_EPOCH_TAG,
                [&LeaderEpoch::to_wire(end.epoch).to_be_bytes()[..], &end.end_offset.0.to_be_bytes(), &[0]].concat(),
            )
        });
        let hint = answer.partition.zip(error).filter(|_| self.version() >= 16);
        let hint = hint.and_then(|(id, error)| leader_hint(image, id, error, &self.context.client.listener)).map(
            |(leader, epoch)| {
                leaders.insert(leader.broker.id, leader);
                (CURRENT_LEADER_TAG, [&leader.id().0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat())
            },
        );
        self.put_tagged_fields(&mut frame.fields, diverging.or(hint));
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

    /// The length of an array or of bytes, where `None` is null.
    fn put_length(&self, out: &mut BytesMut, len: Option<usize>) {
        match self.is_flexible() {
            true => out.put_unsigned_varint(len.map_or(0, |len| len as u64 + 1)),
            false => out.put_i32(len.map_or(-1, |len| len as i32)),
        }
    }

    /// Ends a struct. None here ever has more than one tagged field.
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
