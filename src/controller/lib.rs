//! The control plane: the decisions of `floodmark-metadata` run on the quorum, and each node's link to whichever
//! voter is the active controller.
//!
//! All of it runs on the control plane's thread. It hands the data path immutable images and shares no lock with it.
//! This crate knows nothing of logs or of clients.

mod active;
mod backup;
mod change_logging;
mod client;
mod cluster_health;
mod describe;
mod failure_detector;
mod formation;
mod heartbeat_sender;
mod liveness;
mod membership;
mod metadata_publisher;
pub mod protocol;
mod stall_watchdog;
pub mod timeline;
mod transport;
mod voter;
mod waiting;

use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_host::{FatalSignal, Host, Plane};
use floodmark_metrics::Histogram;
use floodmark_peer::Peers;
use floodmark_security::NodeAuthorizer;
use floodmark_wire::FormatLevel;

pub use backup::MetadataBackup;
pub use client::ControllerClient;
pub use cluster_health::{ClusterHealth, HealthView};
pub use heartbeat_sender::HeartbeatSender;
pub use metadata_publisher::{MetadataPublisher, MetadataUpdate};
pub use protocol::{HeartbeatHello, QuorumMember, QuorumReport, VoterSelector};
pub use stall_watchdog::StallWatchdog;
use timeline::Timeline;
pub use voter::{Voter, VoterOptions};
pub use waiting::log_while_waiting;

/// What every part of a node's control plane shares.
#[derive(Clone)]
pub struct ControlPlane {
    /// Spawns onto the control plane.
    pub host: Host,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub metadata: Arc<MetadataPublisher>,
    pub health: Arc<ClusterHealth>,
    pub watchdog: Arc<StallWatchdog>,
    pub timeline: Arc<Timeline>,
    /// Of the batches that this node has committed as the controller.
    pub commit_times: Arc<Histogram>,
    pub fatal: FatalSignal,
}

impl ControlPlane {
    pub fn new(host: &Host, config: NodeConfig, kinship: NodeAuthorizer, newest_format: FormatLevel) -> Self {
        let host = host.on_plane(Plane::Control);
        let fatal = FatalSignal::default();
        let peers = Arc::new(Peers::new(host.clone(), kinship, newest_format, fatal.clone()));
        let timeline = Arc::new(Timeline::new(host.clone()));
        Self {
            metadata: Arc::new(MetadataPublisher::new(host.clone(), peers.clone(), timeline.clone())),
            timeline,
            commit_times: Arc::default(),
            peers,
            health: Arc::new(ClusterHealth::new(config.timeouts)),
            watchdog: Arc::default(),
            fatal,
            config: Arc::new(config),
            host,
        }
    }
}
