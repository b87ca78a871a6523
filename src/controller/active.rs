//! The active controller: decides, commits, and only then replies.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{ConfigSources, TopicConfig};
use floodmark_metadata::decide::{self, Command, Decision, DraftBatch, LogReports};
use floodmark_metadata::{ClusterSettings, MetadataChange, MetadataImage, MetadataRecord};
use floodmark_raft::{ChangeBatch, Quorum, QuorumError, QuorumStatus};
use floodmark_wire::{ClusterId, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use crate::change_logging::log_committed_changes;
use crate::failure_detector::FailureDetector;
use crate::protocol::ControlResponse;
use crate::{ControlPlane, metadata_publisher};

/// A broker that had to hand a partition over may well have to again, so it waits this much longer to get it back.
const DELAYS_AFTER_HANDOVER: u32 = 10;

/// If this node is not, or stops being, the active controller, the reply is dropped.
pub type QueuedCommand = (Command, oneshot::Sender<ControlResponse>);

/// Acts as the controller whenever this node leads the quorum.
pub async fn run(
    control: ControlPlane,
    quorum: Arc<Quorum>,
    monitor: Arc<FailureDetector>,
    mut queue: mpsc::Receiver<QueuedCommand>,
) {
    let mut status = quorum.status();
    let is_leader = |status: &QuorumStatus| status.leader == Some(quorum.voter());
    loop {
        let term = tokio::select! {
            biased;
            term = status.wait_for(|status| is_leader(status).then_some(status.term)) => term,
            _ = async { while queue.recv().await.is_some() {} } => return,
        };
        let controller = ActiveController {
            control: &control,
            quorum: &quorum,
            failure_detector: &monitor,
            allows_unclean_election: TopicConfig::new(ConfigSources::of_node(&control.config.values))
                .allows_unclean_election,
            epoch_id: control.host.random(),
            log_reports: LogReports::default(),
            stable_since: BTreeMap::new(),
        };
        tokio::select! {
            biased;
            () = status.wait_until(|status| !is_leader(status) || status.term != term) => {}
            Err(error) = controller.lead(term, &mut queue) => {
                tracing::debug!("the controller pauses: {error}");
                sleep(control.config.timeouts.tick_interval() / 2).await;
            }
        }
    }
}

struct ActiveController<'a> {
    control: &'a ControlPlane,
    quorum: &'a Quorum,
    failure_detector: &'a FailureDetector,
    /// As this node's file has it.
    allows_unclean_election: bool,
    /// Names, in the metadata's lineage, the versions that this controller decides.
    epoch_id: u64,
    log_reports: LogReports,
    /// Since when each active broker counts as steady, as far as this controller has seen.
    stable_since: BTreeMap<NodeId, Instant>,
}

impl ActiveController<'_> {
    async fn lead(mut self, term: u64, queue: &mut mpsc::Receiver<QueuedCommand>) -> Result<(), QuorumError> {
        self.quorum.catch_up_as_leader().await?;
        tracing::info!("node {} is the active controller, in term {term}", self.quorum.voter());
        let (mut accusations, mut first) = (self.failure_detector.fencing_proposals.subscribe(), None);
        let (return_delay, mut next_return) = (self.control.config.preferred_leader_delay, Instant::now());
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
                () = std::future::ready(()), if self.control.metadata.image().needs_reconciliation() => None,
                () = accusations.next_change() => None,
                () = sleep_until(next_return), if return_delay.is_some() => None,
            };
        }
    }

    /// One batch is in flight at a time. All that queues behind it goes into the next.
    async fn run_batch(
        &mut self,
        mut queued: impl Iterator<Item = QueuedCommand>,
        is_return_due: bool,
    ) -> Result<(), QuorumError> {
        let (ControlPlane { metadata: feed, host, config, .. }, image) = (self.control, self.control.metadata.image());
        self.track_active_brokers(&image);
        let mut draft = DraftBatch::new(
            MetadataImage::clone(&image),
            &mut self.log_reports,
            config.max_partitions,
            host.planted_bugs(),
        );
        if image.cluster_id.is_none() {
            let name = config.cluster_name.as_deref();
            draft.put(MetadataRecord::ClusterId(name.map_or_else(|| ClusterId::random(host), ClusterId::from_name)));
            name.into_iter().for_each(|name| draft.put(MetadataRecord::ClusterName(name.into())));
            draft.put(MetadataRecord::FormatLevel(self.control.peers.format_levels().newest));
        }
        let controller_allows_unclean_election = self.allows_unclean_election;
        if image.settings.controller_allows_unclean_election != controller_allows_unclean_election {
            let settings =
                ClusterSettings { controller_allows_unclean_election, ..ClusterSettings::clone(&image.settings) };
            draft.put(MetadataRecord::Settings(Arc::new(settings)));
        }
        for accusation in self.failure_detector.fencing_proposals.borrow().iter() {
            // It is refused only if the broker has begun a new life, which makes it moot.
            let _ = accusation.decide(&mut draft);
        }
        let mut replies = Vec::new();
        while !draft.is_full()
            && let Some((command, reply)) = queued.next()
        {
            if let (Command::AlterIsr(change), Some(delay)) = (&command, config.preferred_leader_delay)
                && change.proposals.iter().any(|(_, proposal)| proposal.successor.is_some())
            {
                self.stable_since.insert(change.leader.id, Instant::now() + DELAYS_AFTER_HANDOVER * delay);
            }
            if !reply.is_closed() {
                replies.push((reply, command.decide(&mut draft)));
            }
        }
        decide::reconcile_partitions(&mut draft);
        if let Some(delay) = config.preferred_leader_delay.filter(|_| is_return_due) {
            let is_steady = |id| self.stable_since.get(&id).is_some_and(|since| since.elapsed() >= delay);
            decide::elect_preferred_leaders(&mut draft, is_steady);
        }

        let mut changes = draft.into_changes();
        let mut version = image.version;
        if !changes.is_empty() {
            if image.controller_history.newest_epoch_id() != Some(self.epoch_id) {
                let lineage = image.controller_history.with_epoch(self.epoch_id, version + 1);
                changes.push(MetadataChange::Put(MetadataRecord::ControllerHistory(Arc::new(lineage))));
            }
            let began = Instant::now();
            self.quorum
                .commit(ChangeBatch {
                    base_version: version,
                    changes: changes.iter().map(metadata_publisher::encode_change).collect(),
                })
                .await?;
            self.control.commit_times.observe(began.elapsed());
            version += 1;
            let after = feed.image();
            log_committed_changes(&image, &after, &changes);
            self.track_active_brokers(&after);
        }
        for (reply, result) in replies {
            drop(reply.send(ControlResponse::Done { result: result.map(Into::into), version }));
        }
        Ok(())
    }

    fn track_active_brokers(&mut self, image: &MetadataImage) {
        let since = |id| self.stable_since.get(&id).copied().unwrap_or_else(Instant::now);
        self.stable_since = image.active_brokers().map(|broker| (broker.id, since(broker.id))).collect();
    }
}
