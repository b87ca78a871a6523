//! The active controller's loop. It runs queued commands against a draft of the metadata, commits the resulting changes
//! through Raft as one batch, and only then responds.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{ConfigSources, TopicConfig};
use floodmark_metadata::decide::{self, Command, Decision, DraftBatch, LogReports};
use floodmark_metadata::timeline::{Actor, Event, EventDetail};
use floodmark_metadata::{ClusterSettings, MetadataChange, MetadataImage, MetadataRecord};
use floodmark_raft::{ChangeBatch, Quorum, QuorumError, QuorumStatus};
use floodmark_wire::{ClusterId, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use crate::change_logging::log_committed_changes;
use crate::failure_detector::FailureDetector;
use crate::protocol::ControlResponse;
use crate::{ControlPlane, metadata_publisher};

/// A broker that had to hand a partition over may well have to again. It waits this many extra preferred-leader delays
/// before it is given its partitions back.
const DELAYS_AFTER_HANDOVER: u32 = 10;

/// A command, and where to send its response. If this node is not, or stops being, the active controller, the sender is
/// dropped with no response.
pub struct QueuedCommand {
    pub command: Command,
    pub actor: Option<Actor>,
    pub response_sender: oneshot::Sender<ControlResponse>,
}

/// Acts as the controller whenever this node leads the quorum.
pub async fn run(
    control: ControlPlane,
    quorum: Arc<Quorum>,
    failure_detector: Arc<FailureDetector>,
    mut queue: mpsc::Receiver<QueuedCommand>,
) {
    let mut status = quorum.status();
    let is_leader = |status: &QuorumStatus| status.leader == Some(quorum.voter());
    loop {
        // Until this node leads, every command is dropped, so that its caller looks for the controller elsewhere.
        let term = tokio::select! {
            biased;
            term = status.wait_for(|status| is_leader(status).then_some(status.term)) => term,
            _ = async { while queue.recv().await.is_some() {} } => return,
        };
        let controller = ActiveController {
            control: &control,
            quorum: &quorum,
            failure_detector: &failure_detector,
            allows_unclean_election: TopicConfig::new(ConfigSources::of_node(&control.config.values))
                .allows_unclean_election,
            epoch_id: control.host.random(),
            log_reports: LogReports::default(),
            stable_since: BTreeMap::new(),
            own_election: None,
        };
        tokio::select! {
            biased;
            () = status.wait_until(|status| !is_leader(status) || status.term != term) => {}
            Err(error) = controller.lead(term, &mut queue) => {
                tracing::debug!("the controller pauses: {error}");
                sleep(control.timeouts.tick_interval() / 2).await;
            }
        }
    }
}

/// The controller's state for one period of leading the quorum. Nothing in it is stored.
struct ActiveController<'a> {
    control: &'a ControlPlane,
    quorum: &'a Quorum,
    failure_detector: &'a FailureDetector,
    /// `unclean.leader.election.enable` in this node's properties file.
    allows_unclean_election: bool,
    /// The random id under which the controller history lists the versions that this controller decides.
    epoch_id: u64,
    log_reports: LogReports,
    /// The time from which each active broker counts as stable, as far as this controller has seen. A broker gets back
    /// its preferred leaderships only once it has been stable for a while.
    stable_since: BTreeMap<NodeId, Instant>,
    /// The event of this controller's election, and when it is due. Until then it only joins a batch that has other
    /// changes, since a commit of its own would hold up the failover that usually follows.
    own_election: Option<(Event, Instant)>,
}

