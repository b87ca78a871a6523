//! Conversions between the ids in Kafka's messages and Floodmark's typed ids.

use floodmark_controller::VoterSelector;
use floodmark_coordinator::MemberIdentity;
use floodmark_wire::NodeId;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

pub fn broker_ids(ids: &[NodeId]) -> Vec<BrokerId> {
    ids.iter().map(|id| BrokerId(id.0)).collect()
}

pub fn node_ids(ids: &[BrokerId]) -> Vec<NodeId> {
    ids.iter().map(|id| NodeId(id.0)).collect()
}

pub fn member_identity(member_id: &StrBytes, instance_id: &Option<StrBytes>) -> MemberIdentity {
    MemberIdentity { member_id: member_id.to_string(), instance_id: instance_id.as_ref().map(StrBytes::to_string) }
}

/// The zero directory id matches whichever directory id the node has.
pub fn voter_selector(id: i32, directory: Uuid) -> VoterSelector {
    VoterSelector { id: NodeId(id), directory: (!directory.is_nil()).then(|| directory.into()) }
}
