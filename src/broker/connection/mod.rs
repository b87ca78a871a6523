//! One client's connection.
//!
//! Produce requests are pipelined: later ones are appended while earlier ones wait for the high watermark. Replies
//! keep their order, and any other request waits for all that came before it.

mod account;
mod listener;
mod pipeline;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::{Payload, SocketWriter};
use floodmark_security::{Caller, Entrance, Guest, Refusal, Session};
use floodmark_wire::{Claim, FrameError, FrameReader, Malformed, RequestHead};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use account::Account;
pub use listener::listen;
use pipeline::Pipeline;

use crate::api::{self, Call, RefusedBatches, Serve};
use crate::broker::Broker;
use crate::request_log::LoggedRequest;

/// A client may close its half and still want the reply. A long poll is not kept alive for it past this.
const HALF_CLOSED_GRACE: Duration = Duration::from_secs(10);
/// A smaller request that is being served, or a smaller reply, is not counted against the memory that all share.
const LARGE_BYTES: usize = 64 << 10;

/// Who is at the other end.
pub struct Client {
    /// The name of the listener that it came in on, which decides the addresses that it is given.
    pub listener: Arc<str>,
    pub remote: SocketAddr,
    pub caller: Caller,
    /// Connections are numbered as they are opened.
    pub connection: u64,
}

pub enum Closed {
    /// Nothing that an operator needs to hear of.
    Quietly(String),
    Loudly(String),
}

impl From<Malformed> for Closed {
    fn from(problem: Malformed) -> Self {
        Self::Loudly(problem.to_string())
    }
}

impl From<FrameError> for Closed {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::BadSize { .. } => Self::Loudly(format!("{error} (socket.request.max.bytes)")),
            FrameError::Evicted => Self::Loudly(error.to_string()),
            _ => Self::Quietly(error.to_string()),
        }
    }
}

struct Conversation<'a> {
    broker: &'a Broker,
    client: Client,
    session: Session,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    account: Account,
    /// Nothing is read before this, because a quota was exceeded.
    muted_until: Option<Instant>,
    pipeline: Pipeline,
    refused: RefusedBatches,
}

impl<'a> Conversation<'a> {
    async fn run(broker: &'a Broker, entrance: &Entrance, connection: u64, guest: Guest) {
        let Guest { frames, writer, remote, session, first_frame } = guest;
        let client = Client { listener: entrance.name().clone(), remote, caller: session.caller().clone(), connection };
        let (account, pipeline, refused) = Default::default();
        let mut this = Self { broker, client, session, frames, writer, account, muted_until: None, pipeline, refused };
        let mut is_cut_off = broker.replicas.is_cut_off();
        let serve = async {
            let Err(closed) = this.converse(first_frame).await;
            this.frames.discard();
            // What was accepted before the trouble still gets its answer.
            let _ = this.drain_pipeline().await;
            closed
        };
        // Closing is the one answer that makes every client look for another broker.
        let closed = tokio::select! {
            biased;
            () = is_cut_off.wait_until(|&is_cut_off| is_cut_off) => Closed::Quietly("this broker is cut off".to_owned()),
            closed = serve => closed,
        };
        match closed {
            Closed::Quietly(reason) => tracing::debug!("closed the connection from {remote}: {reason}"),
            Closed::Loudly(reason) => {
                entrance.report(remote, format_args!("{reason} ({})", this.client.caller.principal))
            }
        }
    }

    async fn converse(&mut self, mut frame: Bytes) -> Result<Infallible, Closed> {
        let max_idle = self.broker.config.connections.max_idle;
        // The timer is set again only when it fires, which keeps it off the path of each request.
        let mut idle_check = Box::pin(sleep(max_idle));
        loop {
            let claim = self.frames.take_claim().filter(|_| frame.len() > LARGE_BYTES);
            unless_overdue(claim, pin!(self.serve(frame))).await?;
            let mut last_active = Instant::now();
            frame = loop {
                tokio::select! {
                    biased;
                    replies = self.pipeline.next_replies(), if !self.pipeline.is_empty() => {
                        self.send(replies?).await?;
                        last_active = Instant::now();
                    }
                    frame = next_frame(&mut self.frames, self.muted_until), if self.pipeline.has_room() => break frame?,
                    () = &mut idle_check, if self.pipeline.is_empty() => {
                        if last_active.elapsed() >= max_idle {
                            return Err(Closed::Quietly("it was idle".to_owned()));
                        }
                        idle_check.as_mut().reset(last_active + max_idle);
                    }
                }
            };
        }
    }

