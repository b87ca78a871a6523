//! Serves one Kafka client's connection.
//!
//! Produce requests are pipelined: later ones are appended while earlier ones wait for the high watermark. Responses
//! keep their order, and any other request waits for all the requests before it.

mod faults;
mod listener;
mod metering;
mod offset_resets;
mod pipeline;
mod quota_tracker;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::{Payload, SocketWriter};
use floodmark_inspection::{ClientMeter, ClientSoftware, Usage};
use floodmark_peer::{AuthenticatedConnection, SecureListener};
use floodmark_security::{AuthSession, Caller, ConnectionRefusal};
use floodmark_share::SessionOwner;
use floodmark_wire::{FrameError, FrameReader, Malformed, MemoryReservation, RequestHead};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use kafka_protocol::messages::ApiKey;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use listener::{ListenerRole, listen};
use metering::Metering;
use offset_resets::OffsetResetDetector;
use pipeline::ProducePipeline;
pub use quota_tracker::ClientQuotaTracker;

use crate::api::{self, AdminContext, Dispatch, RefusedBatches};
use crate::broker::Broker;
use crate::fault_hooks::{InjectedError, has_error_only_in_topics};
use crate::request_log::LoggedRequest;
use crate::server::Server;
use crate::service::{InjectedErrorScope, Service};

/// How long a request is still served after the client has closed its sending side. Such a client may still want the
/// response, but a long poll is not kept alive for it.
const HALF_CLOSED_GRACE: Duration = Duration::from_secs(10);
/// A request that is being served, or a response, counts against the broker's shared memory budgets only if it is
/// larger than this.
const LARGE_MESSAGE_BYTES: usize = 64 << 10;

/// Who is at the other end of a connection.
pub struct ClientInfo {
    /// The name of the listener that the client connected to. It decides which broker addresses the client is given.
    pub listener: Arc<str>,
    pub remote: SocketAddr,
    pub caller: Caller,
    /// Connections are numbered in the order in which they were opened.
    pub connection_number: u64,
    pub offset_resets: Mutex<OffsetResetDetector>,
    /// What the client has called itself first.
    pub software: OnceLock<ClientSoftware>,
    /// Set once the client has opened a share session, which then ends with the connection.
    pub share_sessions: OnceLock<SessionOwner>,
}

/// Why a connection is being closed.
pub enum CloseReason {
    /// A normal event, which is logged only at DEBUG.
    Routine(String),
    /// A problem that an operator should see in the log.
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

/// The state of one client's connection.
struct ClientConnection<'a> {
    server: &'a Server,
    /// `None` on a controller listener.
    broker: Option<&'a Broker>,
    listener: &'a SecureListener,
    client: ClientInfo,
    auth_session: AuthSession,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    quotas: ClientQuotaTracker,
    metering: Metering,
    /// No request is read before this time, because the client exceeded a quota.
    muted_until: Option<Instant>,
    pipeline: ProducePipeline,
    refused: RefusedBatches,
}

impl<'a> ClientConnection<'a> {
    /// Serves the connection until it closes, and logs why it did.
    async fn run(
        server: &'a Server,
        broker: Option<&'a Broker>,
        secure_listener: &'a SecureListener,
        connection_number: u64,
        connection: AuthenticatedConnection,
        software_before_login: Option<ClientSoftware>,
    ) {
        let AuthenticatedConnection { frames, writer, remote, session, first_frame } = connection;
        let client = ClientInfo {
            listener: secure_listener.name().clone(),
            remote,
            caller: session.caller().clone(),
            connection_number,
            offset_resets: Mutex::default(),
            software: software_before_login.clone().map(OnceLock::from).unwrap_or_default(),
            share_sessions: OnceLock::new(),
        };
        let mut this = Self {
            server,
            broker,
            listener: secure_listener,
            client,
            auth_session: session,
            frames,
            writer,
            quotas: ClientQuotaTracker::default(),
            metering: Metering::new(software_before_login),
            muted_until: None,
            pipeline: ProducePipeline::default(),
            refused: RefusedBatches::default(),
        };
        let mut isolation = broker.map(|broker| broker.replicas.watch_isolation());
        let isolated = isolation.as_mut().map(|isolation| isolation.wait_until(|&is_isolated| is_isolated));
        let serve = async {
            let Err(close_reason) = this.serve_requests(first_frame).await;
            this.frames.discard_partial_frame();
            // Produce requests that were already accepted still get their responses. An error in sending them is
            // dropped, because the connection is closing anyway and the first reason is the one to log.
            let _ = this.drain_pipeline().await;
            close_reason
        };
        // An isolated broker closes its connections, since that is the only signal that makes every client look for
        // another broker. It resets them, because franz-go takes an orderly close before the first response for a sign
        // of wrong security settings, and fails the records instead of retrying.
        let close_reason = tokio::select! {
            biased;
            Some(()) = OptionFuture::from(isolated) => {
                this.writer.reset();
                CloseReason::Routine("this broker is isolated".to_owned())
            }
            close_reason = serve => close_reason,
        };
        match close_reason {
            CloseReason::Routine(reason) => tracing::debug!("closed the connection from {remote}: {reason}"),
            CloseReason::Reported(reason) => secure_listener
                .log_closed_connection(remote, format_args!("{reason} ({})", this.client.caller.principal)),
        }
    }

