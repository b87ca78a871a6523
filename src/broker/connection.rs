//! One client's connection.
//!
//! Produce requests are pipelined: later ones are appended while earlier ones wait for the high watermark. Replies
//! keep their order, and any other request waits for all that came before it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::{Listener, Payload, Socket, Task};
use floodmark_peer::{Connection, Lane, PeerError, is_hello};
use floodmark_wire::{FrameError, FrameReader, Malformed, RequestHead};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use crate::api::{self, Call, PendingReply, RefusedBatches, Serve};
use crate::broker::Broker;
use crate::request_log::LoggedRequest;

/// No more is read from a connection while this much of its Produce requests is unanswered.
const MAX_PIPELINED_BYTES: usize = 8 << 20;
/// Each request counts for at least this much.
const MIN_REQUEST_BYTES: usize = 8 << 10;
/// A client may close its half and still want the reply. A long poll is not kept alive for it past this.
const HALF_CLOSED_GRACE: Duration = Duration::from_secs(10);

/// Who is at the other end.
pub struct Client {
    /// The name of the listener that it came in on, which decides the addresses that it is given.
    pub listener: Arc<str>,
    pub remote: SocketAddr,
    pub principal: &'static str,
    /// Connections are numbered as they are opened.
    pub connection: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Closed {
    /// Nothing that an operator needs to hear of.
    #[error("{0}")]
    Quietly(String),
    #[error(transparent)]
    BadRequest(#[from] Malformed),
}

impl From<FrameError> for Closed {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::BadSize { .. } => Malformed::new(format!("{error} (socket.request.max.bytes)")).into(),
            _ => Self::Quietly(error.to_string()),
        }
    }
}

pub fn listen(broker: &Arc<Broker>, name: &str, listener: Box<dyn Listener>) -> Task {
    let (host, shared, name) = (broker.host.clone(), broker.clone(), Arc::<str>::from(name));
    let serve = move |socket: Socket| {
        let connection = shared.connections.fetch_add(1, Ordering::Relaxed);
        let client = Client { listener: name.clone(), remote: socket.remote, principal: "User:ANONYMOUS", connection };
        let connection = Connection {
            frames: FrameReader::new(socket.reader, shared.config.max_request_bytes),
            writer: socket.writer,
        };
        Conversation {
            broker: shared.clone(),
            client,
            connection,
            pipeline: Pipeline::default(),
            refused: RefusedBatches::default(),
        }
        .run()
    };
    broker.host.spawn(async move { host.serve(listener, serve).await })
}

struct Conversation {
    broker: Arc<Broker>,
    client: Client,
    connection: Connection,
    pipeline: Pipeline,
    refused: RefusedBatches,
}

impl Conversation {
    async fn run(mut self) {
        let (broker, Client { remote, principal, .. }) = (self.broker.clone(), &self.client);
        let (remote, principal) = (*remote, *principal);
        let closed = match tokio::time::timeout(broker.config.max_connection_idle, self.connection.frames.next()).await
        {
            Ok(Ok(first)) if is_hello(&first) => {
                let Err(error) = self.serve_peer(&first).await;
                Closed::Quietly(error.to_string())
            }
            Ok(Ok(first)) => {
                let mut is_cut_off = broker.replicas.is_cut_off();
                let serve = async {
                    let Err(closed) = self.serve_client(first).await;
                    // What was accepted before the trouble still gets its answer.
                    let _ = self.drain_pipeline().await;
                    closed
                };
                // Closing is the one answer that makes every client look for another broker.
                tokio::select! {
                    biased;
                    () = is_cut_off.wait_until(|&is_cut_off| is_cut_off) => Closed::Quietly("this broker is cut off".to_owned()),
                    closed = serve => closed,
                }
            }
            Ok(Err(error)) => error.into(),
            Err(_) => Closed::Quietly("it never spoke".to_owned()),
        };
        match closed {
            Closed::Quietly(reason) => tracing::debug!("closed the connection from {remote}: {reason}"),
            Closed::BadRequest(problem) => {
                broker.warn(format_args!("closed the connection from {remote} ({principal}): {problem}"))
            }
        }
    }

