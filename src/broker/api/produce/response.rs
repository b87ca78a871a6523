//! The reply to a Produce request, which waits for its batches to commit.

use std::time::Duration;

use floodmark_wire::{ErrorCode, LeaderEpoch, RequestHead, encode_response, text};
use kafka_protocol::messages::ProduceResponse;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{LeaderIdAndEpoch, NodeEndpoint, TopicProduceResponse};
use tokio::time::{Instant, timeout_at};

use super::append::AppendOutcome;
use crate::api::shared::{BrokerEndpoint, leader_hint};
use crate::api::{PendingResponse, RequestContext};
use crate::connection::CloseReason;

pub(super) struct ProduceResponseBuilder {
    /// With its topics, and no partition yet.
    response: ProduceResponse,
    /// Each with the place of its topic.
    outcomes: Vec<(usize, AppendOutcome)>,
}

impl ProduceResponseBuilder {
    pub fn new(call: &RequestContext<'_>, topics: &[TopicProduceData]) -> Self {
        // The name is copied, so that a waiting reply does not keep the request's records in memory.
        let topic = |data: &TopicProduceData| {
            TopicProduceResponse::default().with_name(text(&data.name)).with_topic_id(data.topic_id)
        };
        let response = ProduceResponse::default().with_responses(topics.iter().map(topic).collect());
        Self { response: response.with_throttle_time_ms(call.quotas.throttle_ms()), outcomes: Vec::new() }
    }

    pub fn add(&mut self, topic_at: usize, outcome: AppendOutcome) {
        self.outcomes.push((topic_at, outcome));
    }

    /// For acks=0. Closing is the only way to tell such a client that its metadata is stale.
    pub fn finish_without_response(self, call: &RequestContext<'_>) -> Result<(), CloseReason> {
        let Some(error) = self.outcomes.into_iter().find_map(|(_, outcome)| outcome.result.err()) else {
            return Ok(());
        };
        call.record_error_metric(error.code());
        Err(CloseReason::Routine(format!("a write with acks=0 failed with {error:?}")))
    }

    pub fn respond_once_committed(self, call: &RequestContext<'_>, patience: Duration) -> PendingResponse<'static> {
        let (Self { mut response, outcomes }, deadline) = (self, Instant::now() + patience);
        let RequestHead { api_key, version, correlation_id, .. } = call.header;
        let (me, replicas, listener) = (call.broker.id, call.broker.replicas.clone(), call.client.listener.clone());
        let requests = call.broker.inspector.request_metrics.clone();
        Box::pin(async move {
            for (topic_at, AppendOutcome { partition, response: mut answer, result }) in outcomes {
                let result = match result {
                    Ok(commit) => timeout_at(deadline, commit.wait()).await.unwrap_or(Err(ErrorCode::RequestTimedOut)),
                    // A deposed leader has not seen what its successor took, and clients treat this refusal as final.
                    Err(ErrorCode::OutOfOrderSequenceNumber)
                        if !replicas.unconfirmed_leaderships([partition]).await.is_empty() =>
                    {
                        Err(ErrorCode::NotLeaderOrFollower)
                    }
                    Err(error) => Err(error),
                };
                if let Err(error) = result {
                    requests.record_error(api_key, error.code());
                    answer.error_code = error.code();
                    let image = replicas.image();
                    if let Some((leader, epoch)) = leader_hint(&image, partition, error, &listener)
                        && version >= 10
                        && leader.broker.id != me
                    {
                        answer.current_leader = add_leader_hint(leader, epoch, &mut response.node_endpoints);
                    }
                }
                response.responses[topic_at].partition_responses.push(answer);
            }
            encode_response(&response, version, correlation_id)
        })
    }
}

fn add_leader_hint(
    leader: BrokerEndpoint<'_>,
    epoch: LeaderEpoch,
    endpoints: &mut Vec<NodeEndpoint>,
) -> LeaderIdAndEpoch {
    if endpoints.iter().all(|known| known.node_id != leader.id()) {
        let endpoint = NodeEndpoint::default().with_node_id(leader.id()).with_rack(leader.rack());
        endpoints.push(endpoint.with_host(leader.host()).with_port(leader.port()));
    }
    LeaderIdAndEpoch::default().with_leader_id(leader.id()).with_leader_epoch(epoch.0)
}
