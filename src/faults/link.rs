//! Cuts and delays the connections on a link, as a network does to TCP.
//!
//! A cut link is silent: it reports no error, holds back even a close, and delivers what it held once it is mended. A
//! connection uses its socket directly until its link first has a fault. From then on, its data passes through a queue.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use floodmark_host::{Host, Payload, SocketReader, SocketWriter, Task, watch};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::protocol::{LinkFaults, Peer};

/// Linux's shortest retransmission timeout. A sender that has had no acknowledgement for this long sends no new data,
/// so a link that is cut in one direction soon stalls each connection in the other too.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(200);
const CHUNK_BYTES: usize = 64 << 10;
/// With full chunks, this is about TCP's largest window.
const MAX_CHUNKS_IN_FLIGHT: usize = 128;

/// The faults of all of a node's links.
pub struct Links {
    host: Host,
    faults: watch::Sender<BTreeMap<Peer, LinkFaults>>,
}

/// One of a node's links.
#[derive(Clone)]
pub struct Link {
    links: Arc<Links>,
    peer: Peer,
}

#[derive(Clone, Copy)]
enum Direction {
    Outbound,
    Inbound,
}

/// Data on its way, and when it was sent.
type Chunk = (Instant, Bytes);

impl Links {
    pub fn new(host: Host) -> Arc<Self> {
        Arc::new(Self { host, faults: watch::Sender::new(BTreeMap::new()) })
    }

    pub fn set(&self, faults: BTreeMap<Peer, LinkFaults>) {
        self.faults.send_if_different(faults);
    }

    pub fn to(self: &Arc<Self>, peer: Peer) -> Link {
        Link { links: self.clone(), peer }
    }
}

impl Link {
    /// Waits for one round trip.
    pub async fn wait_for_handshake(&self) {
        if self.has_faults() {
            self.wait_for_arrival(Instant::now(), |faults| faults.is_outbound_cut).await;
            self.wait_for_arrival(Instant::now(), |faults| faults.is_inbound_cut).await;
        }
    }

    pub fn wrap_reader(&self, reader: SocketReader) -> SocketReader {
        Box::new(FaultyReader { link: self.clone(), reader, carrier: None })
    }

    pub fn wrap_writer(&self, writer: Box<dyn SocketWriter>) -> Box<dyn SocketWriter> {
        Box::new(FaultyWriter { link: self.clone(), socket: Some(writer), queue: None })
    }

    fn has_faults(&self) -> bool {
        self.links.faults.borrow().contains_key(&self.peer)
    }

    /// Waits until the link's delay has passed since `sent_at`, at a moment when `is_blocked` is false.
    async fn wait_for_arrival(&self, sent_at: Instant, is_blocked: impl Fn(LinkFaults) -> bool) {
        let mut all_faults = self.links.faults.subscribe();
        loop {
            let Some(faults) = all_faults.borrow_and_update().get(&self.peer).copied() else { return };
            let due = sent_at + faults.delay;
            if is_blocked(faults) {
                all_faults.next_change().await;
            } else if due <= Instant::now() || timeout_at(due, all_faults.next_change()).await.is_err() {
                return;
            }
        }
    }
}

impl Direction {
    fn is_cut(self, faults: LinkFaults) -> bool {
        match self {
            Self::Outbound => faults.is_outbound_cut,
            Self::Inbound => faults.is_inbound_cut,
        }
    }
}

/// The data that is in flight in one direction of one connection.
struct InFlight {
    link: Link,
    direction: Direction,
    chunks: mpsc::Receiver<Chunk>,
    /// When the first chunk arrived whose acknowledgement could not get back.
    unacknowledged_since: Option<Instant>,
}

impl InFlight {
    fn new(link: &Link, direction: Direction) -> (mpsc::Sender<Chunk>, Self) {
        let (sender, chunks) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
        (sender, Self { link: link.clone(), direction, chunks, unacknowledged_since: None })
    }

