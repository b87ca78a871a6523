//! A broker's life: recover, register, take up the replicas, serve, hand over, and stop.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ConfigSources, TopicConfig};
use floodmark_controller::{ControlPlane, ControllerClient, log_while_waiting};
use floodmark_host::{Host, Task};
use floodmark_inspection::Inspector;
use floodmark_metadata::decide::{BrokerIdAndEpoch, Register, SetBrokerState};
use floodmark_metadata::{BrokerState, MetadataImage};
use floodmark_replication::{FoundLog, ReplicaManager, ReplicaManagerOptions, ReplicaTasks, reason_to_quarantine};
use floodmark_storage::{Log, LogResources, LogStore, RecoveredLogs, RecoveryLoss, ShutdownKind};
use floodmark_wire::{BrokerEpoch, ErrorCode, IncarnationId, NodeId, Offset};
use tokio::time::{Instant, sleep, timeout};

use super::identity::NodeIdentity;
use super::losses::{assess_losses, missing_logs, report_lost_logs};
use super::older_copies::OlderCopies;
use super::{BoundListener, NodeError, advertised_endpoints};
use crate::broker::Broker;
use crate::{Loggers, connection};

/// After giving up its leaderships a broker stays this long, to tell the clients who are still writing where to go.
const LEADER_HINT_PERIOD: Duration = Duration::from_millis(100);

pub struct BrokerRole {
    host: Host,
    control: ControlPlane,
    controller_client: ControllerClient,
    incarnation: IncarnationId,
    store: Arc<LogStore>,
    recovered: RecoveredLogs,
    topic_defaults: Arc<TopicConfig>,
    id_and_epoch: Option<BrokerIdAndEpoch>,
    replication: Option<ReplicaTasks>,
    activation_task: Option<Task>,
    serving_tasks: Vec<Task>,
}

impl BrokerRole {
    pub async fn recover(
        host: &Host,
        control: &ControlPlane,
        link: &ControllerClient,
        incarnation: IncarnationId,
        failed: Vec<PathBuf>,
    ) -> Result<Self, NodeError> {
        let defaults = Arc::new(TopicConfig::new(ConfigSources::of_node(&control.config.values)));
        let (resources, config, now_ms) =
            (LogResources::new(host.disk.clone()), control.config.clone(), host.wall_clock_ms());
        let (log_defaults, boot_id) = (defaults.clone(), host.boot_id());
        let open =
            host.blocking(move || LogStore::open(resources, &config.log_dirs, &failed, &log_defaults, boot_id, now_ms));
        let (store, recovered) = log_while_waiting(open, || "the logs to be checked".to_owned()).await?;
        Ok(Self {
            host: host.clone(),
            control: control.clone(),
            controller_client: link.clone(),
            incarnation,
            store: Arc::new(store),
            recovered,
            topic_defaults: defaults,
            id_and_epoch: None,
            replication: None,
            activation_task: None,
            serving_tasks: Vec::new(),
        })
    }

