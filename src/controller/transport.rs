//! Carrying Raft's messages to the other voters, over the control channel.

use std::io;

use async_trait::async_trait;
use floodmark_host::Address;
use floodmark_raft::{RaftTransport, VoterId};
use floodmark_wire::NodeId;

use crate::ControlPlane;
use crate::protocol::{ControlRequest, ControlResponse};

impl ControlPlane {
    /// The address of a voter. `controller.quorum.voters` takes precedence over the address that the voter joined with,
    /// so that voters can be moved.
    pub(crate) fn address_of(&self, voter: VoterId, joined_with: &str) -> Option<Address> {
        let listed =
            self.config.initial_voters.iter().find(|initial_voter| initial_voter.id == Some(NodeId(voter.node)));
        listed.map(|initial_voter| initial_voter.address.clone()).or_else(|| joined_with.parse().ok())
    }
}

#[async_trait]
impl RaftTransport for ControlPlane {
    async fn call(&self, to: VoterId, address: &str, message: Vec<u8>) -> io::Result<Vec<u8>> {
        let address = self.address_of(to, address).ok_or(io::ErrorKind::AddrNotAvailable)?;
        match self.peers.call(&address, &ControlRequest::Raft(message.into())).await.map_err(io::Error::other)? {
            ControlResponse::Done { result, .. } => result.map(Into::into).map_err(io::Error::other),
            ControlResponse::NotController(_) | ControlResponse::OtherQuorum | ControlResponse::LacksHistory(_) => {
                Err(io::ErrorKind::InvalidData.into())
            }
        }
    }
}
