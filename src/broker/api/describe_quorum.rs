//! DescribeQuorum. Any node responds with the controller's view. v1 adds timestamps, and v2 directory ids and
//! addresses.

use floodmark_controller::{QuorumMember, QuorumReport};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{BrokerId, DescribeQuorumRequest, DescribeQuorumResponse};
use tokio::time::timeout_at;

use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

/// In Kafka the quorum's log is partition 0 of this topic, so tools ask for the quorum by this name.
const METADATA_TOPIC: &str = "__cluster_metadata";

impl AdminHandler for DescribeQuorumRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DescribeQuorumResponse {
        let response = DescribeQuorumResponse::default();
        if let Err(error) = context.service.authorize(Operation::Describe, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        let is_for_quorum = match &self.topics[..] {
            [topic] => {
                let indexes = topic.partitions.iter().map(|requested| requested.partition_index);
                topic.topic_name.as_str() == METADATA_TOPIC && indexes.eq([0])
            }
            _ => false,
        };
        if !is_for_quorum {
            let unknown = PartitionData::default().with_error_code(ErrorCode::UnknownTopicOrPartition.code());
            let topics = self.topics.into_iter().map(|topic| {
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|requested| unknown.clone().with_partition_index(requested.partition_index));
                TopicData::default().with_partitions(partitions.collect()).with_topic_name(topic.topic_name)
            });
            return response.with_topics(topics.collect());
        }
        let Ok(Ok(report)) =
            timeout_at(admin_deadline(0), context.service.server.controller_client.describe_quorum()).await
        else {
            return response.with_error_code(ErrorCode::RequestTimedOut.code());
        };
        let partition = PartitionData::default()
            .with_leader_id(BrokerId(report.leader.0))
            .with_leader_epoch(report.term.try_into().unwrap_or(i32::MAX))
            .with_high_watermark(report.committed_end as i64)
            .with_current_voters(report.voters.iter().map(|voter| replica_state(context, &report, voter)).collect())
            .with_observers(
                report.observers.iter().map(|observer| replica_state(context, &report, observer)).collect(),
            );
        let topic =
            TopicData::default().with_topic_name(floodmark_wire::text(METADATA_TOPIC)).with_partitions(vec![partition]);
        let nodes =
            report.voters.iter().filter(|_| context.header.version >= 2).map(|voter| describe_node(&report, voter));
        response.with_topics(vec![topic]).with_nodes(nodes.collect())
    }
}

fn replica_state(context: &AdminContext<'_>, report: &QuorumReport, member: &QuorumMember) -> ReplicaState {
    let last_heard_ms =
        member.silence.map(|silence| context.service.server.host.wall_clock_ms() - silence.as_millis() as i64);
    let is_caught_up = member.log_end >= Some(report.committed_end);
    ReplicaState::default()
        .with_replica_id(BrokerId(member.id.0))
        .with_replica_directory_id(if context.header.version >= 2 {
            member.directory.uuid()
        } else {
            Default::default()
        })
        .with_log_end_offset(member.log_end.map_or(-1, |end| end as i64))
        .with_last_fetch_timestamp(last_heard_ms.unwrap_or(-1))
        .with_last_caught_up_timestamp(last_heard_ms.filter(|_| is_caught_up).unwrap_or(-1))
}

fn describe_node(report: &QuorumReport, voter: &QuorumMember) -> Node {
    let listeners = voter.address.iter().filter(|address| address.port != 0).map(|address| {
        let name = report.listener_name.clone();
        Listener::default().with_name(name.into()).with_host(address.host.clone().into()).with_port(address.port)
    });
    Node::default().with_node_id(BrokerId(voter.id.0)).with_listeners(listeners.collect())
}
