//! The faults that end a node, and starting it again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;

use super::Chaos;
use super::observer::{self, Observation};
use crate::cluster::{ClusterNode, Incarnation};

/// How long `start` waits for a node that no fault should keep from becoming ready.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long `start` waits for any other node. That is enough for it to fail, if it cannot run at all.
const HINDERED_START_TIMEOUT: Duration = Duration::from_secs(1);
/// A clean shutdown flushes the logs, so a slow disk can make it last any time.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

impl Chaos {
    /// No fault reaches a node of `floodmark serve`, so a fault would be in effect only in part.
    pub(super) async fn require_no_node_started_by_hand(&self) -> Result<()> {
        let _no_node_starts = self.change_lock.lock().await;
        for node in self.cluster.nodes().iter().filter(|node| node.incarnation().is_none()) {
            let id = node.id;
            ensure!(
                !self.cluster.directory.is_node_locked(id),
                "node {id} was started by hand, and no fault reaches it; stop it, and run `floodmark chaos start {id}`"
            );
        }
        Ok(())
    }

    pub(super) async fn kill(&self, id: u16) -> Result<String> {
        let Some(node) = self.cluster.node(id)?.incarnation() else { return Ok(format!("node {id} was down already")) };
        node.kill().await;
        self.faults.lock().paused.remove(&id);
        Ok(format!("killed node {id}"))
    }

    pub(super) async fn stop(&self, id: u16) -> Result<String> {
        let Some(node) = self.cluster.node(id)?.incarnation() else { return Ok(format!("node {id} was down already")) };
        node.continue_process();
        self.change(|faults| faults.paused.remove(&id)).await?;
        node.request_stop();
        wait_until_stopped(id, &node).await?;
        Ok(format!("stopped node {id}"))
    }

    pub(super) async fn wipe(&self, id: u16) -> Result<String> {
        let _changing = self.change_lock.lock().await;
        if self.voters().any(|voter| voter.id == id) {
            self.give_up_vote(id).await?;
        }
        self.kill(id).await?;
        self.cluster.directory.wipe_data_directory(id)?;
        Ok(format!("killed node {id} and deleted its data"))
    }

    /// Notes that a voter is about to lose its metadata. That is refused if too few would be left to elect a controller,
    /// because nothing could heal the cluster then.
    async fn give_up_vote(&self, id: u16) -> Result<()> {
        let observation = Observation::take(&self.cluster).await;
        let has_vote = |id: &u16| {
            observation.nodes.get(id).is_some_and(|(_, status)| status.as_ref().is_ok_and(|status| !status.awaits_vote))
        };
        let mut wiped_voters = self.wiped_voters.lock();
        wiped_voters.retain(|id| !has_vote(id));
        let voters_left = self.voters().filter(|voter| voter.id != id && !wiped_voters.contains(&voter.id)).count();
        // The only node of a cluster starts a new one.
        let is_only_node = self.cluster.nodes().len() == 1;
        ensure!(
            is_only_node || 2 * voters_left > self.voters().count(),
            "wiping node {id} would leave no majority of the voters with the metadata, and nothing could heal that"
        );
        wiped_voters.insert(id);
        Ok(())
    }

    pub(super) async fn start(&self, id: u16) -> Result<String> {
        let Some(node) = self.start_if_down(id).await? else {
            let state = if self.is_awake(id) { "was running already" } else { "is paused; resume it instead" };
            return Ok(format!("node {id} {state}"));
        };
        let limit = if self.can_become_ready(id) { START_TIMEOUT } else { HINDERED_START_TIMEOUT };
        let is_ready = observer::wait_until_ready(id, &node, limit).await?;
        Ok(if is_ready { format!("started node {id}") } else { format!("started node {id}, which is not ready yet") })
    }

    /// Starts the node if it is down, or once it has stopped if it is stopping. Returns `None` if it is running.
    pub(super) async fn start_if_down(&self, id: u16) -> Result<Option<Arc<Incarnation>>> {
        let node = self.cluster.node(id)?;
        if let Some(ending) = node.incarnation().filter(|incarnation| incarnation.is_ending()) {
            wait_until_stopped(id, &ending).await?;
        }
        let _changing = self.change_lock.lock().await;
        if node.incarnation().is_some() {
            return Ok(None);
        }
        self.faults.lock().paused.remove(&id);
        let faults = self.faults.lock().for_node(id, self.cluster.nodes());
        self.cluster.start_node(id, faults).map(Some)
    }

    /// Whether the faults leave the node and a majority of the voters alone.
    fn can_become_ready(&self, id: u16) -> bool {
        let faults = self.faults.lock();
        let working = self.voters().filter(|voter| voter.incarnation().is_some() && faults.leaves_working(voter.id));
        faults.leaves_working(id) && 2 * working.count() > self.voters().count()
    }

    fn voters(&self) -> impl Iterator<Item = &ClusterNode> {
        self.cluster.nodes().iter().filter(|node| node.controller_port.is_some())
    }
}

async fn wait_until_stopped(id: u16, node: &Incarnation) -> Result<()> {
    let exit = timeout(STOP_TIMEOUT, node.exited()).await.ok();
    exit.map(drop).with_context(|| format!("node {id} is still shutting down after {STOP_TIMEOUT:?}; heal or kill it"))
}