    async fn serve(&mut self, mut frame: Bytes) -> Result<(), Closed> {
        if !self.session.passes(&frame) {
            return Box::pin(self.log_in_again(frame)).await;
        }
        let (size, head) = (frame.len(), RequestHead::take(&mut frame)?);
        let entry = LoggedRequest::begin(&self.client, &head, size);
        self.account.begin(self.broker, &self.client.caller, &head.client_id);
        let (serve, timing) = (api::route(&head)?, self.broker.inspector.requests.begin(head.api_key));
        match serve {
            Serve::Produce => {
                let call = Call { broker: self.broker, client: &self.client, account: &self.account, head };
                let reply = self.account.timed(api::produce(call, frame, &mut self.refused)).await?;
                self.muted_until = self.account.muted_until();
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
                if size > LARGE_BYTES || !api::replies_in_kind(&head) {
                    self.broker.reply_memory.until_within_limit().await;
                }
                let call = Call { broker: self.broker, client: &self.client, account: &self.account, head };
                let abandoned = self.frames.closed().then(|()| sleep(HALF_CLOSED_GRACE));
                let reply = tokio::select! {
                    biased;
                    reply = self.account.timed(serve(call, frame)) => reply?,
                    () = abandoned => return Err(FrameError::Closed.into()),
                };
                drop(timing);
                self.muted_until = self.account.muted_until();
                self.send(reply).await
            }
        }
    }

    async fn log_in_again(&mut self, frame: Bytes) -> Result<(), Closed> {
        self.drain_pipeline().await?;
        let access = self.broker.replicas.image().access.clone();
        match self.session.answer(frame, &access).await {
            Ok(reply) => self.send(reply).await,
            Err(Refusal { reason, reply }) => self.send(reply).await.and(Err(Closed::Loudly(reason))),
        }
    }

    async fn drain_pipeline(&mut self) -> Result<(), Closed> {
        while !self.pipeline.is_empty() {
            let replies = self.pipeline.next_replies().await?;
            self.send(replies).await?;
        }
        Ok(())
    }

    /// A client that has stopped reading must not hold files and buffers for ever.
    async fn send(&mut self, replies: Payload) -> Result<(), Closed> {
        let (bytes, Broker { reply_memory, config, .. }) = (replies.memory_bytes(), self.broker);
        let claim = (bytes > LARGE_BYTES).then(|| reply_memory.charge(bytes));
        // Half a reply can be followed by no other, also if this is cancelled.
        let owed = std::mem::take(&mut self.pipeline);
        let send = timeout(config.connections.max_idle, self.writer.send(replies));
        let send = async {
            tokio::select! {
                biased;
                sent = send => sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(FrameError::Io),
                () = self.frames.overdue() => Err(FrameError::Evicted),
            }
        };
        let send = send.map(|sent| Ok(sent?));
        unless_overdue(claim, pin!(send)).await.map(|()| self.pipeline = owed)
    }
}

async fn next_frame(frames: &mut FrameReader, muted_until: Option<Instant>) -> Result<Bytes, FrameError> {
    if let Some(end) = muted_until {
        sleep_until(end).await;
    }
    frames.next().await
}

/// Holds `claim` for as long as `work` lasts, and gives up if others need the memory and it has been long.
async fn unless_overdue(
    claim: Option<Claim>,
    work: Pin<&mut impl Future<Output = Result<(), Closed>>>,
) -> Result<(), Closed> {
    let Some(claim) = claim else { return work.await };
    tokio::select! {
        biased;
        done = work => done,
        () = claim.overdue() => Err(FrameError::Evicted.into()),
    }
}
