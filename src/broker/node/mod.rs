//! A node's life, from binding its ports to its clean stop.

mod broker_role;
mod identity;
mod lineage_file;
mod losses;
mod older_copies;
mod restore;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Endpoint, NodeConfig};
use floodmark_controller::{Control, Heart, Introduction, Link, Voter, VoterOptions, explain_wait};
use floodmark_host::{Address, DiskError, Host, Listener, Task};
use floodmark_inspection::Inspector;
use floodmark_peer::Lane;
use floodmark_raft::{OpenStore, QuorumError};
use floodmark_security::{Doorman, Entrance, Kinship};
use floodmark_storage::DirectoryError;
use floodmark_wire::{ApiError, FormatLevel, IncarnationId, NodeId};
use tokio::time::timeout;

use broker_role::BrokerRole;
use identity::Identity;
use lineage_file::LineageFiles;
pub use restore::restore;

use crate::Loggers;

pub struct NodeOptions {
    pub host: Host,
    pub config: NodeConfig,
    pub open_store: OpenStore,
    pub loggers: Loggers,
    /// [`FormatLevel::NEWEST`], except in a test of how releases get on with each other.
    pub newest_format: FormatLevel,
}

impl NodeOptions {
    pub fn new(host: Host, config: NodeConfig, open_store: OpenStore) -> Self {
        Self { host, config, open_store, loggers: Loggers::default(), newest_format: FormatLevel::NEWEST }
    }
}

/// What a node knows once it is serving.
pub struct Ready {
    pub id: NodeId,
    pub cluster: String,
    /// The advertised address of each listener, by name.
    pub endpoints: BTreeMap<String, Address>,
}

