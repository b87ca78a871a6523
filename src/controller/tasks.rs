//! Starting each of the control plane's tasks, on its thread.
//!
//! Rust compiles an `async fn` in the crate that runs it. These functions are not `async`, so openraft and the
//! controller are compiled here, and an edit to a request handler does not compile them again.

use std::sync::Arc;

use floodmark_host::Task;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_raft::QuorumError;
use floodmark_wire::NodeId;

use crate::{ControlPlane, ControllerClient, HeartbeatSender, Voter, VoterOptions};

impl ControlPlane {
    /// Opens this node's Raft state, and starts its voter.
    pub fn start_voter(&self, options: VoterOptions) -> Task<Result<Arc<Voter>, QuorumError>> {
        let control = self.clone();
        self.host.spawn(async move { Voter::start(&control, options).await })
    }

    /// Brings `voter` into the quorum, and keeps it there.
    pub fn maintain_membership(&self, voter: Arc<Voter>, client: ControllerClient) -> Task {
        self.host.spawn(async move { voter.maintain_membership(&client).await })
    }

    /// Hands the quorum's leadership to a healthy voter, if `voter` has it.
    pub fn transfer_leadership(&self, voter: Arc<Voter>) -> Task {
        self.host.spawn(async move { voter.transfer_leadership().await })
    }

    pub fn stop_voter(&self, voter: Arc<Voter>) -> Task<Result<(), QuorumError>> {
        self.host.spawn(async move { voter.stop().await })
    }

    /// Keeps fetching the committed metadata, for a node that is not in the quorum.
    pub fn follow_metadata(&self, client: ControllerClient) -> Task {
        self.host.spawn(client.follow_metadata())
    }

    /// Keeps sending heartbeats to every voter.
    pub fn send_heartbeats(&self, sender: HeartbeatSender) -> Task {
        self.host.spawn(sender.run())
    }

    /// Keeps sending the controller this node's events. `voter` is the node's id, if it has the controller role.
    pub fn report_events(&self, client: ControllerClient, voter: Option<NodeId>) -> Task {
        let control = self.clone();
        self.host.spawn(async move { control.event_reporter.run(&control, &client, voter).await })
    }

    /// Keeps asking the controller to activate `broker` whenever it is fenced.
    pub fn keep_broker_active(&self, client: ControllerClient, broker: BrokerIdAndEpoch) -> Task {
        self.host.spawn(client.stay_active(broker))
    }
}
