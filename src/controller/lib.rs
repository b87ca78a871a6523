//! The control plane: the decisions of `floodmark-metadata` run on the quorum, and each node's link to whichever
//! voter is the active controller.
//!
//! All of it runs on the control plane's thread. It hands the data path immutable images and shares no lock with it.
//! This crate knows nothing of logs or of clients.

mod active;
mod announce;
mod backup;
mod describe;
mod feed;
mod formation;
mod heart;
mod link;
mod liveness;
mod monitor;
pub mod protocol;
mod pulse;
mod seats;
pub mod timeline;
mod transport;
mod vitals;
mod voter;
mod waiting;

use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_host::{Fatal, Host, Plane};
use floodmark_metrics::Histogram;
use floodmark_peer::Peers;
use floodmark_security::Kinship;
use floodmark_wire::FormatLevel;

pub use backup::MetadataBackup;
pub use feed::{Feed, Update};
pub use heart::Heart;
pub use link::Link;
pub use protocol::{Introduction, Member, QuorumReport, Seat};
pub use pulse::{Outlook, Pulse};
use timeline::Timeline;
pub use vitals::Vitals;
pub use voter::{Voter, VoterOptions};
pub use waiting::explain_wait;

/// What every part of a node's control plane shares.
#[derive(Clone)]
pub struct Control {
    /// Spawns onto the control plane.
    pub host: Host,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub feed: Arc<Feed>,
    pub pulse: Arc<Pulse>,
    pub vitals: Arc<Vitals>,
    pub timeline: Arc<Timeline>,
    /// Of the batches that this node has committed as the controller.
    pub commit_times: Arc<Histogram>,
    pub fatal: Fatal,
}

impl Control {
    pub fn new(host: &Host, config: NodeConfig, kinship: Kinship, newest_format: FormatLevel) -> Self {
        let host = host.on(Plane::Control);
        let fatal = Fatal::default();
        let peers = Arc::new(Peers::new(host.clone(), kinship, newest_format, fatal.clone()));
        let timeline = Arc::new(Timeline::new(host.clone()));
        Self {
            feed: Arc::new(Feed::new(host.clone(), peers.clone(), timeline.clone())),
            timeline,
            commit_times: Arc::default(),
            peers,
            pulse: Arc::new(Pulse::new(config.timers)),
            vitals: Arc::default(),
            fatal,
            config: Arc::new(config),
            host,
        }
    }
}
