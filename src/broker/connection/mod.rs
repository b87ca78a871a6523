//! One client's connection.
//!
//! Produce requests are pipelined: later ones are appended while earlier ones wait for the high watermark. Replies
//! keep their order, and any other request waits for all that came before it.

mod listener;
mod pipeline;
mod quota_tracker;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::{Payload, SocketWriter};
use floodmark_security::{AuthSession, AuthenticatedConnection, Caller, ConnectionRefusal, SecureListener};
use floodmark_wire::{FrameError, FrameReader, Malformed, MemoryReservation, RequestHead};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use listener::listen;
use pipeline::ProducePipeline;
pub use quota_tracker::ClientQuotaTracker;

use crate::api::{self, RefusedBatches, RequestContext, Serve};
use crate::broker::Broker;
use crate::request_log::LoggedRequest;

/// A client may close its half and still want the reply. A long poll is not kept alive for it past this.
const HALF_CLOSED_GRACE: Duration = Duration::from_secs(10);
/// A smaller request that is being served, or a smaller reply, is not counted against the memory that all share.
const LARGE_MESSAGE_BYTES: usize = 64 << 10;

/// Who is at the other end.
pub struct ClientInfo {
    /// The name of the listener that it came in on, which decides the addresses that it is given.
    pub listener: Arc<str>,
    pub remote: SocketAddr,
    pub caller: Caller,
    /// Connections are numbered as they are opened.
    pub connection_number: u64,
}

pub enum CloseReason {
    /// Nothing that an operator needs to hear of.
    Routine(String),
    Reported(String),
}

impl From<Malformed> for CloseReason {
    fn from(problem: Malformed) -> Self {
        Self::Reported(problem.to_string())
    }
}

impl From<FrameError> for CloseReason {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::BadSize { .. } => Self::Reported(format!("{error} (socket.request.max.bytes)")),
            FrameError::Evicted => Self::Reported(error.to_string()),
            _ => Self::Routine(error.to_string()),
        }
    }
}

struct ClientConnection<'a> {
    broker: &'a Broker,
    client: ClientInfo,
    auth_session: AuthSession,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    quotas: ClientQuotaTracker,
    /// Nothing is read before this, because a quota was exceeded.
    muted_until: Option<Instant>,
    pipeline: ProducePipeline,
    refused: RefusedBatches,
}

impl<'a> ClientConnection<'a> {
    async fn run(broker: &'a Broker, entrance: &SecureListener, connection: u64, guest: AuthenticatedConnection) {
        let AuthenticatedConnection { frames, writer, remote, session, first_frame } = guest;
        let client = ClientInfo {
            listener: entrance.name().clone(),
            remote,
            caller: session.caller().clone(),
            connection_number: connection,
        };
        let (account, pipeline, refused) = Default::default();
        let mut this = Self {
            broker,
            client,
            auth_session: session,
            frames,
            writer,
            quotas: account,
            muted_until: None,
            pipeline,
            refused,
        };
        let mut is_cut_off = broker.replicas.watch_isolation();
        let serve = async {
            let Err(closed) = this.serve_requests(first_frame).await;
            this.frames.discard_partial_frame();
            // What was accepted before the trouble still gets its answer.
            let _ = this.drain_pipeline().await;
            closed
        };
        // Closing is the one answer that makes every client look for another broker.
        let closed = tokio::select! {
            biased;
            () = is_cut_off.wait_until(|&is_cut_off| is_cut_off) => CloseReason::Routine("this broker is cut off".to_owned()),
            closed = serve => closed,
        };
        match closed {
            CloseReason::Routine(reason) => tracing::debug!("closed the connection from {remote}: {reason}"),
            CloseReason::Reported(reason) => {
                entrance.log_closed_connection(remote, format_args!("{reason} ({})", this.client.caller.principal))
            }
        }
    }

    async fn serve_requests(&mut self, mut frame: Bytes) -> Result<Infallible, CloseReason> {
        let max_idle = self.broker.config.connections.max_idle;
        // The timer is set again only when it fires, which keeps it off the path of each request.
        let mut idle_check = Box::pin(sleep(max_idle));
        loop {
            let claim = self.frames.take_reservation().filter(|_| frame.len() > LARGE_MESSAGE_BYTES);
            run_unless_evicted(claim, pin!(self.serve_request(frame))).await?;
            let mut last_active = Instant::now();
            frame = loop {
                tokio::select! {
                    biased;
                    replies = self.pipeline.next_responses(), if !self.pipeline.is_empty() => {
                        self.send(replies?).await?;
                        last_active = Instant::now();
                    }
                    frame = next_frame(&mut self.frames, self.muted_until), if self.pipeline.has_capacity() => break frame?,
                    () = &mut idle_check, if self.pipeline.is_empty() => {
                        if last_active.elapsed() >= max_idle {
                            return Err(CloseReason::Routine("it was idle".to_owned()));
                        }
                        idle_check.as_mut().reset(last_active + max_idle);
                    }
                }
            };
        }
    }

