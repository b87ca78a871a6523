//! Injects faults into a local cluster, and ends them. Start reading at [`Chaos::apply`].

mod active_faults;
mod fault;
mod ledger;
mod node_lifecycle;
mod observer;
mod request_rule;
mod schedule;
mod status;
mod target;
mod timeline;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use floodmark_faults::protocol::Query;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use active_faults::{ActiveFaults, Endpoint, MAX_REQUEST_RULES};
pub use fault::{Fault, RequestFaults};
pub use ledger::{ProducerRisk, WriteLedger};
use observer::Observation;
pub use schedule::run_schedule;
pub use status::{ChaosStatus, LinkStatus, NodeReport, NodeState, RequestRuleStatus};
pub use target::{LinkEnd, PartitionTarget, Target};
use timeline::Timeline;
pub use timeline::TimelineEntry;

use crate::cluster::{Incarnation, LocalCluster, chaos_directory};

/// The faults of one cluster.
pub struct Chaos {
    pub cluster: Arc<LocalCluster>,
    faults: Mutex<ActiveFaults>,
    /// Held while faults are sent to the nodes, and while a node is started or wiped. So no node misses a change, or
    /// gets two in the wrong order. Nothing holds it while it waits for the cluster.
    change_lock: tokio::sync::Mutex<()>,
    /// The voters that have been wiped, and have not been seen with a vote since.
    wiped_voters: Mutex<BTreeSet<u16>>,
    timeline: Mutex<Timeline>,
    next_rule_number: AtomicU64,
}

/// What a [`Fault`] has done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppliedFault {
    pub description: String,
    /// The id of the node, for a fault that names one.
    pub node: Option<u16>,
}

impl Chaos {
    pub fn new(cluster: Arc<LocalCluster>) -> Self {
        Self {
            cluster,
            faults: Mutex::default(),
            change_lock: Default::default(),
            wiped_voters: Mutex::default(),
            timeline: Mutex::new(Timeline::new()),
            next_rule_number: AtomicU64::new(0),
        }
    }

    /// Returns once `fault` is in effect.
    pub async fn apply(&self, fault: Fault) -> Result<AppliedFault> {
        let on_node = |id, description| AppliedFault { description, node: Some(id) };
        let on_cluster = |description| AppliedFault { description, node: None };
        self.require_no_node_started_by_hand().await?;
        let applied = match fault {
            Fault::Kill { node } => {
                let id = self.resolve(&node).await?;
                on_node(id, self.kill(id).await?)
            }
            Fault::Stop { node } => {
                let id = self.resolve(&node).await?;
                on_node(id, self.stop(id).await?)
            }
            Fault::Start { node: id } => on_node(id, self.start(id).await?),
            Fault::Pause { node } => {
                let id = self.resolve(&node).await?;
                ensure!(self.cluster.node(id)?.incarnation().is_some(), "node {id} is down, and cannot be paused");
                self.change(|faults| faults.paused.insert(id)).await?;
                on_node(id, format!("paused node {id}"))
            }
            Fault::Resume { node: id } => {
                ensure!(self.cluster.node(id)?.incarnation().is_some(), "node {id} is down; start it instead");
                let was_paused = self.change(|faults| faults.paused.remove(&id)).await?;
                on_node(id, if was_paused { format!("resumed node {id}") } else { format!("node {id} was not paused") })
            }
            Fault::Isolate { node } => {
                let id = self.resolve(&node).await?;
                self.change_links_of(Endpoint::Node(id), ActiveFaults::cut_both_ways).await?;
                on_node(id, format!("isolated node {id} from the other nodes"))
            }
            Fault::Cut { from, to, one_way } => on_cluster(self.cut(&from, &to, one_way).await?),
            Fault::Delay { from, to, ms } => on_cluster(self.delay(&from, to.as_ref(), ms).await?),
            Fault::Reconnect { from, to } => {
                let (from, to) = self.resolve_link(&from, &to).await?;
                self.change(|faults| faults.reconnect(from, to)).await?;
                on_cluster(format!("reconnected {from} and {to}"))
            }
            Fault::SlowDisk { node, ms } => {
                let id = self.resolve(&node).await?;
                self.change(|faults| faults.flush_delays_ms.insert(id, ms)).await?;
                on_node(id, format!("slowed each flush of node {id} by {ms} ms"))
            }
            Fault::FillDisk { node } => {
                let id = self.resolve(&node).await?;
                self.change(|faults| faults.full_disks.insert(id)).await?;
                on_node(id, format!("filled the disk of node {id}"))
            }
            Fault::Wipe { node } => {
                let id = self.resolve(&node).await?;
                on_node(id, self.wipe(id).await?)
            }
            Fault::Requests(requests) => on_cluster(self.add_request_rule(&requests).await?),
            Fault::Rebalance { group } => {
                let nothing =
                    group.as_ref().map_or("no group has members".to_owned(), |id| format!("{id:?} has no members"));
                let groups = self.ask_coordinators(Query::Rebalance(group), nothing).await?;
                on_cluster(format!("started a rebalance of {groups}"))
            }
            Fault::TimeOutTransaction { id } => {
                let nothing = id
                    .as_ref()
                    .map_or("no transaction is open".to_owned(), |id| format!("{id:?} has no open transaction"));
                let ids = self.ask_coordinators(Query::TimeOutTransactions(id), nothing).await?;
                on_cluster(format!("timed out the transaction of {ids}"))
            }
            Fault::ElectUnclean { partition } => {
                self.ask_best_informed::<()>(Query::ElectUnclean((&partition).into())).await?;
                let id = self.resolve(&Target::Leader(partition.clone())).await?;
                on_node(id, format!("made node {id} the leader of {partition} by an unclean election"))
            }
            Fault::Heal {} => on_cluster(self.heal().await?),
        };
        self.timeline.lock().record(applied.description.clone());
        Ok(applied)
    }