    /// Ends once clients are being served. It may be cancelled at any point.
    pub async fn start(
        &mut self,
        id: NodeId,
        identity: &NodeIdentity,
        listeners: Vec<BoundListener>,
        loggers: Arc<Loggers>,
        inspector: Arc<Inspector>,
    ) -> Result<(), NodeError> {
        // It has every partition that the last life can have known of.
        let newest = self.controller_client.newest_image(self.control.metadata.watch_image());
        let image = log_while_waiting(newest, || self.controller_client.describe_controller_search()).await?;
        inspector.mark_caught_up();
        self.quarantine_unexplained_logs(id, &image).await?;
        let last_registered = image.broker(id).map(|broker| broker.epoch);
        let has_older_marker = self.recovered.last_shutdown.is_some_and(|life| Some(life.epoch) < last_registered);
        let previous = image.broker(id).map(|broker| broker.directories.clone()).unwrap_or_default();
        let missing = missing_logs(&self.recovered, &image, id);
        let mut directories = identity.log_directory_ids();
        let older_copies = self.find_older_copies(identity, last_registered);
        older_copies.log_errors();
        // One that has failed may come back whole, and cannot say which it is. Those that work must show that they are
        // the same disks.
        if self.store.directories().any(|(_, works)| !works) && previous.iter().any(|old| directories.contains(old)) {
            directories = BTreeSet::from_iter(directories.iter().chain(&previous).copied()).into_iter().collect();
        }
        let losses = assess_losses(&self.recovered, &missing, &previous, &directories, &older_copies);
        let registration = Register {
            id,
            incarnation: self.incarnation,
            directories,
            endpoints: advertised_endpoints(listeners.iter()),
            rack: self.control.config.rack.clone(),
            default_min_isr: self
                .control
                .config
                .default_min_isr
                .unwrap_or(floodmark_metadata::BrokerRegistration::MIN_ISR_UNSET),
            allows_unclean_election: self.topic_defaults.allows_unclean_election,
            previous_epoch: self.recovered.last_shutdown.map(|life| life.epoch),
            newest_format: self.control.peers.format_levels().newest,
            losses,
        };
        // If this is cancelled, the controller may have begun a new life, and a stop must leave no marker of the old one.
        let last_life = self.recovered.last_shutdown.take();
        let registered =
            log_while_waiting(self.register(registration), || format!("broker {id} to be registered")).await;
        self.recovered.last_shutdown = last_life;
        let epoch = registered?;
        let life = *self.id_and_epoch.insert(BrokerIdAndEpoch { id, epoch });
        let mut images = self.control.metadata.watch_image();
        let swept = images.wait_until(|image| life.find_registration(image).is_ok_and(|broker| broker.is_reconciled));
        log_while_waiting(swept, || "this node's metadata to catch up".to_owned()).await;

        report_lost_logs(&self.recovered, &self.control.metadata.image());
        let store = self.store.clone();
        // From here the logs may change, and only a full stop of replication can vouch for them.
        self.recovered.last_shutdown = None;
        self.host.blocking(move || store.mark_running(epoch)).await?;

        let (host, control, link, store) =
            (self.host.clone(), self.control.clone(), self.controller_client.clone(), self.store.clone());
        let RecoveredLogs { logs, losses: shortfalls, .. } = &mut self.recovered;
        let found = |(log, high_watermark): (Log, Offset)| {
            let is_shorter = matches!(shortfalls.get(&log.name().id), Some(RecoveryLoss::Lost { .. }));
            let may_be_older_copy = has_older_marker || older_copies.contains_log(&log) || is_shorter;
            FoundLog { log, high_watermark, may_be_older_copy }
        };
        let mut logs = Vec::from_iter(logs.drain(..).map(found));
        let offline =
            missing.into_iter().filter_map(|name| self.store.create_offline(name, self.topic_defaults.clone()));
        logs.extend(offline.map(FoundLog::from));

        let (replicas, running) = ReplicaManager::start(ReplicaManagerOptions {
            host,
            control,
            controller_client: link,
            broker: life,
            store,
            logs,
        })
        .await?;
        self.replication = Some(running);
        self.activation_task = Some(self.control.host.spawn(self.controller_client.clone().stay_active(life)));
        let mut images = replicas.watch_image();
        log_while_waiting(images.wait_until(|image| life.is_active(image)), || {
            self.controller_client.describe_controller_search()
        })
        .await;

        let (broker, coordinators) =
            Broker::start(&self.control, inspector, id, self.controller_client.clone(), replicas, loggers);
        self.serving_tasks.extend(
            listeners.into_iter().map(|bound| connection::listen(&broker, bound.secure_listener, bound.listener)),
        );
        self.serving_tasks.push(coordinators);
        Ok(())
    }