    async fn serve_peer(mut self, hello: &[u8]) -> Result<Infallible, PeerError> {
        let is_for_brokers = *self.client.listener == self.broker.config.listeners.inter_broker;
        let lanes: &[Lane] = if is_for_brokers { &[Lane::Replication, Lane::Transactions] } else { &[] };
        match self.broker.peers.accept(&mut self.connection, hello, lanes).await? {
            Lane::Transactions => self.broker.serve_errands(self.connection).await,
            _ => self.broker.replicas.serve_follower(self.connection).await,
        }
    }

    async fn serve_client(&mut self, first: Bytes) -> Result<Infallible, Closed> {
        let max_idle = self.broker.config.max_connection_idle;
        self.serve(first).await?;
        // The timer is set again only when it fires, which keeps it off the path of each request.
        let (mut last_active, mut idle_check) = (Instant::now(), Box::pin(sleep(max_idle)));
        loop {
            tokio::select! {
                biased;
                replies = self.pipeline.next_replies(), if !self.pipeline.is_empty() => self.send(replies?).await?,
                frame = self.connection.frames.next(), if self.pipeline.bytes < MAX_PIPELINED_BYTES => self.serve(frame?).await?,
                () = &mut idle_check, if self.pipeline.is_empty() => {
                    if last_active.elapsed() >= max_idle {
                        return Err(Closed::Quietly("it was idle".to_owned()));
                    }
                    idle_check.as_mut().reset(last_active + max_idle);
                    continue;
                }
            }
            last_active = Instant::now();
        }
    }

    async fn serve(&mut self, mut frame: Bytes) -> Result<(), Closed> {
        let (size, head) = (frame.len(), RequestHead::take(&mut frame)?);
        let entry = LoggedRequest::begin(&self.client, &head, size);
        match api::route(&head)? {
            Serve::Produce => {
                let call = Call { broker: &self.broker, client: &self.client, head };
                if let Some(mut reply) = api::produce(call, frame, &mut self.refused).await? {
                    if entry.is_some() {
                        reply = reply.inspect(|_| drop(entry)).boxed();
                    }
                    self.pipeline.push(reply, size.max(MIN_REQUEST_BYTES));
                }
                Ok(())
            }
            Serve::InTurn(serve) => {
                self.drain_pipeline().await?;
                let abandoned = self.connection.frames.closed().then(|()| sleep(HALF_CLOSED_GRACE));
                let reply = tokio::select! {
                    biased;
                    reply = serve(Call { broker: &self.broker, client: &self.client, head }, frame) => reply?,
                    () = abandoned => return Err(FrameError::Closed.into()),
                };
                self.send(reply).await
            }
        }
    }

    async fn drain_pipeline(&mut self) -> Result<(), Closed> {
        while !self.pipeline.is_empty() {
            let replies = self.pipeline.next_replies().await?;
            self.send(replies).await?;
        }
        Ok(())
    }

    async fn send(&mut self, replies: Payload) -> Result<(), Closed> {
        // A client that has stopped reading must not hold files and buffers for ever.
        let sent =
            tokio::time::timeout(self.broker.config.max_connection_idle, self.connection.writer.send(replies)).await;
        sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            self.pipeline = Pipeline::default();
            Closed::Quietly(error.to_string())
        })
    }
}

/// The replies that are owed, in order.
#[derive(Default)]
struct Pipeline {
    replies: VecDeque<(PendingReply<'static>, usize)>,
    bytes: usize,
}

impl Pipeline {
    fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    fn push(&mut self, reply: PendingReply<'static>, bytes: usize) {
        self.bytes += bytes;
        self.replies.push_back((reply, bytes));
    }

    /// Waits for the first reply, and adds those behind it that are ready too. Nothing is lost if this is cancelled.
    async fn next_replies(&mut self) -> Result<Payload, Malformed> {
        let mut ready = Payload::default();
        while let Some((reply, bytes)) = self.replies.front_mut() {
            let Some(reply) = (if ready.is_empty() { Some(reply.await) } else { reply.now_or_never() }) else { break };
            self.bytes -= *bytes;
            self.replies.pop_front();
            ready.append(reply?);
        }
        Ok(ready)
    }
}
