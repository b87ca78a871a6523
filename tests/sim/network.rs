//! The simulated network. Its connections behave like TCP's: a blocked route goes silent without an error, and delivers
//! the data that it held back once it is unblocked.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use floodmark_host::{Address, Listener, Network, Payload, Socket, SocketReader, SocketWriter, watch};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until};

use crate::World;

/// Each message takes a random time below this to arrive, unless a fault adds to it.
const LATENCY_MS: u64 = 3;
/// Linux's shortest retransmission timeout. A sender that has had no acknowledgement for this long sends no new data.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(200);
const SOCKET_BUFFER_BYTES: usize = 64 << 10;

/// The traffic in one direction between two hosts, on the connections whose server listens on `port`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub from: String,
    pub to: String,
    pub port: u16,
}

impl Route {
    fn opposite(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone(), port: self.port }
    }
}

/// The network faults that are in effect. Hosts are identified by name.
#[derive(Default)]
pub struct NetworkFaults {
    /// The routes on which nothing is delivered.
    pub blocked: BTreeSet<Route>,
    /// The blocked routes that do not carry TCP's acknowledgements either, so that the opposite route soon stalls too.
    pub without_acknowledgements: BTreeSet<Route>,
    /// The hosts that have no power. Nothing is delivered to or from them.
    pub powered_off: BTreeSet<String>,
    /// The longest extra delay of a message to or from each host.
    pub max_delays_ms: BTreeMap<String, u64>,
    /// The hosts behind a proxy. When their process is dead, a connection is accepted and then closed, not refused.
    pub proxied: BTreeSet<String>,
    /// How long each host's name lookups take.
    pub lookup_times: BTreeMap<String, Duration>,
    /// The addresses that a name resolves to. A name that is not listed resolves to the host of that name.
    pub addresses: BTreeMap<String, Vec<String>>,
}

/// Counts of what has been sent over the network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// The network that connects all the hosts of one cluster.
pub struct SimNetwork {
    world: Arc<World>,
    listeners: Mutex<BTreeMap<Address, mpsc::UnboundedSender<Socket>>>,
    pub faults: watch::Sender<NetworkFaults>,
    /// The task that carries each direction of each open connection.
    streams: Mutex<Vec<(Route, AbortHandle)>>,
    /// The traffic so far, by the server port of its connection.
    pub traffic: Mutex<BTreeMap<u16, Traffic>>,
}

impl SimNetwork {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            listeners: Mutex::default(),
            faults: watch::Sender::new(NetworkFaults::default()),
            streams: Mutex::default(),
            traffic: Mutex::default(),
        })
    }

    /// Returns the network as seen from `host`.
    pub fn interface(self: &Arc<Self>, host: &str) -> Arc<dyn Network> {
        Arc::new(HostInterface { network: self.clone(), host: host.to_owned() })
    }

    /// Breaks every connection to or from `host`, and drops the data in flight on them.
    pub fn reset_connections(&self, host: &str) {
        let mut streams = self.streams.lock();
        for (_, stream) in streams.extract_if(.., |(route, _)| route.from == host || route.to == host) {
            stream.abort();
        }
    }

    async fn wait_until_open(&self, route: &Route) {
        let is_open = |faults: &NetworkFaults| {
            !(faults.blocked.contains(route)
                || faults.powered_off.contains(&route.from)
                || faults.powered_off.contains(&route.to))
        };
        self.faults.subscribe().wait_until(is_open).await;
    }

    fn count_traffic(&self, port: u16, message: &[u8]) {
        let mut traffic_by_port = self.traffic.lock();
        let traffic = traffic_by_port.entry(port).or_default();
        traffic.messages += 1;
        traffic.bytes += message.len() as u64;
    }

    fn random_latency(&self, route: &Route) -> Duration {
        let delays = &self.faults.borrow().max_delays_ms;
        let max_delay_ms = delays.get(&route.from).max(delays.get(&route.to)).unwrap_or(&0);
        self.world.random_millis(0..LATENCY_MS + max_delay_ms)
    }

    /// Opens one direction of a connection, and spawns the task that delivers its data in order.
    fn open_stream(self: &Arc<Self>, route: Route) -> (Box<dyn SocketWriter>, SocketReader) {
        let (sender, mut in_flight) = mpsc::channel::<(Instant, Bytes)>(16);
        let (mut receive_buffer, reader) = tokio::io::duplex(SOCKET_BUFFER_BYTES);
        let network = self.clone();
        let carried_route = route.clone();
        let carrier = tokio::spawn(async move {
            let return_route = carried_route.opposite();
            let is_acknowledged = |faults: &NetworkFaults| !faults.without_acknowledgements.contains(&return_route);
            let mut unacknowledged_since = None;
            while let Some((due, bytes)) = in_flight.recv().await {
                sleep_until(due).await;
                if is_acknowledged(&network.faults.borrow()) {
                    unacknowledged_since = None;
                } else if unacknowledged_since.get_or_insert_with(Instant::now).elapsed() > RETRANSMISSION_TIMEOUT {
                    network.faults.subscribe().wait_until(is_acknowledged).await;
                }
                network.wait_until_open(&carried_route).await;
                network.world.record_in_trace((&carried_route, &bytes));
                if receive_buffer.write_all(&bytes).await.is_err() {
                    return;
                }
            }
            // The reader sees the close when this task ends, so a blocked route must hold the close back too.
            network.wait_until_open(&carried_route).await;
        });
        let mut streams = self.streams.lock();
        streams.retain(|(_, stream)| !stream.is_finished());
        streams.push((route.clone(), carrier.abort_handle()));
        (Box::new(SimSocketWriter { network: self.clone(), route, sender }), Box::new(reader))
    }
}

