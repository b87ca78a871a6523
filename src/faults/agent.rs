//! The node's end of its socket to the supervisor.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use floodmark_broker::fault_hooks::{BrokerHandle, FaultHooks};
use floodmark_host::Host;
use floodmark_inspection::Inspector;
use floodmark_wire::native;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::disk::{DiskFaults, FaultyDisk};
use crate::hooks::BrokerHooks;
use crate::link::Links;
use crate::machine::PausableMachine;
use crate::network::FaultyNetwork;
use crate::protocol::{MAX_FRAME_BYTES, NodeFaults, NodeMessage, NodeRequest, NodeSetup, encode_frame};
use crate::queries;
use crate::request_rules::RequestRules;

/// Applies the supervisor's faults to one incarnation of a node, and answers its queries. It goes on doing so while the
/// node is paused.
pub struct FaultAgent {
    /// The host that the node must run on.
    host: Host,
    /// The same machine without faults.
    real_host: Host,
    machine: Arc<PausableMachine>,
    disk: Arc<DiskFaults>,
    pub(crate) links: Arc<Links>,
    pub(crate) request_rules: RequestRules,
    pub(crate) tracks_writes: bool,
    chaos_url: Option<String>,
    pub(crate) inspector: OnceLock<Arc<Inspector>>,
    /// Set once the broker has started, and until the node has ended.
    pub(crate) broker: Mutex<Option<BrokerHandle>>,
    supervisor: Mutex<UnixStream>,
}

impl FaultAgent {
    /// Waits for the supervisor's first message, and then serves the rest on a thread of its own.
    pub fn start(real_host: Host, supervisor: UnixStream) -> io::Result<Arc<Self>> {
        let mut reader = BufReader::new(supervisor.try_clone()?);
        let NodeSetup { faults, tracks_writes, chaos_url } = read_message(&mut reader)?;
        let machine = PausableMachine::new(real_host.machine().clone());
        let disk = Arc::new(DiskFaults::default());
        let links = Links::new(Host::new(real_host.disk.clone(), real_host.network.clone(), machine.clone()));
        let host = Host::new(
            Arc::new(FaultyDisk { inner: real_host.disk.clone(), faults: disk.clone() }),
            Arc::new(FaultyNetwork { inner: real_host.network.clone(), links: links.clone() }),
            machine.clone(),
        );
        let agent = Arc::new(Self {
            host,
            request_rules: RequestRules::new(real_host.clone()),
            real_host,
            machine,
            disk,
            links,
            tracks_writes,
            chaos_url,
            inspector: OnceLock::new(),
            broker: Mutex::default(),
            supervisor: Mutex::new(supervisor),
        });
        agent.set_faults(faults)?;
        let serving_agent = agent.clone();
        std::thread::Builder::new().name("faults".to_owned()).spawn(move || serving_agent.serve_requests(reader))?;
        Ok(agent)
    }

    pub fn host(&self) -> Host {
        self.host.clone()
    }

    pub fn broker_hooks(self: &Arc<Self>) -> Arc<dyn FaultHooks> {
        Arc::new(BrokerHooks(self.clone()))
    }

    /// Call this as soon as the node has been built.
    pub fn attach(&self, inspector: &Arc<Inspector>) {
        if let Some(url) = &self.chaos_url {
            inspector.chaos_url.get_or_init(|| url.clone());
        }
        self.inspector.get_or_init(|| inspector.clone());
    }

    /// Runs `future` as the node's own tasks run: it makes no progress while the node is paused, and never completes if
    /// it panics.
    pub async fn run_as_node<T>(&self, future: impl Future<Output = T>) -> T {
        match self.machine.run(future).await {
            Some(result) => result,
            None => std::future::pending().await,
        }
    }

    /// Returns the message of the first panic on any of the node's threads.
    pub async fn panicked(&self) -> String {
        self.machine.panic.raised().await
    }

    /// Does to a node in this process what a kill does to a process: no task runs again, no file is touched again, and
    /// the locks are released. The caller must then drop the node's runtimes.
    pub fn kill(&self) {
        self.machine.kill();
        self.disk.kill();
        // The broker holds the hooks, and so this agent.
        self.broker.lock().take();
    }

    /// Blocks until the runtimes have dropped every task, and with those the node's listeners and connections.
    pub fn wait_until_tasks_are_dropped(&self) {
        self.machine.wait_until_tasks_are_dropped();
    }

    /// Writes before it returns, so that the supervisor gets the message even if the node is killed next.
    pub(crate) fn send(&self, message: &NodeMessage) {
        // This fails only once the supervisor has gone, and the node is then stopping.
        let _ = self.supervisor.lock().write_all(&encode_frame(message));
    }

    fn serve_requests(self: Arc<Self>, mut reader: impl Read) {
        while let Ok((number, request)) = read_message(&mut reader) {
            match request {
                NodeRequest::SetFaults(faults) => {
                    let outcome = self.set_faults(faults).map_err(|error| error.to_string());
                    self.send(&NodeMessage::Reply(number, outcome.map(|()| native::encode(&()))));
                }
                NodeRequest::Query(query) => {
                    let agent = self.clone();
                    let answer = async move {
                        let reply = queries::answer(&agent, query).await;
                        agent.send(&NodeMessage::Reply(number, reply));
                    };
                    self.real_host.spawn(answer).detach();
                }
            }
        }
        // The supervisor has gone, and no fault may keep the node from stopping. Only a rule can fail to be set.
        let _ = self.set_faults(NodeFaults::default());
    }

    fn set_faults(&self, faults: NodeFaults) -> io::Result<()> {
        let NodeFaults { is_paused, is_disk_full, flush_delay, links, request_rules } = faults;
        self.disk.set(is_disk_full, flush_delay);
        self.links.set(links);
        self.machine.set_paused(is_paused);
        self.request_rules.set(request_rules)
    }
}

fn read_message<T: DeserializeOwned>(reader: &mut impl Read) -> io::Result<T> {
    let mut size = [0; 4];
    reader.read_exact(&mut size)?;
    let size = u32::from_be_bytes(size) as usize;
    if size > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a message from the supervisor claims {size} bytes")));
    }
    let mut body = vec![0; size];
    reader.read_exact(&mut body)?;
    native::decode(&body).map_err(io::Error::other)
}
