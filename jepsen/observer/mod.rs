//! Threads that poll every node for its metadata and the quorum's state, so that the nemesis can aim faults and wait
//! for their effects. Another thread restarts nodes that crash.

mod observed_cluster;

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::{DescribeQuorumRequest, MetadataRequest};
use serde::{Deserialize, Serialize};

pub use self::observed_cluster::{CONTROLLER, COORDINATOR, ObservedCluster, ObservedTopic};
use crate::Node;
use crate::clients::socket::{NodeSocket, protocol_string};
use crate::history::HistoryEvent;
use crate::run::Run;

const INTERVAL: Duration = Duration::from_millis(100);

/// A new leader epoch, as first reported by any node.
#[derive(Clone, Serialize, Deserialize)]
pub struct LeaderChange {
    /// The name of a partition, or `controller`.
    pub of: String,
    pub epoch: i32,
    pub leader: Option<Node>,
}

impl HistoryEvent for LeaderChange {
    const KIND: &str = "leader";
}

/// Starts the observer's threads, which run until the process ends.
pub fn start(run: &Arc<Run>) {
    for node in run.setup.node_ids() {
        run.spawn(move |run| match watch_metadata(run, node) {});
        run.spawn(move |run| match watch_quorum(run, node) {});
    }
    run.spawn(|run| watch_processes(run));
}

fn watch_metadata(run: &Run, node: Node) -> Infallible {
    let mut socket = NodeSocket::to(run, node);
    let request = MetadataRequest::default().with_topics(None);
    loop {
        let requested_at = run.history.now();
        if let Ok(response) = socket.call(&request, 12) {
            let changes = run.observed.lock().apply_metadata(&run.setup, node, requested_at, &response);
            for change in &changes {
                run.history.record(change);
            }
        }
        sleep(INTERVAL);
    }
}

fn watch_quorum(run: &Run, node: Node) -> Infallible {
    let topic = TopicData::default().with_topic_name(protocol_string("__cluster_metadata"));
    let request =
        DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![PartitionData::default()])]);
    let mut socket = NodeSocket::to(run, node);
    loop {
        let requested_at = run.history.now();
        // Errors are expected while the node is down or isolated, and count as an empty response.
        let topics = socket.call(&request, 0).unwrap_or_default().topics;
        for quorum in topics.iter().flat_map(|topic| &topic.partitions).filter(|quorum| quorum.error_code == 0) {
            let change = run.observed.lock().apply_quorum(requested_at, quorum);
            if let Some(change) = change {
                run.history.record(&change);
            }
        }
        sleep(run.setup.nodes as u32 * INTERVAL);
    }
}

fn watch_processes(run: &Run) -> Result<()> {
    loop {
        record_crashes(run)?;
        sleep(10 * INTERVAL);
    }
}

/// Restarts the nodes that have crashed, and records each crash in the history.
pub fn record_crashes(run: &Run) -> Result<()> {
    for crash in run.cluster.restart_crashed()? {
        run.print_progress(&format!("node {} has crashed ({})", crash.node, crash.status));
        run.history.record(&crash);
    }
    Ok(())
}
