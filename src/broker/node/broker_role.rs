//! One incarnation of a node's broker role. It recovers the logs, registers, starts the replicas, serves clients, hands
//! over its leaderships, and stops.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ConfigSources, TopicConfig};
use floodmark_controller::{ControlPlane, ControllerClient, log_while_waiting};
use floodmark_host::{Host, Task};
use floodmark_metadata::decide::{BrokerIdAndEpoch, Register, SetBrokerState, UpdateBroker};
use floodmark_metadata::{BrokerRegistration, BrokerState, MetadataImage};
use floodmark_replication::{FoundLog, ReplicaManager, ReplicaManagerOptions, ReplicaTasks, reason_to_quarantine};
use floodmark_storage::{Log, LogResources, LogStore, RecoveredLogs, RecoveryLoss, ShutdownKind};
use floodmark_wire::{BrokerEpoch, ErrorCode, IncarnationId, NodeId, Offset};
use tokio::time::{Instant, sleep, timeout};

use super::identity::NodeIdentity;
use super::losses::{assess_losses, missing_logs, report_lost_logs};
use super::older_copies::OlderCopies;
use super::{ListenerSet, NodeError};
use crate::broker::Broker;
use crate::connection::ListenerRole;
use crate::fault_hooks::FaultHooks;
use crate::run_time_settings::{HOW_TO_MEND, Retries, RunTimeSettings};
use crate::server::ServerParts;

/// How long a broker keeps serving after it has given up its leaderships, so that clients that are still writing to it
/// get leader hints.
const LEADER_HINT_PERIOD: Duration = Duration::from_millis(100);

/// The state of the broker role during startup and shutdown. It records how far startup got, so that [`Self::stop`] is
/// correct even if [`Self::start`] was cancelled.
pub struct BrokerRole {
    host: Host,
    control: ControlPlane,
    controller_client: ControllerClient,
    incarnation: IncarnationId,
    store: Arc<LogStore>,
    recovered: RecoveredLogs,
    topic_defaults: Arc<TopicConfig>,
    /// Set once the controller has registered this incarnation.
    id_and_epoch: Option<BrokerIdAndEpoch>,
    replication: Option<ReplicaTasks>,
    /// Asks the controller to make this broker active whenever it is fenced.
    activation_task: Option<Task>,
    /// The listeners and the broker's background work.
    serving_tasks: Vec<Task>,
}

impl BrokerRole {
    /// Opens the log directories, except those in `failed_directories`, and recovers their logs.
    pub async fn recover(
        host: &Host,
        control: &ControlPlane,
        controller_client: &ControllerClient,
        incarnation: IncarnationId,
        failed_directories: Vec<PathBuf>,
    ) -> Result<Self, NodeError> {
        let topic_defaults = Arc::new(TopicConfig::new(ConfigSources::of_node(&control.config.values)));
        let resources = LogResources::with_wal(
            host.disk.clone(),
            control.config.replication.wal_partition_bytes,
            host.planted_bugs(),
        );
        let config = control.config.clone();
        let now_ms = host.wall_clock_ms();
        let log_defaults = topic_defaults.clone();
        let boot_id = host.boot_id();
        let open = host.blocking(move || {
            LogStore::open(resources, &config.log_dirs, &failed_directories, &log_defaults, boot_id, now_ms)
        });
        let (store, recovered) = log_while_waiting(open, || "the logs to be checked".to_owned()).await?;
        Ok(Self {
            host: host.clone(),
            control: control.clone(),
            controller_client: controller_client.clone(),
            incarnation,
            store: Arc::new(store),
            recovered,
            topic_defaults,
            id_and_epoch: None,
            replication: None,
            activation_task: None,
            serving_tasks: Vec::new(),
        })
    }

