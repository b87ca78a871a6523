//! A node's life, from binding its ports to its clean stop.

mod broker_role;
mod identity;
mod losses;
mod older_copies;
mod position_file;
mod restore;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Endpoint, NodeConfig};
use floodmark_controller::{
    ControlPlane, ControllerClient, HeartbeatHello, HeartbeatSender, Voter, VoterOptions, log_while_waiting,
};
use floodmark_host::{Address, DiskError, Host, Listener, Task};
use floodmark_inspection::Inspector;
use floodmark_peer::Channel;
use floodmark_raft::{OpenStore, QuorumError};
use floodmark_security::{ConnectionQuotas, NodeAuthorizer, SecureListener};
use floodmark_storage::DirectoryError;
use floodmark_wire::{ApiError, FormatLevel, IncarnationId, NodeId};
use tokio::time::timeout;

use broker_role::BrokerRole;
use identity::NodeIdentity;
use position_file::MetadataPositionFiles;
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
pub struct ReadyNode {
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
struct BoundListener {
    secure_listener: Arc<SecureListener>,
    advertised: Address,
    listener: Box<dyn Listener>,
}

/// A node that has not begun to run, and can already be looked at.
pub struct Node {
    pub inspector: Arc<Inspector>,
    control: ControlPlane,
    open_store: OpenStore,
    loggers: Loggers,
}

impl Node {
    pub fn new(
        NodeOptions { host, config, open_store, loggers, newest_format }: NodeOptions,
    ) -> Result<Self, NodeError> {
        let kinship = NodeAuthorizer::open(&config).map_err(NodeError::Fatal)?;
        let control = ControlPlane::new(&host, config, kinship, newest_format);
        Ok(Self { inspector: Inspector::new(&host, &control), control, open_store, loggers })
    }

