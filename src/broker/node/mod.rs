//! A node's lifecycle, from binding its ports to its clean shutdown. Start reading at [`Node::run`].

mod bootstrap_users;
mod broker_role;
mod identity;
mod listeners;
mod losses;
mod older_copies;
mod position_file;
mod restore;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_controller::{
    ControlPlane, ControllerClient, HeartbeatHello, HeartbeatSender, Voter, VoterOptions, log_while_waiting,
};
use floodmark_host::{Address, DiskError, Host, Task};
use floodmark_inspection::Inspector;
use floodmark_peer::Channel;
use floodmark_raft::{OpenStore, QuorumError};
use floodmark_security::NodeAuthorizer;
use floodmark_storage::DirectoryError;
use floodmark_wire::{ApiError, FormatLevel, IncarnationId, NodeId, RELEASE};
use futures_util::future::BoxFuture;
use tokio::time::timeout;

pub use bootstrap_users::{decode_bootstrap_users, encode_bootstrap_users};
use broker_role::BrokerRole;
use identity::NodeIdentity;
use listeners::{ListenerSet, with_host_name};
use position_file::MetadataPositionFiles;
pub use restore::restore;

use crate::Loggers;
use crate::connection::ListenerRole;
use crate::fault_hooks::FaultHooks;
use crate::run_time_settings::{Retries, RunTimeSettings, apply_local_copy};
use crate::server::{EndpointType, Server, ServerParts};

/// Everything that a node is built from.
pub struct NodeOptions {
    pub host: Host,
    pub config: NodeConfig,
    pub open_store: OpenStore,
    pub loggers: Loggers,
    /// The highest format level that the node supports: [`FormatLevel::NEWEST`], except in tests of mixed releases.
    pub newest_format: FormatLevel,
    /// Set only for the nodes of a test cluster.
    pub fault_hooks: Option<Arc<dyn FaultHooks>>,
    /// Whether the node's own settings stay those of `config`, whatever is set at run time.
    pub ignores_run_time_settings: bool,
}

impl NodeOptions {
    pub fn new(host: Host, config: NodeConfig, open_store: OpenStore) -> Self {
        Self {
            host,
            config,
            open_store,
            loggers: Loggers::default(),
            newest_format: FormatLevel::NEWEST,
            fault_hooks: None,
            ignores_run_time_settings: false,
        }
    }
}

/// What a node reports once it is serving.
pub struct ReadyNode {
    pub id: NodeId,
    pub cluster: String,
    /// The advertised address of each listener, by name.
    pub endpoints: BTreeMap<String, Address>,
}

/// Called once, when the node has begun to serve.
type OnReady<'a> = Box<dyn FnOnce(ReadyNode) + Send + 'a>;

/// Why the node could not start or could not go on. It displays as one line.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("listener {name} cannot use {address}: {cause}; free that address, or change the setting listeners")]
    Listen { name: String, address: Address, cause: std::io::Error },
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Quorum(#[from] QuorumError),
    #[error("the controller refused this broker: {0}")]
    Refused(ApiError),
    #[error("{0}")]
    Fatal(String),
}

impl From<ApiError> for NodeError {
    fn from(refusal: ApiError) -> Self {
        Self::Refused(refusal)
    }
}

/// A node that has not started running. Its `inspector` already works, so that probes can be served during startup.
pub struct Node {
    pub inspector: Arc<Inspector>,
    control: ControlPlane,
    open_store: OpenStore,
    loggers: Loggers,
    fault_hooks: Option<Arc<dyn FaultHooks>>,
    ignores_run_time_settings: bool,
}

