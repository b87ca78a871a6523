//! The supervisor's end of the socket to one incarnation of a node.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream as BlockingUnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use floodmark_faults::protocol::{
    MAX_FRAME_BYTES, NodeFaults, NodeMessage, NodeRequest, NodeSetup, Query, encode_frame,
};
use floodmark_wire::{FrameReader, native};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::chaos::WriteLedger;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const HAS_ENDED: &str = "it has ended";

type ReplySender = oneshot::Sender<Result<Vec<u8>, String>>;
/// The calls that await a reply, by number. It is `None` once the node has closed its end.
type PendingCalls = Arc<Mutex<Option<BTreeMap<u64, ReplySender>>>>;

pub struct NodeConnection {
    /// The frames to send. It is `None` once this end is closed.
    outbox: Mutex<Option<mpsc::UnboundedSender<Vec<u8>>>>,
    pending_calls: PendingCalls,
    next_number: AtomicU64,
}

impl NodeConnection {
    /// Also returns the node's end of the socket.
    pub fn open(setup: &NodeSetup, ledger: Option<Arc<Mutex<WriteLedger>>>) -> Result<(Self, BlockingUnixStream)> {
        let (own_end, nodes_end) = BlockingUnixStream::pair().context("cannot create a socket")?;
        own_end.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(own_end)?.into_split();
        let (outbox, frames) = mpsc::unbounded_channel();
        outbox.send(encode_frame(setup))?;
        let pending_calls = Arc::new(Mutex::new(Some(BTreeMap::new())));
        tokio::spawn(send_frames(frames, writer));
        tokio::spawn(receive_messages(
            FrameReader::new(Box::new(reader), MAX_FRAME_BYTES),
            pending_calls.clone(),
            ledger,
        ));
        Ok((Self { outbox: Mutex::new(Some(outbox)), pending_calls, next_number: AtomicU64::new(0) }, nodes_end))
    }

    /// Returns once `faults` are in effect, or the node has ended.
    pub async fn set_faults(&self, faults: NodeFaults) -> Result<()> {
        self.call::<()>(NodeRequest::SetFaults(faults)).await.map(drop)
    }

    /// `T` must be the type that `query` names.
    pub async fn query<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        self.call(NodeRequest::Query(query)).await?.context(HAS_ENDED)
    }

    /// Tells the node that its supervisor has gone, which ends its faults.
    pub fn close(&self) {
        self.outbox.lock().take();
    }

    /// Returns `None` if the node ends before it replies.
    async fn call<T: DeserializeOwned>(&self, request: NodeRequest) -> Result<Option<T>> {
        let Some(reply) = self.send(&request) else { return Ok(None) };
        let reply = timeout(REPLY_TIMEOUT, reply).await.map_err(|_| anyhow!("it does not answer"))?;
        let Ok(reply) = reply else { return Ok(None) };
        Ok(Some(native::decode(&reply.map_err(|problem| anyhow!(problem))?)?))
    }

    fn send(&self, request: &NodeRequest) -> Option<oneshot::Receiver<Result<Vec<u8>, String>>> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let (reply_sender, reply) = oneshot::channel();
        let mut pending_calls = self.pending_calls.lock();
        let pending_calls = pending_calls.as_mut()?;
        pending_calls.retain(|_, sender| !sender.is_closed());
        self.outbox.lock().as_ref()?.send(encode_frame(&(number, request))).ok()?;
        pending_calls.insert(number, reply_sender);
        Some(reply)
    }
}

async fn send_frames(mut frames: mpsc::UnboundedReceiver<Vec<u8>>, mut writer: OwnedWriteHalf) {
    while let Some(frame) = frames.recv().await
        && writer.write_all(&frame).await.is_ok()
    {}
}

async fn receive_messages(
    mut frames: FrameReader,
    pending_calls: PendingCalls,
    ledger: Option<Arc<Mutex<WriteLedger>>>,
) {
    while let Ok(frame) = frames.next().await
        && let Ok(message) = native::decode(&frame)
    {
        match message {
            NodeMessage::Reply(number, reply) => {
                if let Some(sender) = pending_calls.lock().as_mut().and_then(|calls| calls.remove(&number)) {
                    // Sending fails only if the caller has given up.
                    drop(sender.send(reply));
                }
            }
            NodeMessage::Acknowledged(write) => {
                if let Some(ledger) = &ledger {
                    ledger.lock().record(write);
                }
            }
        }
    }
    pending_calls.lock().take();
}
