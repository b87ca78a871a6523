//! The control plane: the active controller, failure detection, and each node's client for the controller.
//!
//! A node with the controller role is a [`Voter`] in the Raft quorum, and the quorum's leader is the active controller.
//! It runs the decisions of `floodmark-metadata` and commits their changes. Every node reaches it through a
//! [`ControllerClient`], and gets the committed metadata from its own [`MetadataPublisher`].
//!
//! All of this runs on the control plane's thread, which hands immutable metadata images to the data plane and never
//! waits for it. This crate knows nothing of partition logs or of Kafka clients.
//!
//! # A failover
//!
//! 1. Every node sends heartbeats to every voter (`heartbeat_sender.rs`).
//! 2. When a broker dies, each voter's failure detector (`failure_detector.rs`, `liveness.rs`) sees its connection
//!    close and a new one refused, or hears nothing for a session timeout. It proposes fencing the broker.
//! 3. The active controller (`active.rs`) takes its own detector's proposal, fences the broker, and elects new leaders
//!    for its partitions (`decide/elections.rs` in `floodmark-metadata`). It commits all that through Raft.
//! 4. Each node applies the committed changes (`metadata_publisher.rs`), and `floodmark-replication` gives the replicas
//!    their new roles.
//!
//! If the dead node was the controller, the other voters first elect a new one, which acts on what its own failure
//! detector has already seen.

mod active;
mod backup;
mod change_logging;
mod client;
mod cluster_health;
mod describe;
mod event_observer;
mod event_reporter;
mod failure_detector;
mod formation;
mod heartbeat_sender;
mod liveness;
mod membership;
mod metadata_publisher;
pub mod protocol;
mod stall_watchdog;
mod tasks;
mod timeouts;
mod transport;
mod voter;
mod waiting;

use std::sync::{Arc, OnceLock};

use floodmark_config::NodeConfig;
use floodmark_host::{FatalSignal, Host, Plane, watch};
use floodmark_metrics::Histogram;
use floodmark_peer::Peers;
use floodmark_security::{AccessEntry, NodeAuthorizer};
use floodmark_wire::FormatLevel;

pub use backup::MetadataBackup;
pub use client::ControllerClient;
pub use cluster_health::{ClusterHealth, HealthView};
pub use event_observer::{EventObserver, EventTotals};
pub use event_reporter::EventReporter;
pub use heartbeat_sender::HeartbeatSender;
pub use metadata_publisher::{MetadataPublisher, MetadataUpdate};
pub use protocol::{HeartbeatHello, QuorumMember, QuorumReport, VoterSelector};
pub use stall_watchdog::StallWatchdog;
pub use timeouts::FailureTimeouts;
pub use voter::{Voter, VoterOptions};
pub use waiting::log_while_waiting;

/// The state that every part of a node's control plane shares. Clones are cheap.
#[derive(Clone)]
pub struct ControlPlane {
    /// Spawns onto the control plane.
    pub host: Host,
    /// The settings that the node started with.
    pub config: Arc<NodeConfig>,
    /// Those settings, with the ones that have been set at run time.
    pub live_config: watch::Sender<Arc<NodeConfig>>,
    /// What a format step has left in the node's directories, if it has not been part of a cluster yet.
    pub formatted: Arc<OnceLock<Formatted>>,
    pub timeouts: FailureTimeouts,
    pub peers: Arc<Peers>,
    /// This node's copy of the committed metadata.
    pub metadata: Arc<MetadataPublisher>,
    /// What the voters' heartbeat responses say about the cluster, ahead of the metadata.
    pub health: Arc<ClusterHealth>,
    pub watchdog: Arc<StallWatchdog>,
    pub event_observer: Arc<EventObserver>,
    pub event_reporter: Arc<EventReporter>,
    /// How long each batch took to commit, while this node was the active controller.
    pub commit_times: Arc<Histogram>,
    /// Raising this stops the node.
    pub fatal: FatalSignal,
}

/// What a new cluster is to begin with.
pub struct Formatted {
    pub cluster_name: String,
    /// SCRAM credentials.
    pub users: Vec<AccessEntry>,
}

impl ControlPlane {
    /// The id that the node's settings or a format step have given its cluster.
    pub fn expected_cluster_name(&self) -> Option<&str> {
        self.config.cluster_name.as_deref().or_else(|| Some(&self.formatted.get()?.cluster_name))
    }

    pub fn new(
        host: &Host,
        config: Arc<NodeConfig>,
        node_authorizer: NodeAuthorizer,
        newest_format: FormatLevel,
    ) -> Self {
        let host = host.on_plane(Plane::Control);
        let fatal = FatalSignal::default();
        let peers = Arc::new(Peers::new(host.clone(), node_authorizer, newest_format, fatal.clone()));
        let event_observer = Arc::new(EventObserver::default());
        let timeouts = FailureTimeouts::new(config.session);
        Self {
            metadata: Arc::new(MetadataPublisher::new(host.clone(), peers.clone(), event_observer.clone())),
            event_observer,
            event_reporter: Arc::new(EventReporter::new(host.clone())),
            commit_times: Arc::default(),
            peers,
            health: Arc::new(ClusterHealth::new(timeouts)),
            timeouts,
            watchdog: Arc::default(),
            fatal,
            live_config: watch::Sender::new(config.clone()),
            formatted: Arc::default(),
            config,
            host,
        }
    }
}