impl Node {
    pub fn new(options: NodeOptions) -> Result<Self, NodeError> {
        let NodeOptions { host, config, open_store, loggers, newest_format, fault_hooks, ignores_run_time_settings } =
            options;
        let config = Arc::new(config);
        let first_config = if ignores_run_time_settings {
            tracing::warn!("this node ignores the settings of its own that were set at run time, until it restarts");
            config.clone()
        } else {
            apply_local_copy(&host, &config).map_err(NodeError::Fatal)?
        };
        let node_authorizer = NodeAuthorizer::open(&first_config).map_err(NodeError::Fatal)?;
        let control = ControlPlane::new(&host, config, node_authorizer, newest_format);
        control.live_config.send(first_config);
        let inspector = Inspector::new(&host, &control);
        Ok(Self { inspector, control, open_store, loggers, fault_hooks, ignores_run_time_settings })
    }

    /// Starts the node, calls `on_ready` once it is serving, and runs until `stop` completes. Then it shuts down in
    /// order.
    ///
    /// The arguments and the result are boxed so that the node is compiled here, once. A generic or `async` function is
    /// compiled by each crate that calls it, with that crate's optimization level.
    pub fn run<'a>(self, on_ready: OnReady<'a>, stop: BoxFuture<'a, ()>) -> BoxFuture<'a, Result<(), NodeError>> {
        Box::pin(self.run_until_stopped(on_ready, stop))
    }

