//! A network whose links behave as TCP's do: a blocked one goes silent, and delivers what it held once it is open.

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

const LATENCY_MS: u64 = 3;
const SOCKET_BUFFER_BYTES: usize = 64 << 10;

/// One direction between two hosts, for the connections to one port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub from: String,
    pub to: String,
    pub port: u16,
}

#[derive(Default)]
pub struct NetworkFaults {
    pub blocked: BTreeSet<Route>,
    /// The hosts that have no power.
    pub powered_off: BTreeSet<String>,
    /// The most that each host's traffic is held up, in milliseconds.
    pub max_delays_ms: BTreeMap<String, u64>,
    /// The hosts behind a proxy, which accepts for a dead process and then closes.
    pub proxied: BTreeSet<String>,
    /// How long each host's name lookups take.
    pub lookup_times: BTreeMap<String, Duration>,
    /// What a lookup gives for the names that do not simply stand for their own hosts.
    pub addresses: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub struct SimNetwork {
    world: Arc<World>,
    listeners: Mutex<BTreeMap<Address, mpsc::UnboundedSender<Socket>>>,
    pub faults: watch::Sender<NetworkFaults>,
    streams: Mutex<Vec<(Route, AbortHandle)>>,
    /// All that has been sent, by port.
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

    pub fn interface(self: &Arc<Self>, host: &str) -> Arc<dyn Network> {
        Arc::new(HostInterface { network: self.clone(), host: host.to_owned() })
    }

    /// Breaks every connection of `host`, and drops what they held.
    pub fn reset_connections(&self, host: &str) {
        let mut streams = self.streams.lock();
        streams
            .extract_if(.., |(route, _)| route.from == host || route.to == host)
            .for_each(|(_, stream)| stream.abort());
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
        let mut all = self.traffic.lock();
        let traffic = all.entry(port).or_default();
        traffic.messages += 1;
        traffic.bytes += message.len() as u64;
    }

    fn random_latency(&self, route: &Route) -> Duration {
        let delays = &self.faults.borrow().max_delays_ms;
        self.world.random_millis(0..LATENCY_MS + delays.get(&route.from).max(delays.get(&route.to)).unwrap_or(&0))
    }

    /// One direction of a connection.
    fn open_stream(self: &Arc<Self>, route: Route) -> (Box<dyn SocketWriter>, SocketReader) {
        let (sender, mut in_flight) = mpsc::channel::<(Instant, Bytes)>(16);
        let (mut arrived, reader) = tokio::io::duplex(SOCKET_BUFFER_BYTES);
        let (network, carried) = (self.clone(), route.clone());
        let carrier = tokio::spawn(async move {
            while let Some((due, bytes)) = in_flight.recv().await {
                sleep_until(due).await;
                network.wait_until_open(&carried).await;
                network.world.record_in_trace((&carried, &bytes));
                if arrived.write_all(&bytes).await.is_err() {
                    return;
                }
            }
            // The close travels as data does.
            network.wait_until_open(&carried).await;
        });
        let mut streams = self.streams.lock();
        streams.retain(|(_, stream)| !stream.is_finished());
        streams.push((route.clone(), carrier.abort_handle()));
        (Box::new(SimSocketWriter { network: self.clone(), route, sender }), Box::new(reader))
    }
}

struct HostInterface {
    network: Arc<SimNetwork>,
    host: String,
}

#[async_trait]
impl Network for HostInterface {
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>> {
        let (sender, backlog) = mpsc::unbounded_channel();
        let (mut listeners, address) = (self.network.listeners.lock(), Address::new(&self.host, address.port));
        if listeners.get(&address).is_some_and(|other| !other.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        listeners.insert(address.clone(), sender);
        Ok(Box::new(SimListener { port: address.port, backlog }))
    }

    /// A host's address is its name, unless a test has said otherwise.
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
        let there = Route { from: self.host.clone(), to: address.host.clone(), port: address.port };
        let back = Route { from: there.to.clone(), to: there.from.clone(), port: there.port };
        self.network.wait_until_open(&there).await;
        sleep(self.network.random_latency(&there)).await;
        self.network.wait_until_open(&back).await;
        let ((our_writer, their_reader), (their_writer, our_reader)) =
            (self.network.open_stream(there), self.network.open_stream(back));
        let remote = ([127, 0, 0, 1], address.port).into();
        let (listener, theirs) = (
            self.network.listeners.lock().get(address).cloned(),
            Socket { reader: their_reader, writer: their_writer, remote },
        );
        if listener.is_none_or(|listener| listener.send(theirs).is_err())
            && !self.network.faults.borrow().proxied.contains(&address.host)
        {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(Socket { reader: our_reader, writer: our_writer, remote })
    }
}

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

struct SimSocketWriter {
    network: Arc<SimNetwork>,
    route: Route,
    sender: mpsc::Sender<(Instant, Bytes)>,
}

#[async_trait]
impl SocketWriter for SimSocketWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        let (due, bytes) = (Instant::now() + self.network.random_latency(&self.route), payload.to_bytes()?);
        self.network.count_traffic(self.route.port, &bytes);
        Ok(self.sender.send((due, bytes)).await.map_err(|_| ErrorKind::BrokenPipe)?)
    }
}
