//! A member of a share group that only sends heartbeats. Its subscription makes the coordinator set up the group's
//! delivery state, which the [sessions](super::share_session) then fetch from.

use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ShareGroupHeartbeatRequest;

use super::socket::{NodeSocket, protocol_string};
use crate::observer::COORDINATOR;
use crate::run::Run;
use crate::workloads::WorkloadTopic;

const INTERVAL: Duration = Duration::from_millis(500);
const JOIN_EPOCH: i32 = 0;

/// Stays in `group`, subscribed to `topic`, for as long as the run is under load.
pub fn stay_subscribed(run: &Run, group: &str, topic: &WorkloadTopic) {
    let mut request = ShareGroupHeartbeatRequest::default()
        .with_group_id(protocol_string(group))
        .with_member_id(protocol_string("subscriber"))
        .with_member_epoch(JOIN_EPOCH)
        .with_subscribed_topic_names(Some(vec![protocol_string(topic.name)]));
    while run.is_under_load() {
        let coordinator = run.observed.lock().leader(COORDINATOR);
        // Faults make heartbeats fail, and the next heartbeat is the retry.
        if let Some(response) = coordinator.and_then(|node| NodeSocket::to(run, node).call(&request, 1).ok()) {
            match ResponseError::try_from_code(response.error_code) {
                None => request.member_epoch = response.member_epoch,
                Some(
                    ResponseError::UnknownMemberId | ResponseError::FencedMemberEpoch | ResponseError::GroupIdNotFound,
                ) => request.member_epoch = JOIN_EPOCH,
                Some(_) => {}
            }
        }
        sleep(INTERVAL);
    }
}