    /// Runs until `stop` ends, and then shuts down in order.
    pub async fn run(self, on_ready: impl FnOnce(ReadyNode), stop: impl Future<Output = ()>) -> Result<(), NodeError> {
        let Self { inspector, control, open_store, loggers } = self;
        let host = inspector.host.clone();
        let config = &control.config;
        let mut stop = std::pin::pin!(stop);
        let _control_runs =
            control.host.spawn(control.watchdog.clone().record_control_ticks(host.clone(), config.timeouts));
        let OpenedNode {
            mut identity,
            voter,
            controller_client: link,
            incarnation: process,
            endpoints,
            broker_listeners,
            mut control_tasks,
        } = tokio::select! {
            biased;
            opened = open_node(&host, &control, open_store) => opened?,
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
                let files =
                    MetadataPositionFiles::new(&host, control.metadata.clone(), &identity.working_log_directories());
                control_tasks.push(host.spawn(files.clone().keep_saved()));
                lineage_files = Some(files);
                broker =
                    Some(BrokerRole::recover(&host, &control, &link, process, identity.failed_directories()).await?);
            }
            let serve = async {
                if let Some(broker) = &mut broker {
                    broker.start(id, &identity, broker_listeners, Arc::new(loggers), inspector.clone()).await?;
                }
                inspector.mark_ready(id, link.clone());
                on_ready(ReadyNode {
                    id,
                    cluster: control.metadata.image().cluster_name().unwrap_or_default(),
                    endpoints,
                });
                // A broker has done this before it registered.
                if broker.is_none() && link.newest_image(control.metadata.watch_image()).await.is_ok() {
                    inspector.mark_caught_up();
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

        inspector.mark_stopping();
        let mut control_stuck = std::pin::pin!(control.watchdog.until_control_stuck(config.timeouts));
        let is_control_stuck = tokio::select! {
            biased;
            () = hand_over_leaderships(&control, voter.as_ref(), broker.as_mut()) => false,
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
                stopped = timeout(config.timeouts.stall_timeout(), stopped) => stopped.unwrap_or(Ok(()))?,
                () = control_stuck => {}
            }
        }
        control.fatal.reason().map_or(Ok(()), |reason| Err(NodeError::Fatal(reason)))
    }
}

/// A node that holds its ports and its directories, and whose control plane runs.
struct OpenedNode {
    identity: NodeIdentity,
    voter: Option<Arc<Voter>>,
    controller_client: ControllerClient,
    incarnation: IncarnationId,
    endpoints: BTreeMap<String, Address>,
    broker_listeners: Vec<BoundListener>,
    control_tasks: Vec<Task>,
}

async fn open_node(host: &Host, control: &ControlPlane, open_store: OpenStore) -> Result<OpenedNode, NodeError> {
    let config = &control.config;
    let doorman = ConnectionQuotas::new(&config.connections, host.disk.max_descriptors()).map_err(NodeError::Fatal)?;
    let broker_entrance = |endpoint: &Endpoint| {
        SecureListener::open(host, endpoint, doorman.clone(), true, endpoint.name == config.listeners.inter_broker)
    };
    let controller_entrance =
        |endpoint: &Endpoint| SecureListener::open(&control.host, endpoint, doorman.clone(), false, true);
    let broker_listeners = bind_listeners(host, &config.listeners.broker, broker_entrance).await?;
    let controller_listeners = bind_listeners(&control.host, &config.listeners.controller, controller_entrance).await?;
    warn_of_insecure_listeners(control);
    let endpoints = advertised_endpoints(broker_listeners.iter().chain(&controller_listeners));
    let identity = NodeIdentity::open(control).await?;

    let (voter, link, mut control_tasks) =
        start_control_plane(control, &identity, controller_listeners, open_store).await?;
    control_tasks.push(control.host.spawn(identity::stop_if_cluster_is_foreign(control.clone())));
    let process = IncarnationId::random(host);
    let (address, lane) = match &voter {
        Some(voter) => (voter.address().clone(), Channel::Control),
        None => (endpoints.get(&config.listeners.inter_broker).cloned().unwrap_or_default(), Channel::Replication),
    };
    let seat = voter.as_ref().and(identity.node_id());
    let introduction = HeartbeatHello {
        incarnation: process,
        voter: seat,
        address,
        channel: lane,
        heartbeat_interval: config.timeouts.heartbeat_interval,
    };
    let heart = HeartbeatSender {
        control: control.clone(),
        controller_client: link.clone(),
        voter: voter.clone(),
        hello: introduction,
    };
    control_tasks.push(control.host.spawn(heart.run()));
    if config.roles.broker {
        control_tasks
            .push(control.host.spawn(control.watchdog.clone().watch_data_plane(host.clone(), config.timeouts)));
    }
    Ok(OpenedNode {
        identity,
        voter,
        controller_client: link,
        incarnation: process,
        endpoints,
        broker_listeners,
        control_tasks,
    })
}

/// Waits for a quorum of this node's cluster, and as a broker for one that has all that it has acted on.
async fn join_cluster(
    control: &ControlPlane,
    identity: &mut NodeIdentity,
    link: &ControllerClient,
) -> Result<NodeId, NodeError> {
    let mut images = control.metadata.watch_image();
    let cluster_id = images.wait_for(|image| image.cluster_id);
    // A voter says for itself what it is waiting for.
    let cluster_id = if control.config.roles.controller {
        cluster_id.await
    } else {
        log_while_waiting(cluster_id, || link.describe_controller_search()).await
    };
    let id = identity.bind_to_cluster(cluster_id, link).await?;
    if control.config.roles.broker {
        log_while_waiting(link.confirm_history(), || link.describe_controller_search()).await?;
    }
    Ok(id)
}

/// Passes on the quorum's leadership and the broker's partitions.
async fn hand_over_leaderships(control: &ControlPlane, voter: Option<&Arc<Voter>>, broker: Option<&mut BrokerRole>) {
    let give_up_control = async || {
        if let Some(voter) = voter.cloned() {
            control.host.spawn(async move { voter.transfer_leadership().await }).await;
        }
    };
    give_up_control().await;
    if let Some(broker) = broker {
        broker.controlled_shutdown().await;
        // Another node that was stopping may have passed the quorum to this one meanwhile.
        give_up_control().await;
    }
}

async fn start_control_plane(
    control: &ControlPlane,
    identity: &NodeIdentity,
    listeners: Vec<BoundListener>,
    open_store: OpenStore,
) -> Result<(Option<Arc<Voter>>, ControllerClient, Vec<Task>), NodeError> {
    let Some(node) = identity.node_id().filter(|_| control.config.roles.controller) else {
        let link = ControllerClient::new(control, None);
        return Ok((None, link.clone(), vec![control.host.spawn(link.follow_metadata())]));
    };
    let address = voter_address(&control.host, &control.config, node, listeners.first().map(|first| &first.advertised));
    let (options, starter) =
        (VoterOptions { node, directory: identity.metadata_directory_id(), address, open_store }, control.clone());
    let voter = control.host.spawn(async move { Voter::start(&starter, options).await }).await?;
    let link = ControllerClient::new(control, Some(voter.clone()));
    let mut tasks: Vec<_> =
        listeners.into_iter().map(|bound| voter.serve(bound.listener, bound.secure_listener)).collect();
    let (seat_taker, seat_link) = (voter.clone(), link.clone());
    tasks.push(control.host.spawn(async move { seat_taker.maintain_membership(&seat_link).await }));
    Ok((Some(voter), link, tasks))
}

/// Where the others reach the voter `node`, whose first controller listener is `own`.
fn voter_address(host: &Host, config: &NodeConfig, node: NodeId, own: Option<&Address>) -> Address {
    let listed = config.initial_voters.iter().find(|seed| seed.id == Some(node)).map(|seed| &seed.address);
    listed.or(own).map(|address| with_host_name(host, address.clone())).unwrap_or_default()
}

fn with_host_name(host: &Host, address: Address) -> Address {
    if address.host.is_empty() { Address::new(host.host_name(), address.port) } else { address }
}

/// Binds on the plane of `host`, which will then drive the connections.
async fn bind_listeners(
    host: &Host,
    endpoints: &[Endpoint],
    open: impl Fn(&Endpoint) -> Result<SecureListener, String>,
) -> Result<Vec<BoundListener>, NodeError> {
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
        bound.push(BoundListener { secure_listener: entrance, advertised: with_host_name(host, advertised), listener });
    }
    Ok(bound)
}

fn warn_of_insecure_listeners(ControlPlane { config, peers, .. }: &ControlPlane) {
    let open = Vec::from_iter(config.listeners.unauthenticated_public_names()).join(", ");
    if !open.is_empty() {
        tracing::warn!("these listeners are open to the network, and ask nobody who they are: {open}");
    }
    let kinship = &peers.node_authorizer;
    if [&kinship.to_brokers, &kinship.to_controllers].into_iter().any(|own| kinship.accepts_any_principal(own)) {
        tracing::warn!("any client that is let in could act as a node; name the nodes in super.users");
    }
}

fn advertised_endpoints<'a>(listeners: impl Iterator<Item = &'a BoundListener>) -> BTreeMap<String, Address> {
    listeners.map(|bound| (bound.secure_listener.name().to_string(), bound.advertised.clone())).collect()
}