    fn find_older_copies(&self, identity: &NodeIdentity, last_registered: Option<BrokerEpoch>) -> OlderCopies {
        // A directory that was offline for the whole last life looks like an older copy. Only the other directories
        // record that outage, so all of them must be readable.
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

    /// Before the registration, after which nothing would show that the last life began before a restore.
    async fn quarantine_unexplained_logs(&mut self, id: NodeId, image: &MetadataImage) -> Result<(), NodeError> {
        let last_epoch = self.recovered.last_shutdown.map_or(0, |life| life.epoch.0 as u64);
        for (mut log, high_watermark) in std::mem::take(&mut self.recovered.logs) {
            // A log with a shortfall may be from a directory that was missing in the last life.
            let last_seen = if self.recovered.losses.contains_key(&log.name().id) { 0 } else { last_epoch };
            match reason_to_quarantine(image, &log, id, last_seen < image.restored_at_version) {
                Some(reason) => {
                    let store = self.store.clone();
                    self.host.blocking(move || store.quarantine_log(&mut log, reason)).await?;
                }
                None => self.recovered.logs.push((log, high_watermark)),
            }
        }
        Ok(())
    }

    /// A broker with new disks looks like a duplicate until its last life has timed out.
    async fn register(&self, registration: Register) -> Result<BrokerEpoch, NodeError> {
        let timers = self.control.config.timeouts;
        let mut give_up = None;
        loop {
            match self.controller_client.submit(registration.clone()).await {
                Err(error)
                    if error.code() == ErrorCode::DuplicateBrokerRegistration
                        && Instant::now()
                            < *give_up.get_or_insert(Instant::now() + 2 * timers.extended_session_timeout) => {}
                outcome => return Ok(outcome?.0),
            }
            sleep(timers.heartbeat_interval).await;
        }
    }

    /// Has this broker's leaderships moved, and waits until the others act on that. Without a controller it gives up
    /// soon: they will find it gone.
    pub async fn controlled_shutdown(&mut self) {
        let (Some(life), true) = (self.id_and_epoch, self.control.config.controlled_shutdown) else { return };
        let ControlPlane { metadata: feed, health: pulse, config, .. } = &self.control;
        let (mut images, mut outlooks, mut losing) = (feed.watch_image(), pulse.watch_view(), pulse.watch_view());
        let hand_over = async {
            self.controller_client.submit(SetBrokerState { broker: life, state: BrokerState::Stopped }).await.ok()?;
            let is_over = |image: &MetadataImage| {
                life.find_registration(image).is_ok_and(|broker| {
                    matches!(broker.state, BrokerState::Stopped | BrokerState::Unregistered) && broker.is_reconciled
                })
            };
            let image = images.wait_for(|image| is_over(image).then(|| image.clone())).await;
            image.active_brokers().next()?;
            tokio::join!(biased; sleep(LEADER_HINT_PERIOD), outlooks.wait_until(|outlook| outlook.version_applied_by_all >= image.version));
            Some(())
        };
        tokio::select! {
            biased;
            _ = timeout(config.timeouts.extended_session_timeout / 2, hand_over) => {}
            () = losing.wait_until(|outlook| outlook.has_lost_controller) => {}
        }
        self.activation_task = None;
    }

    pub async fn stop(mut self) -> Result<(), NodeError> {
        self.serving_tasks.clear();
        let is_whole = self.recovered.losses.is_empty() && !self.recovered.may_lack_logs;
        match (self.replication, self.recovered.last_shutdown) {
            (Some(replication), _) => Ok(replication.stop().await?),
            // The logs are untouched, and so still as the last clean stop left them.
            (None, Some(last)) if last.kind == ShutdownKind::Clean && is_whole => {
                let (store, epoch) = (self.store, self.id_and_epoch.map_or(last.epoch, |life| life.epoch));
                Ok(self.host.blocking(move || store.mark_clean_stop(epoch)).await?)
            }
            (None, _) => Ok(()),
        }
    }
}