impl ActiveController<'_> {
    /// Runs a batch whenever there is a command, a broker to fence, a reconciliation to continue, or a preferred leader
    /// election due. Returns only on an error from the quorum.
    async fn lead(mut self, term: u64, queue: &mut mpsc::Receiver<QueuedCommand>) -> Result<(), QuorumError> {
        self.quorum.catch_up_as_leader().await?;
        tracing::info!("node {} is the active controller, in term {term}", self.quorum.voter());
        let ControlPlane { host, timeouts, .. } = self.control;
        let detail = EventDetail::NewController { node: NodeId(self.quorum.voter().node), term };
        let election_event_due = Instant::now() + timeouts.session_timeout;
        self.own_election = Some((Event { at_ms: host.wall_clock_ms(), detail }, election_event_due));
        let mut fencing_proposals = self.failure_detector.fencing_proposals.subscribe();
        let mut next_command = None;
        let preferred_leader_delay = self.control.config.preferred_leader_delay;
        let mut next_preferred_election = Instant::now();
        loop {
            let is_preferred_election_due = next_preferred_election <= Instant::now();
            if is_preferred_election_due && let Some(delay) = preferred_leader_delay {
                next_preferred_election = Instant::now() + delay / 6;
            }
            let commands = next_command.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok()));
            self.run_batch(commands, is_preferred_election_due).await?;
            next_command = tokio::select! {
                biased;
                Some(command) = queue.recv() => Some(command),
                () = std::future::ready(()), if self.control.metadata.image().needs_reconciliation() => None,
                () = fencing_proposals.next_change() => None,
                () = sleep_until(next_preferred_election), if preferred_leader_delay.is_some() => None,
                () = sleep_until(election_event_due), if self.own_election.is_some() => None,
            };
        }
    }

    /// Decides, commits and responds to one batch. Only one batch is in flight at a time, so every command that arrives
    /// meanwhile goes into the next.
    async fn run_batch(
        &mut self,
        mut queued: impl Iterator<Item = QueuedCommand>,
        is_preferred_election_due: bool,
    ) -> Result<(), QuorumError> {
        let ControlPlane { metadata, host, config, .. } = self.control;
        let image = metadata.image();
        self.track_active_brokers(&image);
        let mut draft = DraftBatch::new(
            MetadataImage::clone(&image),
            &mut self.log_reports,
            config.max_partitions,
            host.planted_bugs(),
        );
        // The first batch of a new cluster gives it its id, its format level and its first users.
        if image.cluster_id.is_none() {
            let name = self.control.expected_cluster_name();
            draft.put(MetadataRecord::ClusterId(name.map_or_else(|| ClusterId::random(host), ClusterId::from_name)));
            if let Some(name) = name {
                draft.put(MetadataRecord::ClusterName(name.into()));
            }
            draft.put(MetadataRecord::FormatLevel(self.control.peers.format_levels().newest));
            for user in self.control.formatted.get().iter().flat_map(|formatted| &formatted.users) {
                draft.put(MetadataRecord::Access(user.clone()));
            }
        }
        let controller_allows_unclean_election = self.allows_unclean_election;
        if image.settings.controller_allows_unclean_election != controller_allows_unclean_election {
            let settings =
                ClusterSettings { controller_allows_unclean_election, ..ClusterSettings::clone(&image.settings) };
            draft.put(MetadataRecord::Settings(Arc::new(settings)));
        }
        // Fencing comes before the commands, so that none of them is decided as if a dead broker were still active.
        for proposal in self.failure_detector.fencing_proposals.borrow().iter() {
            // This fails only if the broker has registered again, and then its old incarnation needs no fencing.
            let _ = proposal.decide(&mut draft);
        }
        let now_ms = host.wall_clock_ms();
        let mut responses = Vec::new();
        while !draft.is_full()
            && let Some(QueuedCommand { command, actor, response_sender }) = queued.next()
        {
            if let Command::AlterIsr(change) = &command
                && let Some(delay) = config.preferred_leader_delay
                && change.proposals.iter().any(|(_, proposal)| proposal.successor.is_some())
            {
                self.stable_since.insert(change.leader.id, Instant::now() + DELAYS_AFTER_HANDOVER * delay);
            }
            // A command whose caller has given up is skipped.
            if !response_sender.is_closed() {
                responses.push((response_sender, command.decide_and_record(actor.as_ref(), now_ms, &mut draft)));
            }
        }
        decide::reconcile_partitions(&mut draft);
        if is_preferred_election_due && let Some(delay) = config.preferred_leader_delay {
            let is_stable = |id| self.stable_since.get(&id).is_some_and(|since| since.elapsed() >= delay);
            decide::elect_preferred_leaders(&mut draft, is_stable);
        }
        let has_changes = draft.has_changes();
        if let Some((event, _)) = self.own_election.take_if(|(_, due)| has_changes || *due <= Instant::now()) {
            draft.record_event_once(event);
        }
        draft.record_cluster_events(&image, now_ms);

        let mut changes = draft.into_changes();
        let mut version = image.version;
        if !changes.is_empty() {
            if image.controller_history.newest_epoch_id() != Some(self.epoch_id) {
                let history = image.controller_history.with_epoch(self.epoch_id, version + 1);
                changes.push(MetadataChange::Put(MetadataRecord::ControllerHistory(Arc::new(history))));
            }
            let began = Instant::now();
            let batch = ChangeBatch {
                base_version: version,
                changes: changes.iter().map(metadata_publisher::encode_change).collect(),
            };
            self.quorum.commit(batch).await?;
            self.control.commit_times.observe(began.elapsed());
            version += 1;
            let after = metadata.image();
            log_committed_changes(&image, &after, &changes);
            self.track_active_brokers(&after);
        }
        for (response_sender, result) in responses {
            // Sending fails only if the caller has given up.
            drop(response_sender.send(ControlResponse::Done { result: result.map(Into::into), version }));
        }
        Ok(())
    }

    /// Starts the clock in `stable_since` for each newly active broker, and forgets the brokers that are not active.
    fn track_active_brokers(&mut self, image: &MetadataImage) {
        let since = |id| self.stable_since.get(&id).copied().unwrap_or_else(Instant::now);
        self.stable_since = image.active_brokers().map(|broker| (broker.id, since(broker.id))).collect();
    }
}