/// One line that says why the node could not start, or could not go on.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("listener {name} cannot use {address}: {cause}")]
    Listen { name: String, address: Address, cause: std::io::Error },
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Quorum(#[from] QuorumError),
    #[error("the controller refused this broker: {0}")]
    Refused(#[from] ApiError),
    #[error("{0}")]
    Fatal(String),
}

/// A listener that holds its port, and accepts nobody yet.
struct Bound {
    entrance: Arc<Entrance>,
    advertised: Address,
    listener: Box<dyn Listener>,
}

/// A node that has not begun to run, and can already be looked at.
pub struct Node {
    pub inspector: Arc<Inspector>,
    control: Control,
    open_store: OpenStore,
    loggers: Loggers,
}

impl Node {
    pub fn new(
        NodeOptions { host, config, open_store, loggers, newest_format }: NodeOptions,
    ) -> Result<Self, NodeError> {
        let kinship = Kinship::open(&config).map_err(NodeError::Fatal)?;
        let control = Control::new(&host, config, kinship, newest_format);
        Ok(Self { inspector: Inspector::new(&host, &control), control, open_store, loggers })
    }

    /// Runs until `stop` ends, and then shuts down in order.
    pub async fn run(self, on_ready: impl FnOnce(Ready), stop: impl Future<Output = ()>) -> Result<(), NodeError> {
        let Self { inspector, control, open_store, loggers } = self;
        let host = inspector.host.clone();
        let config = &control.config;
        let mut stop = std::pin::pin!(stop);
        let _control_runs = control.host.spawn(control.vitals.clone().show_control_runs(host.clone(), config.timers));
        let Opened { mut identity, voter, link, process, endpoints, broker_listeners, mut control_tasks } = tokio::select! {
            biased;
            opened = open(&host, &control, open_store) => opened?,
            () = &mut stop => return Ok(()),
        };

        // Recovery changes the logs and removes the marker of a clean stop, so it waits for the right quorum.
        let id = tokio::select! {
            biased;
            reason = control.fatal.raised() => return Err(NodeError::Fatal(reason)),
            () = &mut stop => None,
            id = join_cluster(&control, &mut identity, &link) => Some(id?),
        };
        let mut broker = None;
        let mut lineage_files = None;
        if let Some(id) = id {
            if config.roles.broker {
                let files = LineageFiles::new(&host, control.feed.clone(), &identity.working_log_directories());
                control_tasks.push(host.spawn(files.clone().keep_saved()));
                lineage_files = Some(files);
                broker =
                    Some(BrokerRole::recover(&host, &control, &link, process, identity.failed_directories()).await?);
            }
            let serve = async {
                if let Some(broker) = &mut broker {
                    broker.start(id, &identity, broker_listeners, Arc::new(loggers), inspector.clone()).await?;
                }
                inspector.note_ready(id, link.clone());
                on_ready(Ready { id, cluster: control.feed.image().cluster_name().unwrap_or_default(), endpoints });
                // A broker has done this before it registered.
                if broker.is_none() && link.newest_image(control.feed.images()).await.is_ok() {
                    inspector.note_caught_up();
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                reason = control.fatal.raised() => return Err(NodeError::Fatal(reason)),
                () = stop => {}
                failed = serve => return failed,
            }
        }

        inspector.note_stopping();
        let mut control_stuck = std::pin::pin!(control.vitals.until_control_stuck(config.timers));
        let is_control_stuck = tokio::select! {
            biased;
            () = hand_over(&control, voter.as_ref(), broker.as_mut()) => false,
            () = &mut control_stuck => true,
        };
        if let Some(broker) = broker {
            broker.stop().await?;
        }
        control_tasks.clear();
        if let Some(files) = lineage_files {
            files.save(true).await;
        }
        // The journal is synced as it is written, so a voter that cannot be stopped in order loses nothing.
        if let Some(voter) = voter.filter(|_| !is_control_stuck) {
            let stopped = control.host.spawn(async move { voter.stop().await });
            tokio::select! {
                biased;
                stopped = timeout(config.timers.longest_stall(), stopped) => stopped.unwrap_or(Ok(()))?,
                () = control_stuck => {}
            }
        }
        control.fatal.reason().map_or(Ok(()), |reason| Err(NodeError::Fatal(reason)))
    }
}

/// A node that holds its ports and its directories, and whose control plane runs.
struct Opened {
    identity: Identity,
    voter: Option<Arc<Voter>>,
    link: Link,
    process: IncarnationId,
    endpoints: BTreeMap<String, Address>,
    broker_listeners: Vec<Bound>,
    control_tasks: Vec<Task>,
}

async fn open(host: &Host, control: &Control, open_store: OpenStore) -> Result<Opened, NodeError> {
    let config = &control.config;
    let doorman = Doorman::new(&config.connections, host.disk.max_descriptors()).map_err(NodeError::Fatal)?;
    let broker_entrance = |endpoint: &Endpoint| {
        Entrance::open(host, endpoint, doorman.clone(), true, endpoint.name == config.listeners.inter_broker)
    };
    let controller_entrance =
        |endpoint: &Endpoint| Entrance::open(&control.host, endpoint, doorman.clone(), false, true);
    let broker_listeners = bind(host, &config.listeners.broker, broker_entrance).await?;
    let controller_listeners = bind(&control.host, &config.listeners.controller, controller_entrance).await?;
    warn_of_open_doors(control);
    let endpoints = advertised(broker_listeners.iter().chain(&controller_listeners));
    let identity = Identity::open(control).await?;

    let (voter, link, mut control_tasks) =
        start_control_plane(control, &identity, controller_listeners, open_store).await?;
    control_tasks.push(control.host.spawn(identity::leave_foreign_cluster(control.clone())));
    let process = IncarnationId::random(host);
    let (address, lane) = match &voter {
        Some(voter) => (voter.address().clone(), Lane::Control),
        None => (endpoints.get(&config.listeners.inter_broker).cloned().unwrap_or_default(), Lane::Replication),
    };
    let seat = voter.as_ref().and(identity.node_id());
    let introduction =
        Introduction { process, voter: seat, address, lane, heartbeat_interval: config.timers.heartbeat_interval };
    let heart = Heart { control: control.clone(), link: link.clone(), voter: voter.clone(), introduction };
    control_tasks.push(control.host.spawn(heart.run()));
    if config.roles.broker {
        control_tasks.push(control.host.spawn(control.vitals.clone().watch(host.clone(), config.timers)));
    }
    Ok(Opened { identity, voter, link, process, endpoints, broker_listeners, control_tasks })
}

/// Waits for a quorum of this node's cluster, and as a broker for one that has all that it has acted on.
async fn join_cluster(control: &Control, identity: &mut Identity, link: &Link) -> Result<NodeId, NodeError> {
    let mut images = control.feed.images();
    let cluster_id = images.wait_for(|image| image.cluster_id);
    // A voter says for itself what it is waiting for.
    let cluster_id = if control.config.roles.controller {
        cluster_id.await
    } else {
        explain_wait(cluster_id, || link.describe_search()).await
    };
    let id = identity.settle(cluster_id, link).await?;
    if control.config.roles.broker {
        explain_wait(link.confirm_history(), || link.describe_search()).await?;
    }
    Ok(id)
}

/// Passes on the quorum's leadership and the broker's partitions.
async fn hand_over(control: &Control, voter: Option<&Arc<Voter>>, broker: Option<&mut BrokerRole>) {
    let give_up_control = async || {
        if let Some(voter) = voter.cloned() {
            control.host.spawn(async move { voter.hand_over().await }).await;
        }
    };
    give_up_control().await;
    if let Some(broker) = broker {
        broker.hand_over().await;
        // Another node that was stopping may have passed the quorum to this one meanwhile.
        give_up_control().await;
    }
}

async fn start_control_plane(
    control: &Control,
    identity: &Identity,
    listeners: Vec<Bound>,
    open_store: OpenStore,
) -> Result<(Option<Arc<Voter>>, Link, Vec<Task>), NodeError> {
    let Some(node) = identity.node_id().filter(|_| control.config.roles.controller) else {
        let link = Link::new(control, None);
        return Ok((None, link.clone(), vec![control.host.spawn(link.follow_metadata())]));
    };
    let address = voter_address(&control.host, &control.config, node, listeners.first().map(|first| &first.advertised));
    let (options, starter) =
        (VoterOptions { node, directory: identity.metadata_directory_id(), address, open_store }, control.clone());
    let voter = control.host.spawn(async move { Voter::start(&starter, options).await }).await?;
    let link = Link::new(control, Some(voter.clone()));
    let mut tasks: Vec<_> = listeners.into_iter().map(|bound| voter.serve(bound.listener, bound.entrance)).collect();
    let (seat_taker, seat_link) = (voter.clone(), link.clone());
    tasks.push(control.host.spawn(async move { seat_taker.take_seat(&seat_link).await }));
    Ok((Some(voter), link, tasks))
}

/// Where the others reach the voter `node`, whose first controller listener is `own`.
fn voter_address(host: &Host, config: &NodeConfig, node: NodeId, own: Option<&Address>) -> Address {
    let listed = config.seeds.iter().find(|seed| seed.id == Some(node)).map(|seed| &seed.address);
    listed.or(own).map(|address| with_host_name(host, address.clone())).unwrap_or_default()
}

fn with_host_name(host: &Host, address: Address) -> Address {
    if address.host.is_empty() { Address::new(host.host_name(), address.port) } else { address }
}

/// Binds on the plane of `host`, which will then drive the connections.
async fn bind(
    host: &Host,
    endpoints: &[Endpoint],
    open: impl Fn(&Endpoint) -> Result<Entrance, String>,
) -> Result<Vec<Bound>, NodeError> {
    let mut bound = Vec::new();
    for endpoint in endpoints {
        let entrance = Arc::new(open(endpoint).map_err(NodeError::Fatal)?);
        let Endpoint { name, bind, mut advertised, .. } = endpoint.clone();
        let (network, address) = (host.network.clone(), bind.clone());
        let listener = host.spawn(async move { network.listen(&address).await }).await;
        let listener = listener.map_err(|cause| NodeError::Listen { name, address: bind, cause })?;
        if advertised.port == 0 {
            advertised.port = listener.port();
        }
        bound.push(Bound { entrance, advertised: with_host_name(host, advertised), listener });
    }
    Ok(bound)
}

fn warn_of_open_doors(Control { config, peers, .. }: &Control) {
    let open = Vec::from_iter(config.listeners.open_to_all()).join(", ");
    if !open.is_empty() {
        tracing::warn!("these listeners are open to the network, and ask nobody who they are: {open}");
    }
    let kinship = &peers.kinship;
    if [&kinship.to_brokers, &kinship.to_controllers].into_iter().any(|own| kinship.has_no_way_to_tell(own)) {
        tracing::warn!("any client that is let in could act as a node; name the nodes in super.users");
    }
}

fn advertised<'a>(listeners: impl Iterator<Item = &'a Bound>) -> BTreeMap<String, Address> {
    listeners.map(|bound| (bound.entrance.name().to_string(), bound.advertised.clone())).collect()
}