    /// Waits for the next chunk to arrive. Returns `None` when the sender's close does.
    async fn next(&mut self) -> Option<Bytes> {
        let chunk = self.chunks.recv().await;
        let sent_at = chunk.as_ref().map_or_else(Instant::now, |&(sent_at, _)| sent_at);
        let is_any_cut = |faults: LinkFaults| faults.is_outbound_cut || faults.is_inbound_cut;
        let is_stalled = self.unacknowledged_since.is_some_and(|since| since + RETRANSMISSION_TIMEOUT < sent_at);
        let direction = self.direction;
        self.link
            .wait_for_arrival(sent_at, |faults| direction.is_cut(faults) || is_stalled && is_any_cut(faults))
            .await;
        if self.link.links.faults.borrow().get(&self.link.peer).copied().is_some_and(is_any_cut) {
            self.unacknowledged_since.get_or_insert(sent_at);
        } else {
            self.unacknowledged_since = None;
        }
        chunk.map(|(_, bytes)| bytes)
    }
}

struct FaultyReader {
    link: Link,
    /// The socket, or once there is a carrier, the pipe that it fills.
    reader: SocketReader,
    carrier: Option<Task>,
}

impl FaultyReader {
    fn start_carrier(&mut self) {
        let (mut pipe, pipe_reader) = tokio::io::duplex(CHUNK_BYTES);
        let mut socket = std::mem::replace(&mut self.reader, Box::new(pipe_reader));
        let (queue, mut in_flight) = InFlight::new(&self.link, Direction::Inbound);
        let receive = async move {
            let mut buffer = BytesMut::with_capacity(CHUNK_BYTES);
            // An error ends the stream as a close does.
            while socket.read_buf(&mut buffer).await.is_ok_and(|count| count > 0)
                && queue.send((Instant::now(), buffer.split().freeze())).await.is_ok()
            {
                buffer.reserve(CHUNK_BYTES / 16);
            }
        };
        let deliver = async move {
            while let Some(bytes) = in_flight.next().await
                && pipe.write_all(&bytes).await.is_ok()
            {}
        };
        self.carrier = Some(self.link.links.host.spawn(async {
            tokio::join!(receive, deliver);
        }));
    }
}

impl AsyncRead for FaultyReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.carrier.is_none() && self.link.has_faults() {
            self.start_carrier();
        }
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

struct FaultyWriter {
    link: Link,
    /// `None` once a carrier has taken the socket.
    socket: Option<Box<dyn SocketWriter>>,
    queue: Option<mpsc::Sender<Chunk>>,
}

impl FaultyWriter {
    fn start_carrier_if_needed(&mut self) {
        let Some(mut socket) = self.socket.take_if(|_| self.link.has_faults()) else { return };
        let (queue, mut in_flight) = InFlight::new(&self.link, Direction::Outbound);
        self.queue = Some(queue);
        let deliver = async move {
            while let Some(bytes) = in_flight.next().await
                && socket.send(bytes.into()).await.is_ok()
            {}
        };
        // What was sent before a close still arrives, so the carrier outlives this writer.
        self.link.links.host.spawn(deliver).detach();
    }
}

#[async_trait]
impl SocketWriter for FaultyWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        self.start_carrier_if_needed();
        if let Some(socket) = &mut self.socket {
            return socket.send(payload).await;
        }
        let queue = self.queue.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let mut bytes = payload.to_bytes()?;
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(CHUNK_BYTES));
            queue.send((Instant::now(), chunk)).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }

    /// On a link with a fault, the connection ends with an ordinary close, which the carrier holds back as it must.
    fn reset(mut self: Box<Self>) {
        if let Some(socket) = self.socket.take_if(|_| !self.link.has_faults()) {
            socket.reset();
        }
    }
}

impl Drop for FaultyWriter {
    /// The close must cross the link too.
    fn drop(&mut self) {
        self.start_carrier_if_needed();
    }
}