    /// Counts the timeline's times from now.
    pub fn start_timeline(&self) {
        *self.timeline.lock() = Timeline::new();
    }

    pub fn timeline(&self) -> Vec<TimelineEntry> {
        self.timeline.lock().entries()
    }

    /// Sends `query` to the node with the newest view of the cluster that is not paused.
    pub async fn ask_best_informed<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        let observation = Observation::take(&self.cluster).await;
        let (node, _) = observation.best_informed(|id| self.is_awake(id)).context("every node is down or paused")?;
        node.connection.query(query).await
    }

    fn is_awake(&self, id: u16) -> bool {
        !self.faults.lock().paused.contains(&id)
    }

    async fn resolve(&self, target: &Target) -> Result<u16> {
        observer::resolve(&self.cluster, target, |id| self.is_awake(id)).await
    }

    async fn resolve_end(&self, end: &LinkEnd) -> Result<Endpoint> {
        match end {
            LinkEnd::Node(target) => self.resolve(target).await.map(Endpoint::Node),
            LinkEnd::Clients => Ok(Endpoint::Clients),
        }
    }

    async fn resolve_link(&self, from: &LinkEnd, to: &LinkEnd) -> Result<(Endpoint, Endpoint)> {
        let from = self.resolve_end(from).await?;
        let to = self.resolve_end(to).await?;
        ensure!(from != to, "both ends of the link are {from}");
        Ok((from, to))
    }

    /// Changes the active faults, and waits until every running node has put them into effect.
    async fn change<T>(&self, change: impl FnOnce(&mut ActiveFaults) -> T) -> Result<T> {
        let _changing = self.change_lock.lock().await;
        let result = change(&mut self.faults.lock());
        let faults = self.faults.lock().clone();
        let send = async |(id, node): (u16, Arc<Incarnation>)| {
            let sent = node.connection.set_faults(faults.for_node(id, self.cluster.nodes())).await;
            sent.with_context(|| format!("the change is not yet in effect on node {id}"))
        };
        try_join_all(self.cluster.running().into_iter().map(send)).await?;
        Ok(result)
    }

    /// Changes the link between `end` and each node other than itself.
    async fn change_links_of(
        &self,
        end: Endpoint,
        change: impl Fn(&mut ActiveFaults, Endpoint, Endpoint),
    ) -> Result<()> {
        let nodes = self.cluster.nodes().iter().map(|node| Endpoint::Node(node.id));
        let others = Vec::from_iter(nodes.filter(|&other| other != end));
        ensure!(!others.is_empty(), "{end} is the only node, so it has no link to another");
        self.change(|faults| {
            for other in others {
                change(faults, end, other);
            }
        })
        .await
    }

    async fn cut(&self, from: &LinkEnd, to: &LinkEnd, is_one_way: bool) -> Result<String> {
        let (from, to) = self.resolve_link(from, to).await?;
        if is_one_way {
            self.change(|faults| faults.cuts.insert((from, to))).await?;
            return Ok(format!("cut the link from {from} to {to}"));
        }
        self.change(|faults| faults.cut_both_ways(from, to)).await?;
        Ok(format!("cut the link between {from} and {to}"))
    }

    async fn delay(&self, from: &LinkEnd, to: Option<&LinkEnd>, ms: u32) -> Result<String> {
        let Some(to) = to else {
            let from = self.resolve_end(from).await?;
            self.change_links_of(from, |faults, from, to| faults.set_delay(from, to, ms)).await?;
            return Ok(format!("delayed the links between {from} and the nodes by {ms} ms"));
        };
        let (from, to) = self.resolve_link(from, to).await?;
        self.change(|faults| faults.set_delay(from, to, ms)).await?;
        Ok(format!("delayed the link between {from} and {to} by {ms} ms"))
    }

    async fn add_request_rule(&self, requests: &RequestFaults) -> Result<String> {
        let has_room = self.faults.lock().make_room_for_request_rule();
        ensure!(has_room, "{MAX_REQUEST_RULES} request faults are in effect; heal them first");
        let number = self.next_rule_number.fetch_add(1, Relaxed);
        let rule = requests.to_rule(chaos_directory(self.cluster.data_dir()).join(format!("hits-{number}")))?;
        fs::write(&rule.hit_file, "").with_context(|| format!("cannot write {}", rule.hit_file.display()))?;
        let description = requests.describe();
        self.change(|faults| faults.request_rules.push((rule, description.clone()))).await?;
        Ok(format!("began to {description}"))
    }

    /// Has every node act on what it coordinates, and lists the ids that they have acted on. Fails with
    /// `nothing_to_do` if there are none.
    async fn ask_coordinators(&self, query: Query, nothing_to_do: String) -> Result<String> {
        let awake = self.cluster.running().into_iter().filter(|&(id, _)| self.is_awake(id));
        let ask = async |(id, node): (u16, Arc<Incarnation>)| {
            node.connection.query::<Vec<String>>(query.clone()).await.with_context(|| format!("node {id}"))
        };
        let mut ids = Vec::new();
        let mut problems = String::new();
        for reply in join_all(awake.map(ask)).await {
            match reply {
                Ok(acted_on) => ids.extend(acted_on.iter().map(|id| format!("{id:?}"))),
                Err(error) => problems += &format!(", unless it is on {error:#}"),
            }
        }
        for node in self.cluster.nodes() {
            if node.incarnation().is_none() || !self.is_awake(node.id) {
                problems += &format!(", unless it is on node {}, which is down or paused", node.id);
            }
        }
        if ids.is_empty() {
            bail!("{nothing_to_do}{problems}");
        }
        Ok(ids.join(", "))
    }

    async fn heal(&self) -> Result<String> {
        for (_, node) in self.cluster.running() {
            node.continue_process();
        }
        for (rule, _) in self.change(std::mem::take).await?.request_rules {
            match fs::remove_file(&rule.hit_file) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed.with_context(|| format!("cannot remove {}", rule.hit_file.display()))?,
            }
        }
        for node in self.cluster.nodes() {
            self.start_if_down(node.id).await?;
        }
        observer::wait_until_recovered(&self.cluster).await?;
        self.wiped_voters.lock().clear();
        Ok("healed the cluster".to_owned())
    }
}