/// One host's access to the network.
struct HostInterface {
    network: Arc<SimNetwork>,
    host: String,
}

#[async_trait]
impl Network for HostInterface {
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>> {
        let (sender, backlog) = mpsc::unbounded_channel();
        let mut listeners = self.network.listeners.lock();
        let address = Address::new(&self.host, address.port);
        if listeners.get(&address).is_some_and(|other| !other.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        listeners.insert(address.clone(), sender);
        Ok(Box::new(SimListener { port: address.port, backlog }))
    }

    /// Resolves a name to itself, unless a test has given it other addresses.
    async fn look_up(&self, name: &str) -> io::Result<Vec<String>> {
        let lookup_time = self.network.faults.borrow().lookup_times.get(&self.host).copied();
        if let Some(lookup_time) = lookup_time {
            sleep(lookup_time).await;
        }
        match self.network.faults.borrow().addresses.get(name) {
            Some(addresses) if addresses.is_empty() => Err(ErrorKind::NotFound.into()),
            Some(addresses) => Ok(addresses.clone()),
            None => Ok(vec![name.to_owned()]),
        }
    }

    async fn connect(&self, address: &Address) -> io::Result<Socket> {
        let outbound = Route { from: self.host.clone(), to: address.host.clone(), port: address.port };
        let inbound = outbound.opposite();
        self.network.wait_until_open(&outbound).await;
        sleep(self.network.random_latency(&outbound)).await;
        self.network.wait_until_open(&inbound).await;
        let (client_writer, server_reader) = self.network.open_stream(outbound);
        let (server_writer, client_reader) = self.network.open_stream(inbound);
        let remote = ([127, 0, 0, 1], address.port).into();
        let listener = self.network.listeners.lock().get(address).cloned();
        let server_socket = Socket { reader: server_reader, writer: server_writer, remote };
        let is_accepted = listener.is_some_and(|listener| listener.send(server_socket).is_ok());
        if !is_accepted && !self.network.faults.borrow().proxied.contains(&address.host) {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(Socket { reader: client_reader, writer: client_writer, remote })
    }
}

/// A listening socket.
struct SimListener {
    port: u16,
    backlog: mpsc::UnboundedReceiver<Socket>,
}

#[async_trait]
impl Listener for SimListener {
    async fn accept(&mut self) -> io::Result<Socket> {
        Ok(self.backlog.recv().await.ok_or(ErrorKind::NotConnected)?)
    }

    fn port(&self) -> u16 {
        self.port
    }
}

/// The sending half of a connection.
struct SimSocketWriter {
    network: Arc<SimNetwork>,
    route: Route,
    /// Takes each message with the time at which it is due to arrive.
    sender: mpsc::Sender<(Instant, Bytes)>,
}

#[async_trait]
impl SocketWriter for SimSocketWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        let due = Instant::now() + self.network.random_latency(&self.route);
        let bytes = payload.to_bytes()?;
        self.network.count_traffic(self.route.port, &bytes);
        Ok(self.sender.send((due, bytes)).await.map_err(|_| ErrorKind::BrokenPipe)?)
    }
}