    /// Registers the broker and starts its replicas and listeners. Returns once clients are being served. It may be
    /// cancelled at any point.
    pub async fn start(
        &mut self,
        id: NodeId,
        identity: &NodeIdentity,
        mut listeners: ListenerSet,
        settings: &RunTimeSettings,
        parts: ServerParts,
        fault_hooks: Option<Arc<dyn FaultHooks>>,
    ) -> Result<(), NodeError> {
        // The newest image has every partition that the previous incarnation can have known of.
        let newest = self.controller_client.newest_image(self.control.metadata.watch_image());
        let image = log_while_waiting(newest, || self.controller_client.describe_controller_search()).await?;
        parts.inspector.mark_caught_up();
        self.apply_run_time_settings(settings, &mut listeners).await;
        self.quarantine_unexplained_logs(id, &image).await?;
        let last_registered = image.broker(id).map(|broker| broker.epoch);
        let has_older_marker =
            self.recovered.last_shutdown.is_some_and(|shutdown| Some(shutdown.epoch) < last_registered);
        let previous_directories = image.broker(id).map(|broker| broker.directories.clone()).unwrap_or_default();
        let missing = missing_logs(&self.recovered, &image, id);
        let mut directories = identity.log_directory_ids();
        let older_copies = self.find_older_copies(identity, last_registered);
        older_copies.log_errors();
        // A failed directory cannot report its id, and may come back intact, so the previous ids stay registered. But
        // that holds only if a working directory shows that these are still the same disks.
        let has_failed_directory = self.store.directories().any(|(_, works)| !works);
        if has_failed_directory && previous_directories.iter().any(|old| directories.contains(old)) {
            directories =
                BTreeSet::from_iter(directories.iter().chain(&previous_directories).copied()).into_iter().collect();
        }
        let losses = assess_losses(&self.recovered, &missing, &previous_directories, &directories, &older_copies);
        let registration = Register {
            id,
            incarnation: self.incarnation,
            directories,
            endpoints: listeners.advertised_endpoints(),
            rack: self.control.config.rack.clone(),
            default_min_isr: self.control.config.default_min_isr.unwrap_or(BrokerRegistration::MIN_ISR_UNSET),
            allows_unclean_election: self.topic_defaults.allows_unclean_election,
            previous_epoch: self.recovered.last_shutdown.map(|shutdown| shutdown.epoch),
            newest_format: self.control.peers.format_levels().newest,
            losses,
        };
        // If the registration is cancelled, the controller may still have issued a new broker epoch. `stop` must then
        // not write a clean shutdown marker for the old one, so the last shutdown is hidden meanwhile.
        let last_shutdown = self.recovered.last_shutdown.take();
        let registered =
            log_while_waiting(self.register(registration), || format!("broker {id} to be registered")).await;
        self.recovered.last_shutdown = last_shutdown;
        let epoch = registered?;
        let id_and_epoch = *self.id_and_epoch.insert(BrokerIdAndEpoch { id, epoch });
        update_registration(&self.control, &self.controller_client, id_and_epoch, &listeners).await?;
        let mut images = self.control.metadata.watch_image();
        let reconciled =
            images.wait_until(|image| id_and_epoch.find_registration(image).is_ok_and(|broker| broker.is_reconciled));
        log_while_waiting(reconciled, || "this node's metadata to catch up".to_owned()).await;

        report_lost_logs(&self.recovered, &self.control.metadata.image());
        let store = self.store.clone();
        // From here on the logs may change, so only a full stop of replication may mark them as cleanly shut down.
        self.recovered.last_shutdown = None;
        self.host.blocking(move || store.mark_running(epoch)).await?;

        let host = self.host.clone();
        let control = self.control.clone();
        let controller_client = self.controller_client.clone();
        let store = self.store.clone();
        let RecoveredLogs { logs, losses, .. } = &mut self.recovered;
        let to_found_log = |(log, high_watermark): (Log, Offset)| {
            let is_shorter = matches!(losses.get(&log.name().id), Some(RecoveryLoss::Lost { .. }));
            let may_be_older_copy = has_older_marker || older_copies.contains_log(&log) || is_shorter;
            FoundLog { log, high_watermark, may_be_older_copy }
        };
        let mut logs = Vec::from_iter(logs.drain(..).map(to_found_log));
        let offline =
            missing.into_iter().filter_map(|name| self.store.create_offline(name, self.topic_defaults.clone()));
        logs.extend(offline.map(FoundLog::from));

        let options = ReplicaManagerOptions { host, control, controller_client, broker: id_and_epoch, store, logs };
        let (replicas, replica_tasks) = ReplicaManager::start(options).await?;
        self.replication = Some(replica_tasks);
        self.activation_task = Some(self.control.keep_broker_active(self.controller_client.clone(), id_and_epoch));
        let mut images = replicas.watch_image();
        let activated = images.wait_until(|image| id_and_epoch.is_active(image));
        log_while_waiting(activated, || self.controller_client.describe_controller_search()).await;

        let (broker, background_task) = Broker::start(parts, id, replicas, fault_hooks);
        let role = ListenerRole::Broker(broker);
        listeners.accept(&role);
        let control = self.control.clone();
        let controller_client = self.controller_client.clone();
        let follow_settings = async move {
            let mut configs = control.live_config.subscribe();
            let mut retries = Retries::default();
            loop {
                let config = configs.borrow_and_update().clone();
                let updated = listeners.update(&config).await;
                listeners.accept(&role);
                let registered = update_registration(&control, &controller_client, id_and_epoch, &listeners).await;
                retries.wait(updated.and(registered), &mut configs).await;
            }
        };
        self.serving_tasks.push(self.host.spawn(follow_settings));
        self.serving_tasks.push(background_task);
        Ok(())
    }

