//! Control connections that pass through a third node, for two nodes whose own link is cut.
//!
//! The caller opens a connection on [`Channel::Relay`], and names a voter. The relay connects to that voter, and then
//! forwards frames in both directions. A relay always connects directly, so a path has at most two links.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use floodmark_host::{Address, SocketWriter, watch};
use floodmark_wire::{FrameReader, FrameWriter};
use tokio::time::timeout;

use crate::{BACKGROUND_CONNECT_TIMEOUT, Channel, PeerConnection, PeerError, Peers};

/// For each voter that this node cannot reach directly, the voter to go through.
pub type Relays = BTreeMap<Address, Address>;

impl Peers {
    /// Chooses the path of every later [`Self::call`]. A call in progress fails if its path has changed.
    pub fn set_relays(&self, relays: Relays) {
        let former = self.relays.borrow().clone();
        if relays == former {
            return;
        }
        for (target, relay) in relays.iter().filter(|&(target, relay)| former.get(target) != Some(relay)) {
            tracing::debug!("reaching the voter at {target} through the voter at {relay}");
        }
        self.idle_connections.lock().retain(|target, _| former.get(target) == relays.get(target));
        self.relays.send(relays);
    }

    pub fn watch_relays(&self) -> watch::Receiver<Relays> {
        self.relays.subscribe()
    }

    /// Opens a control connection to the voter at `target`, through `relay` if there is one. There is no timeout.
    pub(crate) async fn connect_to_voter(
        &self,
        target: &Address,
        relay: Option<&Address>,
    ) -> Result<PeerConnection, PeerError> {
        let Some(relay) = relay else { return self.connect(target, Channel::Control).await };
        let mut connection = self.connect(relay, Channel::Relay).await?;
        connection.send(target).await?;
        Ok(connection)
    }

    /// Like [`Self::connect_within`], for a control connection that goes through `relay` if there is one.
    pub async fn connect_to_voter_within(
        &self,
        target: &Address,
        relay: Option<&Address>,
        plaintext_timeout: Duration,
    ) -> Result<PeerConnection, PeerError> {
        let limit = self.connect_timeout(Channel::Control, plaintext_timeout);
        timeout(limit, self.connect_to_voter(target, relay)).await.map_err(io::Error::from)?
    }

    /// Serves a connection on [`Channel::Relay`] until either side fails. Only a target that passes `is_voter` is
    /// dialled, so that the listener is no proxy to the rest of the network.
    pub async fn serve_relay(
        &self,
        mut caller: PeerConnection,
        is_voter: impl FnOnce(&Address) -> bool,
    ) -> Result<Infallible, PeerError> {
        let target: Address = caller.receive().await?;
        if !is_voter(&target) {
            return Err(PeerError::Refused(format!(
                "it asked for a relay to {target}, where this node hears no voter"
            )));
        }
        let mut callee = self.connect_within(&target, Channel::Control, BACKGROUND_CONNECT_TIMEOUT).await?;
        tokio::select! {
            biased;
            ended = forward_frames(&mut caller.frames, &mut *callee.writer) => ended,
            ended = forward_frames(&mut callee.frames, &mut *caller.writer) => ended,
        }
    }
}

async fn forward_frames(frames: &mut FrameReader, writer: &mut dyn SocketWriter) -> Result<Infallible, PeerError> {
    loop {
        let mut frame = FrameWriter::default();
        frame.splice(frames.next().await?.into());
        writer.send(frame.finish()).await?;
    }
}
