//! Asks the nodes who has which role, and waits for them to become ready. It uses their sockets to the supervisor, which
//! no fault touches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use floodmark_faults::protocol::{NodeStatus, Query};
use floodmark_wire::NodeId;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::target::Target;
use crate::cluster::{Incarnation, LocalCluster};

pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A node answers at once unless a signal has stopped its process.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a role may take to pass to a node that is running.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(5);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);

/// What the running nodes have said of themselves, at about one moment.
pub struct Observation {
    /// Each running node with its status, or the reason why it gave none.
    pub nodes: BTreeMap<u16, (Arc<Incarnation>, Result<NodeStatus, String>)>,
}

impl Observation {
    pub async fn take(cluster: &LocalCluster) -> Self {
        let running = cluster.running();
        let statuses = join_all(running.iter().map(|(_, node)| ask_status(node))).await;
        Self { nodes: running.into_iter().zip(statuses).map(|((id, node), status)| (id, (node, status))).collect() }
    }

    /// The node with the newest view of the cluster, among those that pass `is_usable`.
    pub fn best_informed(&self, is_usable: impl Fn(u16) -> bool) -> Option<(&Arc<Incarnation>, &NodeStatus)> {
        let usable = self.nodes.iter().filter(|&(&id, _)| is_usable(id));
        let answered = usable.filter_map(|(_, (node, status))| Some((node, status.as_ref().ok()?)));
        answered.max_by_key(|(_, status)| (status.term, status.metadata_version, status.not_ready.is_none()))
    }

    /// `None` while the last known controller is down.
    pub fn controller(&self) -> Option<u16> {
        let (_, status) = self.best_informed(|_| true)?;
        self.running_node(status.controller)
    }

    fn running_node(&self, id: Option<NodeId>) -> Option<u16> {
        u16::try_from(id?.0).ok().filter(|id| self.nodes.contains_key(id))
    }

    /// Fails unless all `node_count` nodes serve clients, are in every ISR, and agree on the metadata.
    fn check_recovered(&self, node_count: usize) -> Result<(), String> {
        let newest_version = self.best_informed(|_| true).map(|(_, status)| status.metadata_version);
        for id in 1..=node_count as u16 {
            let problem = match self.nodes.get(&id) {
                None => Some("it is down"),
                Some((_, Err(problem))) => Some(problem.as_str()),
                Some((_, Ok(status))) if Some(status.metadata_version) != newest_version => {
                    Some("its metadata is behind")
                }
                Some((_, Ok(status))) => status.not_recovered.as_deref(),
            };
            if let Some(problem) = problem {
                return Err(format!("node {id} has not recovered: {problem}"));
            }
        }
        self.controller().map(drop).ok_or_else(|| "there is no controller".to_owned())
    }
}

async fn ask_status(node: &Incarnation) -> Result<NodeStatus, String> {
    let status = timeout(STATUS_TIMEOUT, node.connection.query(Query::Status)).await;
    status.map_err(|_| "it does not answer".to_owned())?.map_err(|error| error.to_string())
}

/// Finds the node that `target` names. If the node with that role is down, this waits for its successor.
pub async fn resolve(cluster: &LocalCluster, target: &Target, is_awake: impl Fn(u16) -> bool) -> Result<u16> {
    let query = match target {
        Target::Id(id) => return Ok(cluster.node(*id)?.id),
        Target::Controller => None,
        Target::Leader(partition) => Some(Query::Leader(partition.into())),
        Target::Coordinator(group) => Some(Query::Coordinator(group.clone())),
    };
    let deadline = Instant::now() + ELECTION_TIMEOUT;
    loop {
        let observation = Observation::take(cluster).await;
        let found = match (&query, observation.best_informed(&is_awake)) {
            (None, _) => observation.controller(),
            (Some(query), Some((node, _))) => {
                let holder = node.connection.query(query.clone()).await;
                observation.running_node(holder.with_context(|| format!("cannot find {:?}", target.to_string()))?)
            }
            (Some(_), None) => None,
        };
        match found {
            Some(id) => return Ok(id),
            None if Instant::now() >= deadline => bail!("no running node is {:?} now", target.to_string()),
            None => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Waits until the node serves clients, or `limit` has passed. Returns whether it does, and fails if it exits.
pub async fn wait_until_ready(id: u16, node: &Incarnation, limit: Duration) -> Result<bool> {
    let ready = async {
        while !node.connection.query::<NodeStatus>(Query::Status).await.is_ok_and(|status| status.not_ready.is_none()) {
            sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        exit = node.exited() => bail!("node {id} did not start: {}", exit.reason),
        outcome = timeout(limit, ready) => Ok(outcome.is_ok()),
    }
}

/// Waits until the cluster could take its next fault as well as its first. Fails if a node exits meanwhile.
pub async fn wait_until_recovered(cluster: &LocalCluster) -> Result<()> {
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    let watched = cluster.running();
    loop {
        let observation = Observation::take(cluster).await;
        let Err(problem) = observation.check_recovered(cluster.nodes().len()) else { return Ok(()) };
        if let Some((id, node)) = watched.iter().find(|(id, _)| !observation.nodes.contains_key(id)) {
            bail!("the faults have ended, but node {id} is down {}", node.exited().await.summary);
        }
        if Instant::now() >= deadline {
            bail!("the faults have ended, but after {RECOVERY_TIMEOUT:?} {problem}");
        }
        sleep(POLL_INTERVAL).await;
    }
}