    /// Waits until the settings that were set at run time are in effect. Serving with only those in the node's file could
    /// let in a user who has been removed since.
    async fn apply_run_time_settings(&self, settings: &RunTimeSettings, listeners: &mut ListenerSet) {
        let mut images = self.control.metadata.watch_image();
        let mut retries = Retries::default();
        loop {
            let image = images.borrow_and_update().clone();
            let outcome = match settings.refresh(&image).await {
                Ok(config) => listeners.update(&config).await.map_err(|error| error.to_string()),
                Err(problem) => Err(problem),
            };
            let Err(problem) = outcome else { return };
            let problem = format!("{problem}. The broker starts once that is mended. {HOW_TO_MEND}");
            retries.wait(Err::<(), _>(problem), &mut images).await;
        }
    }

    /// Finds the log directories that were replaced by an older copy, such as a restored backup.
    fn find_older_copies(&self, identity: &NodeIdentity, last_registered: Option<BrokerEpoch>) -> OlderCopies {
        // A directory that was offline for the whole previous incarnation looks like an older copy. Only the other
        // directories record that outage, so all of them must be readable.
        let has_every_directory = self.store.directories().all(|(_, works)| works);
        let mut older_copies = match last_registered {
            Some(epoch) if has_every_directory => {
                OlderCopies::from_before(epoch, &self.recovered, &identity.saved_metadata_positions)
            }
            _ => OlderCopies::default(),
        };
        let config = &self.control.config;
        let shares_voters_directory = config.log_dirs.contains(&config.metadata_dir);
        if shares_voters_directory && self.controller_client.is_voter_state_rolled_back() {
            older_copies.add(&config.metadata_dir);
        }
        older_copies
    }

    /// Quarantines the logs that the metadata does not account for. This must run before the registration, because
    /// afterwards nothing shows that the previous incarnation began before a restore of the quorum.
    async fn quarantine_unexplained_logs(&mut self, id: NodeId, image: &MetadataImage) -> Result<(), NodeError> {
        let last_epoch = self.recovered.last_shutdown.map_or(0, |shutdown| shutdown.epoch.0 as u64);
        for (mut log, high_watermark) in std::mem::take(&mut self.recovered.logs) {
            // A log with a recovery loss may come from a directory that was missing in the previous incarnation.
            let last_seen = if self.recovered.losses.contains_key(&log.name().id) { 0 } else { last_epoch };
            let predates_restore = last_seen < image.restored_at_version;
            match reason_to_quarantine(image, &log, id, predates_restore) {
                Some(reason) => {
                    let store = self.store.clone();
                    self.host.blocking(move || store.quarantine_log(&mut log, reason)).await?;
                }
                None => self.recovered.logs.push((log, high_watermark)),
            }
        }
        Ok(())
    }

