//! The active controller: decides, commits, and only then replies.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Sources, TopicConfig};
use floodmark_metadata::decide::{self, Command, Decision, Draft, LogReports};
use floodmark_metadata::{Change, Image, Record, Settings};
use floodmark_raft::{Batch, Quorum, QuorumError, Status};
use floodmark_wire::{ClusterId, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use crate::announce::announce;
use crate::monitor::Monitor;
use crate::protocol::Reply;
use crate::{Control, feed};

/// A broker that had to hand a partition over may well have to again, so it waits this much longer to get it back.
const DELAYS_AFTER_HANDOVER: u32 = 10;

/// If this node is not, or stops being, the active controller, the reply is dropped.
pub type Work = (Command, oneshot::Sender<Reply>);

/// Acts as the controller whenever this node leads the quorum.
pub async fn run(control: Control, quorum: Arc<Quorum>, monitor: Arc<Monitor>, mut queue: mpsc::Receiver<Work>) {
    let mut status = quorum.status();
    let is_leader = |status: &Status| status.leader == Some(quorum.voter());
    loop {
        let term = tokio::select! {
            biased;
            term = status.wait_for(|status| is_leader(status).then_some(status.term)) => term,
            _ = async { while queue.recv().await.is_some() {} } => return,
        };
        let controller = Controller {
            control: &control,
            quorum: &quorum,
            monitor: &monitor,
            allows_unclean_election: TopicConfig::new(Sources::of_node(&control.config.values)).allows_unclean_election,
            epoch_id: control.host.random(),
            reports: LogReports::default(),
            steady_since: BTreeMap::new(),
        };
        tokio::select! {
            biased;
            () = status.wait_until(|status| !is_leader(status) || status.term != term) => {}
            Err(error) = controller.lead(term, &mut queue) => {
                tracing::debug!("the controller pauses: {error}");
                sleep(control.config.timers.tick() / 2).await;
            }
        }
    }
}

struct Controller<'a> {
    control: &'a Control,
    quorum: &'a Quorum,
    monitor: &'a Monitor,
    /// As this node's file has it.
    allows_unclean_election: bool,
    /// Names, in the metadata's lineage, the versions that this controller decides.
    epoch_id: u64,
    reports: LogReports,
    /// Since when each active broker counts as steady, as far as this controller has seen.
    steady_since: BTreeMap<NodeId, Instant>,
}

impl Controller<'_> {
    async fn lead(mut self, term: u64, queue: &mut mpsc::Receiver<Work>) -> Result<(), QuorumError> {
        self.quorum.catch_up_as_leader().await?;
        tracing::info!("node {} is the active controller, in term {term}", self.quorum.voter());
        let (mut accusations, mut first) = (self.monitor.accusations.subscribe(), None);
        let (return_delay, mut next_return) = (self.control.config.leader_return_delay, Instant::now());
        loop {
            let is_return_due = next_return <= Instant::now();
            if let Some(delay) = return_delay.filter(|_| is_return_due) {
                next_return = Instant::now() + delay / 6;
            }
            let work = first.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok()));
            self.run_batch(work, is_return_due).await?;
            first = tokio::select! {
                biased;
                Some(work) = queue.recv() => Some(work),
                () = std::future::ready(()), if self.control.feed.image().needs_sweep() => None,
                () = accusations.next_change() => None,
                () = sleep_until(next_return), if return_delay.is_some() => None,
            };
        }
    }

    /// One batch is in flight at a time. All that queues behind it goes into the next.
    async fn run_batch(
        &mut self,
        mut queued: impl Iterator<Item = Work>,
        is_return_due: bool,
    ) -> Result<(), QuorumError> {
        let (Control { feed, host, config, .. }, image) = (self.control, self.control.feed.image());
        self.note_active_brokers(&image);
        let mut draft = Draft::new(Image::clone(&image), &mut self.reports, config.max_partitions, host.planted());
        if image.cluster_id.is_none() {
            let name = config.cluster_name.as_deref();
            draft.put(Record::ClusterId(name.map_or_else(|| ClusterId::random(host), ClusterId::named)));
            name.into_iter().for_each(|name| draft.put(Record::ClusterName(name.into())));
            draft.put(Record::FormatLevel(self.control.peers.formats().newest));
        }
        let controller_allows_unclean_election = self.allows_unclean_election;
        if image.settings.controller_allows_unclean_election != controller_allows_unclean_election {
            let settings = Settings { controller_allows_unclean_election, ..Settings::clone(&image.settings) };
            draft.put(Record::Settings(Arc::new(settings)));
        }
        for accusation in self.monitor.accusations.borrow().iter() {
            // It is refused only if the broker has begun a new life, which makes it moot.
            let _ = accusation.decide(&mut draft);
        }
        let mut replies = Vec::new();
        while !draft.is_full()
            && let Some((command, reply)) = queued.next()
        {
            if let (Command::AlterIsr(change), Some(delay)) = (&command, config.leader_return_delay)
                && change.proposals.iter().any(|(_, proposal)| proposal.successor.is_some())
            {
                self.steady_since.insert(change.leader.id, Instant::now() + DELAYS_AFTER_HANDOVER * delay);
            }
            if !reply.is_closed() {
                replies.push((reply, command.decide(&mut draft)));
            }
        }
        decide::sweep(&mut draft);
        if let Some(delay) = config.leader_return_delay.filter(|_| is_return_due) {
            let is_steady = |id| self.steady_since.get(&id).is_some_and(|since| since.elapsed() >= delay);
            decide::return_leaderships(&mut draft, is_steady);
        }

        let mut changes = draft.into_changes();
        let mut version = image.version;
        if !changes.is_empty() {
            if image.lineage.newest_epoch_id() != Some(self.epoch_id) {
                let lineage = image.lineage.with_epoch(self.epoch_id, version + 1);
                changes.push(Change::Put(Record::Lineage(Arc::new(lineage))));
            }
            let began = Instant::now();
            self.quorum
                .commit(Batch { based_on: version, changes: changes.iter().map(feed::encode).collect() })
                .await?;
            self.control.commit_times.observe(began.elapsed());
            version += 1;
            let after = feed.image();
            announce(&image, &after, &changes);
            self.note_active_brokers(&after);
        }
        for (reply, result) in replies {
            drop(reply.send(Reply::Done { result: result.map(Into::into), version }));
        }
        Ok(())
    }

    fn note_active_brokers(&mut self, image: &Image) {
        let since = |id| self.steady_since.get(&id).copied().unwrap_or_else(Instant::now);
        self.steady_since = image.active_brokers().map(|broker| (broker.id, since(broker.id))).collect();
    }
}