    /// Serves `frame`, then each later request. Between requests it sends the Produce responses that become ready.
    async fn serve_requests(&mut self, mut frame: Bytes) -> Result<Infallible, CloseReason> {
        let max_idle = self.server.config.connections.max_idle;
        // The idle timer is reset only when it fires, so that a request does not pay for resetting it.
        let mut idle_check = Box::pin(sleep(max_idle));
        loop {
            let reservation = self.frames.take_reservation().filter(|_| frame.len() > LARGE_MESSAGE_BYTES);
            run_unless_evicted(reservation, pin!(self.serve_request(frame))).await?;
            let mut last_active = Instant::now();
            frame = loop {
                tokio::select! {
                    biased;
                    responses = self.pipeline.next_responses(), if !self.pipeline.is_empty() => {
                        self.send(responses?).await?;
                        last_active = Instant::now();
                    }
                    frame = next_frame(&mut self.frames, self.muted_until), if self.pipeline.has_capacity() => {
                        break frame?;
                    }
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

    /// Serves one request. A Produce request's response is left in the pipeline; any other is sent before this returns.
    async fn serve_request(&mut self, mut frame: Bytes) -> Result<(), CloseReason> {
        if !self.auth_session.may_serve(&frame) {
            return Box::pin(self.reauthenticate(frame)).await;
        }
        let size = frame.len();
        let header = RequestHead::take(&mut frame)?;
        match self.broker.and_then(|broker| Some((broker, broker.fault_hooks.as_deref()?))) {
            None => self.dispatch(header, frame, size, None).await,
            Some((broker, hooks)) => Box::pin(self.dispatch_with_faults(broker, hooks, header, frame, size)).await,
        }
    }

    /// Passes a request to its handler. `size` is that of the whole request, with its header.
    async fn dispatch(
        &mut self,
        header: RequestHead,
        body: Bytes,
        size: usize,
        injected_error: Option<&InjectedError>,
    ) -> Result<(), CloseReason> {
        let log_entry = LoggedRequest::begin(&self.client, &header, size);
        let inspector = &self.server.inspector;
        self.quotas.begin_request(self.server, &self.client.caller, &header.client_id);
        let meter = self.metering.begin_request(&inspector.clients, &self.client.caller, &header.client_id);
        meter.record(Usage { requests: 1.0, bytes_in: size as f64, ..Usage::default() });
        let dispatch = api::route(&header)?;
        let timer = inspector.request_metrics.start_timer(header.api_key);
        if !matches!(dispatch, Dispatch::Produce) {
            self.drain_pipeline().await?;
            if size > LARGE_MESSAGE_BYTES || !api::has_small_response(&header) {
                self.server.response_memory.wait_until_within_limit().await;
            }
        }
        let injected_error = injected_error
            .map(|error| InjectedErrorScope { error, is_only_for_topics: has_error_only_in_topics(header.api_key) });
        let service = Service {
            server: self.server,
            caller: &self.client.caller,
            client_id: &header.client_id,
            has_logged_in_with_token: self.auth_session.has_logged_in_with_token(),
            injected_error,
        };
        let context = AdminContext {
            broker: (),
            service,
            client: &self.client,
            quotas: &self.quotas,
            meter: &meter,
            header: &header,
        };
        let response = match (dispatch, self.broker) {
            (Dispatch::Produce, Some(broker)) => {
                let produce = api::produce(context.with_broker(broker), body, &mut self.refused);
                let response = self.quotas.charge_request_time(produce).await?;
                self.apply_throttle(&meter);
                if let Some(mut response) = response {
                    if log_entry.is_some() {
                        // Dropping the entry writes its log line, which should include the wait for the commit.
                        response = response.inspect(|_| drop(log_entry)).boxed();
                    }
                    self.pipeline.push(response, size, timer);
                }
                return Ok(());
            }
            (Dispatch::Broker(serve), Some(broker)) => serve(context.with_broker(broker), body),
            (Dispatch::Admin(serve), _) => serve(context, body),
            (_, None) => {
                let problem = format!("API {} needs a broker, and this is a controller's listener", header.api_key);
                return Err(CloseReason::Reported(problem));
            }
        };
        // A share consumer that can no longer acknowledge anything must neither keep its records nor acquire more.
        let grace = if header.api_key == ApiKey::ShareFetch as i16 { Duration::ZERO } else { HALF_CLOSED_GRACE };
        let abandoned = self.frames.closed().then(|()| sleep(grace));
        let response = tokio::select! {
            biased;
            response = self.quotas.charge_request_time(response) => response?,
            () = abandoned => return Err(FrameError::Closed.into()),
        };
        drop(timer);
        self.apply_throttle(&meter);
        self.send(response).await
    }

    /// Stops reading requests for as long as the current request is throttled.
    fn apply_throttle(&mut self, meter: &ClientMeter) {
        self.muted_until = self.quotas.muted_until();
        if self.muted_until.is_some() {
            meter.record(Usage { throttled_seconds: self.quotas.throttle_seconds(), ..Usage::default() });
        }
    }

    /// Handles a SASL frame on a connection that has already authenticated once (KIP-368).
    async fn reauthenticate(&mut self, frame: Bytes) -> Result<(), CloseReason> {
        self.drain_pipeline().await?;
        let access = self.server.image().access.clone();
        self.auth_session.use_authenticator(self.listener.authenticator());
        match self.auth_session.handle_auth_frame(frame, &access).await {
            Ok(response) => self.send(response).await,
            Err(ConnectionRefusal { reason, response }) => {
                self.send(response).await?;
                Err(CloseReason::Reported(reason))
            }
        }
    }

    /// Waits for every pending Produce response, and sends it.
    async fn drain_pipeline(&mut self) -> Result<(), CloseReason> {
        while !self.pipeline.is_empty() {
            let responses = self.pipeline.next_responses().await?;
            self.send(responses).await?;
        }
        Ok(())
    }

    /// Writes responses to the socket. It gives up after the idle timeout, or sooner if others need the memory, so that
    /// a client that has stopped reading cannot hold files and buffers for ever.
    async fn send(&mut self, responses: Payload) -> Result<(), CloseReason> {
        self.metering.record_response(responses.len());
        let bytes = responses.memory_bytes();
        let Server { response_memory, config, .. } = self.server;
        let reservation = (bytes > LARGE_MESSAGE_BYTES).then(|| response_memory.reserve_now(bytes));
        // Nothing may be written after half a response. So the pipeline is taken out, and put back only once the write
        // has completed: after a failure or a cancellation there is nothing left to send.
        let pipeline = std::mem::take(&mut self.pipeline);
        let send = timeout(config.connections.max_idle, self.writer.send(responses));
        let send = async {
            tokio::select! {
                biased;
                sent = send => sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(FrameError::Io),
                () = self.frames.wait_until_overdue() => Err(FrameError::Evicted),
            }
        };
        let send = send.map(|sent| Ok(sent?));
        run_unless_evicted(reservation, pin!(send)).await?;
        self.pipeline = pipeline;
        Ok(())
    }
}

async fn next_frame(frames: &mut FrameReader, muted_until: Option<Instant>) -> Result<Bytes, FrameError> {
    if let Some(end) = muted_until {
        sleep_until(end).await;
    }
    frames.next().await
}

/// Holds `reservation` while `work` runs. Gives up if the memory has been held for too long while others need it.
async fn run_unless_evicted(
    reservation: Option<MemoryReservation>,
    work: Pin<&mut impl Future<Output = Result<(), CloseReason>>>,
) -> Result<(), CloseReason> {
    let Some(reservation) = reservation else { return work.await };
    tokio::select! {
        biased;
        done = work => done,
        () = reservation.wait_until_overdue() => Err(FrameError::Evicted.into()),
    }
}