    /// Registers with the controller, and returns the new broker epoch. A broker with new disks looks like a duplicate
    /// until the session of its previous incarnation has expired, so that error is retried for a while.
    async fn register(&self, registration: Register) -> Result<BrokerEpoch, NodeError> {
        let timeouts = self.control.timeouts;
        let mut retry_deadline = None;
        loop {
            match self.controller_client.submit(registration.clone()).await {
                Ok((epoch, _)) => return Ok(epoch),
                Err(error) if error.code() == ErrorCode::DuplicateBrokerRegistration => {
                    if retry_deadline.is_none() {
                        tracing::info!("another broker seems to have this node.id, so waiting for its session to end");
                    }
                    let now = Instant::now();
                    let deadline = *retry_deadline.get_or_insert(now + 2 * timeouts.extended_session_timeout);
                    if now >= deadline {
                        return Err(error.into());
                    }
                }
                Err(error) => return Err(error.into()),
            }
            sleep(timeouts.heartbeat_interval).await;
        }
    }

    /// Has the controller move this broker's leaderships, and waits until the other nodes have applied that. Without a
    /// controller it soon gives up, and leaves it to them to detect that this broker is gone.
    pub async fn controlled_shutdown(&mut self) {
        let Some(id_and_epoch) = self.id_and_epoch else { return };
        if !self.control.config.controlled_shutdown {
            return;
        }
        let ControlPlane { metadata, health, timeouts, .. } = &self.control;
        let mut images = metadata.watch_image();
        let mut progress_views = health.watch_view();
        let mut controller_views = health.watch_view();
        let hand_over = async {
            let stop = SetBrokerState { broker: id_and_epoch, state: BrokerState::Stopped };
            if self.controller_client.submit(stop).await.is_err() {
                // The handover only shortens the failover, so the shutdown goes on without it.
                return;
            }
            let is_handed_over = |image: &MetadataImage| {
                id_and_epoch.find_registration(image).is_ok_and(|broker| {
                    matches!(broker.state, BrokerState::Stopped | BrokerState::Unregistered) && broker.is_reconciled
                })
            };
            let image = images.wait_for(|image| is_handed_over(image).then(|| image.clone())).await;
            // If this was the last active broker, there is no new leader to wait for or to point clients to.
            if image.active_brokers().next().is_none() {
                return;
            }
            let applied_by_all = progress_views.wait_until(|view| view.version_applied_by_all >= image.version);
            tokio::join!(biased; sleep(LEADER_HINT_PERIOD), applied_by_all);
        };
        // If the handover times out, the shutdown goes on without it.
        tokio::select! {
            biased;
            _ = timeout(timeouts.extended_session_timeout / 2, hand_over) => {}
            () = controller_views.wait_until(|view| view.has_lost_controller) => {}
        }
        self.activation_task = None;
    }

    /// Stops serving and stops the replicas. The logs are marked as cleanly shut down only if that is known to be true.
    pub async fn stop(mut self) -> Result<(), NodeError> {
        self.serving_tasks.clear();
        let has_no_losses = self.recovered.losses.is_empty() && !self.recovered.may_lack_logs;
        match (self.replication, self.recovered.last_shutdown) {
            (Some(replication), _) => Ok(replication.stop().await?),
            // Replication never started, so the logs are still as the last clean shutdown left them.
            (None, Some(last_shutdown)) if last_shutdown.kind == ShutdownKind::Clean && has_no_losses => {
                let store = self.store;
                let epoch = self.id_and_epoch.map_or(last_shutdown.epoch, |registered| registered.epoch);
                Ok(self.host.blocking(move || store.mark_clean_stop(epoch)).await?)
            }
            (None, _) => Ok(()),
        }
    }
}

/// Tells the controller if the broker's listeners or cordoned directories are not what the metadata says.
async fn update_registration(
    control: &ControlPlane,
    controller_client: &ControllerClient,
    broker: BrokerIdAndEpoch,
    listeners: &ListenerSet,
) -> Result<(), NodeError> {
    let is_cordoned = control.live_config.borrow().is_cordoned();
    let update = UpdateBroker { broker, endpoints: listeners.advertised_endpoints(), is_cordoned };
    if update.is_needed(&control.metadata.image()) {
        let (_, version) = controller_client.submit(update).await?;
        // The next call compares against the image, so that must have this change.
        control.metadata.watch_image().wait_until(|image| image.version >= version).await;
    }
    Ok(())
}
