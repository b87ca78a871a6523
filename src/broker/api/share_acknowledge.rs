//! ShareAcknowledge, which acknowledges records without fetching more. v2 can renew locks.

use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::share_acknowledge_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionData, ShareAcknowledgeTopicResponse,
};
use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareAcknowledgeResponse};

use super::common::errors::code_and_message;
use super::common::share_sessions::{AcknowledgementBatches, LeaderHints, OPENING_EPOCH, RequestSession, by_topic};
use super::{Handler, RequestContext};

impl Handler for ShareAcknowledgeRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ShareAcknowledgeResponse {
        acknowledge(context, &self).await.unwrap_or_else(|error| {
            ShareAcknowledgeResponse::default()
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message())
        })
    }
}

async fn acknowledge(
    context: &RequestContext<'_>,
    request: &ShareAcknowledgeRequest,
) -> Result<ShareAcknowledgeResponse, ApiError> {
    let epoch = request.share_session_epoch;
    if epoch == OPENING_EPOCH {
        return Err(ApiError::new(ErrorCode::InvalidShareSessionEpoch, "Only ShareFetch can open a share session."));
    }
    let session = RequestSession::find(context, request.group_id.as_ref(), request.member_id.as_ref(), epoch)?;
    let mut batches = AcknowledgementBatches::new();
    for topic in &request.topics {
        for partition in &topic.partitions {
            for batch in &partition.acknowledgement_batches {
                let id = PartitionId::new(topic.topic_id.into(), partition.partition_index);
                batches.entry(id).or_default().push((batch.first_offset, batch.last_offset, &batch.acknowledge_types));
            }
        }
    }
    let outcomes = session.acknowledge(&batches, request.is_renew_ack).await;

    let image = context.broker.replicas.image();
    let mut hints = LeaderHints::new(&image, &context.client.listener);
    let partitions = outcomes.into_iter().map(|(id, outcome)| {
        let (leader_id, leader_epoch) = hints.for_partition(id, outcome.as_ref().err());
        let (code, message) = code_and_message(outcome);
        let data = PartitionData::default()
            .with_partition_index(id.index)
            .with_error_code(code)
            .with_error_message(message)
            .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(leader_id).with_leader_epoch(leader_epoch));
        (id, data)
    });
    let topics = by_topic(partitions).into_iter().map(|(topic, partitions)| {
        ShareAcknowledgeTopicResponse::default().with_topic_id(topic.uuid()).with_partitions(partitions)
    });
    let endpoints = hints.endpoints().map(|leader| {
        NodeEndpoint::default()
            .with_node_id(leader.id())
            .with_host(leader.host())
            .with_port(leader.port())
            .with_rack(leader.rack())
    });
    Ok(ShareAcknowledgeResponse::default()
        .with_acquisition_lock_timeout_ms(if context.header.version >= 2 { session.lock_duration_ms() } else { 0 })
        .with_responses(topics.collect())
        .with_node_endpoints(endpoints.collect()))
}
