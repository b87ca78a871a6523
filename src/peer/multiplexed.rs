//! Many questions at once over one connection, each answered when it is ready. Those that are ready together share a frame.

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
/// No more are read from a connection while this many are unanswered.
const MAX_IN_FLIGHT_REQUESTS: usize = 1 << 16;

type QueuedRequest<Q, A> = (Q, oneshot::Sender<A>);

/// The asking side, with a connection to each node that has been asked.
pub struct MultiplexedClient<Q, A> {
    /// Its plane drives the connections.
    host: Host,
    peers: Arc<Peers>,
    channel: Channel,
    /// A connection on which an answer takes longer is given up.
    response_timeout: Duration,
    connections: Mutex<BTreeMap<Address, MultiplexedConnection<Q, A>>>,
}

struct MultiplexedConnection<Q, A> {
    requests: mpsc::UnboundedSender<QueuedRequest<Q, A>>,
    _task: Task,
}

impl<Q: Serialize + Send + 'static, A: DeserializeOwned + Send + 'static> MultiplexedClient<Q, A> {
    pub fn new(host: Host, peers: Arc<Peers>, lane: Channel, patience: Duration) -> Self {
        Self { host, peers, channel: lane, response_timeout: patience, connections: Mutex::default() }
    }

    /// After `None` the question may have been acted on, or may yet be.
    pub async fn call(&self, address: &Address, question: Q) -> Option<A> {
        let (reply, answer) = oneshot::channel();
        {
            let mut lines = self.connections.lock();
            if lines.get(address).is_none_or(|line| line.requests.is_closed()) {
                lines.insert(address.clone(), self.open_connection(address.clone()));
            }
            lines.get(address)?.requests.send((question, reply)).ok()?;
        }
        answer.await.ok()
    }

    fn open_connection(&self, address: Address) -> MultiplexedConnection<Q, A> {
        let (peers, lane, patience) = (self.peers.clone(), self.channel, self.response_timeout);
        let (outbox, inbox) = mpsc::unbounded_channel();
        let run = async move {
            let dialled = peers.connect_within(&address, lane, patience).await;
            if let Err(error) = async { run_connection(dialled?, inbox, patience).await }.await {
                tracing::debug!("the {lane:?} connection to {address} has ended: {error}");
            }
        };
        MultiplexedConnection { requests: outbox, _task: self.host.spawn(run) }
    }
}

async fn run_connection<Q: Serialize, A: DeserializeOwned>(
    PeerConnection { mut frames, mut writer }: PeerConnection,
    mut inbox: mpsc::UnboundedReceiver<QueuedRequest<Q, A>>,
    patience: Duration,
) -> Result<(), PeerError> {
    let waiting = Mutex::new(BTreeMap::<u64, (Instant, oneshot::Sender<A>)>::new());
    let send = async {
        let (mut asked, mut numbers) = (Vec::new(), 0..);
        while inbox.recv_many(&mut asked, MAX_REQUESTS_PER_FRAME).await > 0 {
            let numbered = asked.drain(..).zip(&mut numbers).map(|((question, reply), number)| {
                waiting.lock().insert(number, (Instant::now(), reply));
                (number, question)
            });
            let frame = message_frame(&Vec::from_iter(numbered)).finish();
            writer.send(frame).await?;
        }
        Ok(())
    };
    let receive = async {
        loop {
            let frame = frames.next().await?;
            for (number, answer) in native::decode::<Vec<(u64, A)>>(&frame)? {
                drop(waiting.lock().remove(&number).map(|(_, reply)| reply.send(answer)));
            }
        }
    };
    let watch = async {
        while waiting.lock().first_key_value().is_none_or(|(_, (oldest, _))| oldest.elapsed() < patience) {
            sleep(patience / 2).await;
        }
        Err(PeerError::Refused("it does not answer".to_owned()))
    };
    tokio::select! {
        biased;
        ended = receive => ended,
        ended = send => ended,
        ended = watch => ended,
    }
}

/// The answering side of one connection.
pub async fn serve_multiplexed<Q: DeserializeOwned, F: Future<Output: Serialize>>(
    mut connection: PeerConnection,
    answer: impl Fn(Q) -> F,
) -> Result<Infallible, PeerError> {
    let mut working = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(first) = working.next() => {
                let others = std::iter::from_fn(|| working.next().now_or_never().flatten());
                let frame = message_frame(&Vec::from_iter([first].into_iter().chain(others))).finish();
                connection.writer.send(frame).await?;
            }
            frame = connection.frames.next(), if working.len() < MAX_IN_FLIGHT_REQUESTS => {
                for (number, question) in native::decode::<Vec<(u64, Q)>>(&frame?)? {
                    working.push(answer(question).map(move |answered| (number, answered)));
                }
            }
        }
    }
}
