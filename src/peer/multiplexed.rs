//! Many concurrent requests over one connection between nodes.
//!
//! Each request carries a correlation id, and its response is sent as soon as it is ready, in any order. Requests or
//! responses that are ready together share a frame.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{Address, Host, Task};
use floodmark_wire::native;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use crate::{Channel, PeerConnection, PeerError, Peers, message_frame};

const MAX_REQUESTS_PER_FRAME: usize = 256;
/// The server stops reading from a connection while this many of its requests are unanswered.
const MAX_IN_FLIGHT_REQUESTS: usize = 1 << 16;

/// A request, and where to deliver its response.
type QueuedRequest<Q, A> = (Q, oneshot::Sender<A>);

/// Sends requests of type `Q` and receives responses of type `A`, with one connection to each node that it has called.
pub struct MultiplexedClient<Q, A> {
    /// The connections run on this host's plane.
    host: Host,
    peers: Arc<Peers>,
    channel: Channel,
    /// A connection is closed if connecting, or any response on it, takes longer than this.
    response_timeout: Duration,
    connections: Mutex<BTreeMap<Address, MultiplexedConnection<Q, A>>>,
}

/// The queue of requests for one node, and the task that owns the socket.
struct MultiplexedConnection<Q, A> {
    requests: mpsc::UnboundedSender<QueuedRequest<Q, A>>,
    _task: Task,
}

impl<Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static> MultiplexedClient<Q, A> {
    pub fn new(host: Host, peers: Arc<Peers>, channel: Channel, response_timeout: Duration) -> Self {
        Self { host, peers, channel, response_timeout, connections: Mutex::default() }
    }

    /// Sends a request and waits for its response. Returns `None` if the connection fails, in which case the request
    /// may have been executed, or may still be.
    pub async fn call(&self, address: &Address, request: Q) -> Option<A> {
        let (response_sender, response) = oneshot::channel();
        {
            let mut connections = self.connections.lock();
            if connections.get(address).is_none_or(|connection| connection.requests.is_closed()) {
                connections.insert(address.clone(), self.open_connection(address.clone()));
            }
            connections.get(address)?.requests.send((request, response_sender)).ok()?;
        }
        response.await.ok()
    }

    fn open_connection(&self, address: Address) -> MultiplexedConnection<Q, A> {
        let peers = self.peers.clone();
        let channel = self.channel;
        let response_timeout = self.response_timeout;
        let (request_sender, requests) = mpsc::unbounded_channel();
        let run = async move {
            let result = match peers.connect_within(&address, channel, response_timeout).await {
                Ok(connection) => run_connection(connection, requests, response_timeout).await,
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                tracing::debug!("the {channel:?} connection to {address} has ended: {error}");
            }
        };
        MultiplexedConnection { requests: request_sender, _task: self.host.spawn(run) }
    }
}

/// Sends queued requests and delivers their responses, until the connection fails or a response times out.
async fn run_connection<Q: Serialize, A: DeserializeOwned>(
    PeerConnection { mut frames, mut writer }: PeerConnection,
    mut requests: mpsc::UnboundedReceiver<QueuedRequest<Q, A>>,
    response_timeout: Duration,
) -> Result<(), PeerError> {
    // By correlation id, and so oldest first.
    let in_flight = Mutex::new(BTreeMap::<u64, (Instant, oneshot::Sender<A>)>::new());
    let send = async {
        let mut queued = Vec::new();
        let mut correlation_ids = 0..;
        while requests.recv_many(&mut queued, MAX_REQUESTS_PER_FRAME).await > 0 {
            let mut batch = Vec::with_capacity(queued.len());
            for ((request, response_sender), correlation_id) in queued.drain(..).zip(&mut correlation_ids) {
                in_flight.lock().insert(correlation_id, (Instant::now(), response_sender));
                batch.push((correlation_id, request));
            }
            let frame = message_frame(&batch).finish();
            drop(batch);
            writer.send(frame).await?;
        }
        Ok(())
    };
    let receive = async {
        loop {
            let frame = frames.next().await?;
            for (correlation_id, response) in native::decode::<Vec<(u64, A)>>(&frame)? {
                if let Some((_, response_sender)) = in_flight.lock().remove(&correlation_id) {
                    // Sending fails only if the caller has stopped waiting.
                    let _ = response_sender.send(response);
                }
            }
        }
    };
    let time_out = async {
        while in_flight.lock().first_key_value().is_none_or(|(_, (oldest, _))| oldest.elapsed() < response_timeout) {
            sleep(response_timeout / 2).await;
        }
        Err(PeerError::Refused("it does not answer".to_owned()))
    };
    tokio::select! {
        biased;
        ended = receive => ended,
        ended = send => ended,
        ended = time_out => ended,
    }
}

/// Serves one connection from a [`MultiplexedClient`], running `handle` concurrently for its requests until the
/// connection fails.
pub async fn serve_multiplexed<Q: DeserializeOwned, F: Future<Output: Serialize>>(
    mut connection: PeerConnection,
    handle: impl Fn(Q) -> F,
) -> Result<Infallible, PeerError> {
    let mut in_flight = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(first) = in_flight.next() => {
                let others = std::iter::from_fn(|| in_flight.next().now_or_never().flatten());
                let frame = message_frame(&Vec::from_iter([first].into_iter().chain(others))).finish();
                connection.writer.send(frame).await?;
            }
            frame = connection.frames.next(), if in_flight.len() < MAX_IN_FLIGHT_REQUESTS => {
                for (correlation_id, request) in native::decode::<Vec<(u64, Q)>>(&frame?)? {
                    in_flight.push(handle(request).map(move |response| (correlation_id, response)));
                }
            }
        }
    }
}
