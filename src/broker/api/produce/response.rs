//! The response to a Produce request, which waits for the request's batches to be committed.

use std::time::Duration;

use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId, RequestHead, TopicId, encode_response, text};
use kafka_protocol::messages::ProduceResponse;
use kafka_protocol::messages::produce_request::TopicProduceData;
use kafka_protocol::messages::produce_response::{LeaderIdAndEpoch, NodeEndpoint, TopicProduceResponse};
use tokio::time::{Instant, timeout_at};

use super::append::AppendOutcome;
use crate::api::common::endpoints::{BrokerEndpoint, leader_hint};
use crate::api::{PendingResponse, RequestContext};
use crate::connection::CloseReason;
use crate::fault_hooks::{AcknowledgedWrite, FaultHooks};

/// Collects the outcome of each append, and turns them into the response.
pub(super) struct ProduceResponseBuilder {
    /// The response with its topics, and no partitions yet.
    response: ProduceResponse,
    /// Each partition's outcome, with the position of its topic in `response`.
    outcomes: Vec<(usize, AppendOutcome)>,
}

impl ProduceResponseBuilder {
    pub fn new(context: &RequestContext<'_>, topics: &[TopicProduceData]) -> Self {
        // The name is copied, so that a waiting response does not keep the request's records in memory.
        let topic = |data: &TopicProduceData| {
            TopicProduceResponse::default().with_name(text(&data.name)).with_topic_id(data.topic_id)
        };
        let response = ProduceResponse::default().with_responses(topics.iter().map(topic).collect());
        Self { response: response.with_throttle_time_ms(context.quotas.throttle_ms()), outcomes: Vec::new() }
    }

    pub fn add(&mut self, topic_position: usize, outcome: AppendOutcome) {
        self.outcomes.push((topic_position, outcome));
    }

    /// Ends a request with acks=0. If any append failed, the connection is closed, because that is the only way to tell
    /// such a client that its metadata is stale.
    pub fn finish_without_response(mut self, context: &RequestContext<'_>) -> Result<(), CloseReason> {
        for (_, outcome) in &mut self.outcomes {
            report_to_hooks(context.broker.fault_hooks.as_deref(), outcome.tracked_write.take());
        }
        let failure = |(_, outcome): (usize, AppendOutcome)| Some((outcome.partition, outcome.result.err()?));
        let Some((partition, error)) = self.outcomes.into_iter().find_map(failure) else { return Ok(()) };
        context.record_error_metric(error.code(), known_topic(partition));
        Err(CloseReason::Routine(format!("a write with acks=0 failed with {error:?}")))
    }

    /// Returns a future that waits for the batches to be committed, for `max_wait` at most, and encodes the response.
    pub fn respond_once_committed(self, context: &RequestContext<'_>, max_wait: Duration) -> PendingResponse<'static> {
        let Self { mut response, outcomes } = self;
        let deadline = Instant::now() + max_wait;
        let RequestHead { api_key, version, correlation_id, .. } = *context.header;
        let own_id = context.broker.id;
        let replicas = context.broker.replicas.clone();
        let listener = context.client.listener.clone();
        let request_metrics = context.broker.inspector.request_metrics.clone();
        let meter = context.meter.clone();
        let fault_hooks = context.broker.fault_hooks.clone();
        Box::pin(async move {
            for (topic_position, outcome) in outcomes {
                let AppendOutcome { partition, response: mut partition_response, result, tracked_write } = outcome;
                let result = match result {
                    Ok(commit) => timeout_at(deadline, commit.wait()).await.unwrap_or(Err(ErrorCode::RequestTimedOut)),
                    // A deposed leader has not seen the batches that its successor accepted, and clients treat this
                    // error as fatal. So it is returned only after a leadership check.
                    Err(ErrorCode::OutOfOrderSequenceNumber)
                        if !replicas.unconfirmed_leaderships([partition]).await.is_empty() =>
                    {
                        Err(ErrorCode::NotLeaderOrFollower)
                    }
                    Err(error) => Err(error),
                };
                if let Err(error) = result {
                    request_metrics.record_error(api_key, error.code());
                    meter.record_error(known_topic(partition));
                    partition_response.error_code = error.code();
                    let image = replicas.image();
                    if let Some((leader, epoch)) = leader_hint(&image, partition, error, &listener)
                        && version >= 10
                        && leader.broker.id != own_id
                    {
                        partition_response.current_leader =
                            add_leader_hint(leader, epoch, &mut response.node_endpoints);
                    }
                } else {
                    report_to_hooks(fault_hooks.as_deref(), tracked_write);
                }
                response.responses[topic_position].partition_responses.push(partition_response);
            }
            encode_response(&response, version, correlation_id)
        })
    }
}

/// A write to a topic that was not found, or that the client may not write, has the default id.
fn known_topic(partition: PartitionId) -> Option<TopicId> {
    Some(partition.topic).filter(|&topic| topic != TopicId::default())
}

fn report_to_hooks(hooks: Option<&dyn FaultHooks>, write: Option<Box<AcknowledgedWrite>>) {
    if let Some((hooks, write)) = hooks.zip(write) {
        hooks.on_write_acknowledged(*write);
    }
}

/// Returns the hint for one partition, and adds the leader's address to `endpoints` unless it is already there.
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