    async fn run_until_stopped(self, on_ready: OnReady<'_>, mut stop: BoxFuture<'_, ()>) -> Result<(), NodeError> {
        let Self { inspector, control, open_store, loggers, fault_hooks, ignores_run_time_settings } = self;
        let host = inspector.host.clone();
        let config = &control.config;
        let _control_ticks =
            control.host.spawn(control.watchdog.clone().record_control_ticks(host.clone(), control.timeouts));
        let OpenedNode {
            mut identity,
            voter,
            controller_client,
            incarnation,
            endpoints,
            broker_listeners,
            controller_listeners,
            mut control_tasks,
        } = tokio::select! {
            biased;
            opened = open_node(&host, &control, open_store) => opened?,
            () = &mut stop => return Ok(()),
        };
        let parts = ServerParts {
            control: control.clone(),
            controller_client: controller_client.clone(),
            inspector: inspector.clone(),
            loggers: Arc::new(loggers),
        };
        if let Some(voter) = &voter {
            control_tasks.extend(serve_controller_listeners(parts.clone(), voter, controller_listeners));
        }

        // Log recovery changes the logs and removes the clean shutdown marker, so it must wait until the quorum is
        // known to be the right one. `id` is `None` if the node is stopped before then.
        let id = tokio::select! {
            biased;
            reason = control.fatal.raised() => return Err(NodeError::Fatal(reason)),
            () = &mut stop => None,
            id = join_cluster(&control, &mut identity, &controller_client) => Some(id?),
        };
        let mut broker = None;
        let mut position_files = None;
        if let Some(id) = id {
            let settings = RunTimeSettings::new(&control, id, ignores_run_time_settings);
            control_tasks.push(host.spawn(settings.clone().follow(controller_client.clone())));
            if config.roles.broker {
                let files =
                    MetadataPositionFiles::new(&host, control.metadata.clone(), &identity.working_log_directories());
                control_tasks.push(host.spawn(files.clone().keep_saved()));
                position_files = Some(files);
                broker = Some(
                    BrokerRole::recover(
                        &host,
                        &control,
                        &controller_client,
                        incarnation,
                        identity.failed_directories(),
                    )
                    .await?,
                );
            }
            let serve = async {
                if let Some(broker) = &mut broker {
                    broker.start(id, &identity, broker_listeners, &settings, parts, fault_hooks).await?;
                }
                inspector.mark_ready(id, controller_client.clone());
                on_ready(ReadyNode {
                    id,
                    cluster: control.metadata.image().cluster_name().unwrap_or_default(),
                    endpoints,
                });
                // A broker has already caught up, before it registered.
                if broker.is_none() && controller_client.newest_image(control.metadata.watch_image()).await.is_ok() {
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
        let mut control_stuck = std::pin::pin!(control.watchdog.until_control_stuck(control.timeouts));
        let is_control_stuck = tokio::select! {
            biased;
            () = hand_over_leaderships(&control, voter.as_ref(), broker.as_mut()) => false,
            () = &mut control_stuck => true,
        };
        if let Some(broker) = broker {
            broker.stop().await?;
        }
        control_tasks.clear();
        if let Some(files) = position_files {
            files.save(true).await;
        }
        // The Raft journal is flushed as it is written, so a voter that cannot be stopped in time loses nothing, and a
        // timeout here is not an error.
        if let Some(voter) = voter.filter(|_| !is_control_stuck) {
            let stopped = control.stop_voter(voter);
            tokio::select! {
                biased;
                stopped = timeout(control.timeouts.stall_timeout(), stopped) => stopped.unwrap_or(Ok(()))?,
                () = control_stuck => {}
            }
        }
        control.fatal.reason().map_or(Ok(()), |reason| Err(NodeError::Fatal(reason)))
    }
}

/// A node that has bound its ports and locked its directories, and whose control plane is running.
struct OpenedNode {
    identity: NodeIdentity,
    voter: Option<Arc<Voter>>,
    controller_client: ControllerClient,
    incarnation: IncarnationId,
    endpoints: BTreeMap<String, Address>,
    broker_listeners: ListenerSet,
    controller_listeners: ListenerSet,
    control_tasks: Vec<Task>,
}

/// Binds the listeners, opens the directories, and starts the control plane, the heartbeats and the stall watchdog.
async fn open_node(host: &Host, control: &ControlPlane, open_store: OpenStore) -> Result<OpenedNode, NodeError> {
    let config = &control.live_config.borrow().clone();
    let broker_listeners = ListenerSet::bind(host, EndpointType::Broker, config).await?;
    let controller_listeners = ListenerSet::bind(&control.host, EndpointType::Controller, config).await?;
    warn_of_insecure_listeners(config, &control.peers.node_authorizer);
    let mut endpoints = broker_listeners.advertised_endpoints();
    endpoints.extend(controller_listeners.advertised_endpoints());
    let identity = NodeIdentity::open(control).await?;

    let (voter, controller_client, mut control_tasks) =
        start_control_plane(control, &identity, &endpoints, open_store).await?;
    control_tasks.push(control.host.spawn(identity::stop_if_cluster_is_foreign(control.clone())));
    let incarnation = IncarnationId::random(host);
    let (address, channel) = match &voter {
        Some(voter) => (voter.address().clone(), Channel::Control),
        None => (endpoints.get(&config.listeners.inter_broker).cloned().unwrap_or_default(), Channel::Replication),
    };
    let voter_id = voter.as_ref().and(identity.node_id());
    let hello = HeartbeatHello {
        incarnation,
        voter: voter_id,
        address,
        channel,
        heartbeat_interval: control.timeouts.heartbeat_interval,
        release: RELEASE.to_owned(),
    };
    let heartbeat_sender = HeartbeatSender {
        control: control.clone(),
        controller_client: controller_client.clone(),
        voter: voter.clone(),
        hello,
    };
    control_tasks.push(control.send_heartbeats(heartbeat_sender));
    control_tasks.push(control.report_events(controller_client.clone(), voter_id));
    if config.roles.broker {
        control_tasks
            .push(control.host.spawn(control.watchdog.clone().watch_data_plane(host.clone(), control.timeouts)));
    }
    Ok(OpenedNode {
        identity,
        voter,
        controller_client,
        incarnation,
        endpoints,
        broker_listeners,
        controller_listeners,
        control_tasks,
    })
}

/// Waits for a quorum of this node's cluster, and returns the node id. A broker also waits until the quorum's history
/// includes all the metadata that the broker has acted on.
async fn join_cluster(
    control: &ControlPlane,
    identity: &mut NodeIdentity,
    controller_client: &ControllerClient,
) -> Result<NodeId, NodeError> {
    let mut images = control.metadata.watch_image();
    let cluster_id = images.wait_for(|image| image.cluster_id);
    // A voter logs for itself what it is waiting for.
    let cluster_id = if control.config.roles.controller {
        cluster_id.await
    } else {
        log_while_waiting(cluster_id, || controller_client.describe_controller_search()).await
    };
    let id = identity.bind_to_cluster(cluster_id, controller_client).await?;
    if control.config.roles.broker {
        log_while_waiting(controller_client.confirm_history(), || controller_client.describe_controller_search())
            .await?;
    }
    Ok(id)
}

/// Before a shutdown, transfers the leadership of the quorum and of the broker's partitions to other nodes.
async fn hand_over_leaderships(control: &ControlPlane, voter: Option<&Arc<Voter>>, broker: Option<&mut BrokerRole>) {
    let transfer_quorum_leadership = async || {
        if let Some(voter) = voter.cloned() {
            control.transfer_leadership(voter).await;
        }
    };
    transfer_quorum_leadership().await;
    if let Some(broker) = broker {
        broker.controlled_shutdown().await;
        // Another node that is stopping may have made this one the controller in the meantime.
        transfer_quorum_leadership().await;
    }
}

/// Starts the node's voter if it has the controller role, or else the task that fetches metadata from the controller.
async fn start_control_plane(
    control: &ControlPlane,
    identity: &NodeIdentity,
    endpoints: &BTreeMap<String, Address>,
    open_store: OpenStore,
) -> Result<(Option<Arc<Voter>>, ControllerClient, Vec<Task>), NodeError> {
    let Some(node) = identity.node_id().filter(|_| control.config.roles.controller) else {
        let controller_client = ControllerClient::new(control, None);
        return Ok((None, controller_client.clone(), vec![control.follow_metadata(controller_client)]));
    };
    let advertised = control.config.listeners.controller.first().and_then(|first| endpoints.get(&first.name));
    let address = voter_address(&control.host, &control.config, node, advertised);
    let options = VoterOptions { node, directory: identity.metadata_directory_id(), address, open_store };
    let voter = control.start_voter(options).await?;
    let controller_client = ControllerClient::new(control, Some(voter.clone()));
    let membership_task = control.maintain_membership(voter.clone(), controller_client.clone());
    Ok((Some(voter), controller_client, vec![membership_task]))
}

/// Starts serving other nodes and admin clients on the controller listeners.
fn serve_controller_listeners(parts: ServerParts, voter: &Arc<Voter>, mut listeners: ListenerSet) -> [Task; 2] {
    let control = parts.control.clone();
    let server = Server::new(parts, EndpointType::Controller, voter.node_id(), control.metadata.watch_image());
    listeners.accept(&ListenerRole::Controller(server.clone(), voter.clone()));
    let mut configs = control.live_config.subscribe();
    let follow_settings = async move {
        let mut retries = Retries::default();
        loop {
            let config = configs.borrow_and_update().clone();
            retries.wait(listeners.update(&config).await, &mut configs).await;
        }
    };
    [control.host.spawn(follow_settings), control.host.spawn(async move { server.publish_user_changes().await })]
}

/// The address at which other nodes reach the voter `node`: its entry among the initial voters, or else `advertised`,
/// the address of its first controller listener.
fn voter_address(host: &Host, config: &NodeConfig, node: NodeId, advertised: Option<&Address>) -> Address {
    let listed = config.initial_voters.iter().find(|voter| voter.id == Some(node)).map(|voter| &voter.address);
    listed.or(advertised).map(|address| with_host_name(host, address.clone())).unwrap_or_default()
}

fn warn_of_insecure_listeners(config: &NodeConfig, node_authorizer: &NodeAuthorizer) {
    let open = Vec::from_iter(config.listeners.unauthenticated_public_names()).join(", ");
    if !open.is_empty() {
        tracing::warn!("these listeners are open to the network and require no authentication: {open}");
    }
    if [&node_authorizer.to_brokers, &node_authorizer.to_controllers]
        .into_iter()
        .any(|identity| node_authorizer.accepts_any_principal(&identity.current()))
    {
        tracing::warn!("any client that is let in could act as a node; name the nodes in super.users");
    }
}