    async fn serve_request(&mut self, mut frame: Bytes) -> Result<(), CloseReason> {
        if !self.auth_session.may_serve(&frame) {
            return Box::pin(self.reauthenticate(frame)).await;
        }
        let (size, head) = (frame.len(), RequestHead::take(&mut frame)?);
        let entry = LoggedRequest::begin(&self.client, &head, size);
        self.quotas.begin_request(self.broker, &self.client.caller, &head.client_id);
        let (serve, timing) = (api::route(&head)?, self.broker.inspector.request_metrics.start_timer(head.api_key));
        match serve {
            Serve::Produce => {
                let call =
                    RequestContext { broker: self.broker, client: &self.client, quotas: &self.quotas, header: head };
                let reply = self.quotas.charge_request_time(api::produce(call, frame, &mut self.refused)).await?;
                self.muted_until = self.quotas.muted_until();
                if let Some(mut reply) = reply {
                    if entry.is_some() {
                        reply = reply.inspect(|_| drop(entry)).boxed();
                    }
                    self.pipeline.push(reply, size, timing);
                }
                Ok(())
            }
            Serve::InTurn(serve) => {
                self.drain_pipeline().await?;
                if size > LARGE_MESSAGE_BYTES || !api::has_small_response(&head) {
                    self.broker.response_memory.wait_until_within_limit().await;
                }
                let call =
                    RequestContext { broker: self.broker, client: &self.client, quotas: &self.quotas, header: head };
                let abandoned = self.frames.closed().then(|()| sleep(HALF_CLOSED_GRACE));
                let reply = tokio::select! {
                    biased;
                    reply = self.quotas.charge_request_time(serve(call, frame)) => reply?,
                    () = abandoned => return Err(FrameError::Closed.into()),
                };
                drop(timing);
                self.muted_until = self.quotas.muted_until();
                self.send(reply).await
            }
        }
    }

    async fn reauthenticate(&mut self, frame: Bytes) -> Result<(), CloseReason> {
        self.drain_pipeline().await?;
        let access = self.broker.replicas.image().access.clone();
        match self.auth_session.handle_auth_frame(frame, &access).await {
            Ok(reply) => self.send(reply).await,
            Err(ConnectionRefusal { reason, response: reply }) => {
                self.send(reply).await.and(Err(CloseReason::Reported(reason)))
            }
        }
    }

    async fn drain_pipeline(&mut self) -> Result<(), CloseReason> {
        while !self.pipeline.is_empty() {
            let replies = self.pipeline.next_responses().await?;
            self.send(replies).await?;
        }
        Ok(())
    }

    /// A client that has stopped reading must not hold files and buffers for ever.
    async fn send(&mut self, replies: Payload) -> Result<(), CloseReason> {
        let (bytes, Broker { response_memory: reply_memory, config, .. }) = (replies.memory_bytes(), self.broker);
        let claim = (bytes > LARGE_MESSAGE_BYTES).then(|| reply_memory.reserve_now(bytes));
        // Half a reply can be followed by no other, also if this is cancelled.
        let owed = std::mem::take(&mut self.pipeline);
        let send = timeout(config.connections.max_idle, self.writer.send(replies));
        let send = async {
            tokio::select! {
                biased;
                sent = send => sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(FrameError::Io),
                () = self.frames.wait_until_overdue() => Err(FrameError::Evicted),
            }
        };
        let send = send.map(|sent| Ok(sent?));
        run_unless_evicted(claim, pin!(send)).await.map(|()| self.pipeline = owed)
    }
}

async fn next_frame(frames: &mut FrameReader, muted_until: Option<Instant>) -> Result<Bytes, FrameError> {
    if let Some(end) = muted_until {
        sleep_until(end).await;
    }
    frames.next().await
}

/// Holds `claim` for as long as `work` lasts, and gives up if others need the memory and it has been long.
async fn run_unless_evicted(
    claim: Option<MemoryReservation>,
    work: Pin<&mut impl Future<Output = Result<(), CloseReason>>>,
) -> Result<(), CloseReason> {
    let Some(claim) = claim else { return work.await };
    tokio::select! {
        biased;
        done = work => done,
        () = claim.wait_until_overdue() => Err(FrameError::Evicted.into()),
    }
}
