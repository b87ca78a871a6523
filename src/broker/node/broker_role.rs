//! A broker's life: recover, register, take up the replicas, serve, hand over, and stop.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{TopicConfig, TopicOverrides};
use floodmark_controller::{Control, Link, explain_wait};
use floodmark_host::{Host, Task};
use floodmark_metadata::BrokerState;
use floodmark_metadata::decide::{BrokerLife, Register, SetBrokerState};
use floodmark_replication::{Replicas, ReplicasOptions, Running};
use floodmark_storage::{LogStore, Recovered, Resources};
use floodmark_wire::{BrokerEpoch, DirectoryId, ErrorCode, IncarnationId, NodeId};
use tokio::time::{Instant, sleep, timeout};

use super::{Bound, NodeError, advertised};
use crate::broker::Broker;
use crate::connection;

/// After giving up its leaderships a broker stays this long, to tell the clients who are still writing where to go.
const HINT_PERIOD: Duration = Duration::from_millis(100);

pub struct BrokerRole {
    host: Host,
    control: Control,
    link: Link,
    store: Arc<LogStore>,
    recovered: Recovered,
    defaults: Arc<TopicConfig>,
    life: Option<BrokerLife>,
    replication: Option<Running>,
    heartbeats: Option<Task>,
    serving: Vec<Task>,
}

impl BrokerRole {
    pub async fn recover(host: &Host, control: &Control, link: &Link) -> Result<Self, NodeError> {
        let defaults = Arc::new(TopicConfig::new(&control.config.values, &TopicOverrides::new()));
        let (resources, config, now_ms) =
            (Resources::new(host.disk.clone()), control.config.clone(), host.wall_clock_ms());
        let log_defaults = defaults.clone();
        let open = host.blocking(move || LogStore::open(resources, &config.log_dirs, &log_defaults, now_ms));
        let (store, recovered) = explain_wait(open, || "the logs to be checked".to_owned()).await?;
        Ok(Self {
            host: host.clone(),
            control: control.clone(),
            link: link.clone(),
            store: Arc::new(store),
            recovered,
            defaults,
            life: None,
            replication: None,
            heartbeats: None,
            serving: Vec::new(),
        })
    }

    /// Ends once clients are being served. It may be cancelled at any point.
    pub async fn start(
        &mut self,
        id: NodeId,
        directories: Vec<DirectoryId>,
        listeners: Vec<Bound>,
    ) -> Result<(), NodeError> {
        let registration = Register {
            id,
            incarnation: IncarnationId::random(&self.host),
            directories,
            endpoints: advertised(listeners.iter()),
            rack: self.control.config.rack.clone(),
            default_min_isr: self.defaults.min_insync_replicas,
            clean_stop_epoch: self.recovered.clean_stop_epoch,
        };
        let epoch = explain_wait(self.register(registration), || format!("broker {id} to be registered")).await?;
        let life = *self.life.insert(BrokerLife { id, epoch });
        let mut images = self.control.feed.images();
        let swept = images.wait_until(|image| life.find(image).is_ok_and(|broker| broker.is_swept));
        explain_wait(swept, || "this node's metadata to catch up".to_owned()).await;

        let (host, control, link, store) =
            (self.host.clone(), self.control.clone(), self.link.clone(), self.store.clone());
        let logs = std::mem::take(&mut self.recovered.logs);
        // From here the logs may change, and only a full stop of replication can vouch for them.
        self.recovered.clean_stop_epoch = None;
        let (replicas, running) =
            Replicas::start(ReplicasOptions { host, control, link, broker: life, store, logs }).await?;
        self.replication = Some(running);
        self.heartbeats = Some(self.control.host.spawn(self.link.clone().send_heartbeats(life)));
        let mut images = replicas.images();
        explain_wait(images.wait_until(|image| life.is_active(image)), || self.link.describe_search()).await;

        let broker = Arc::new(Broker::new(self.host.clone(), id, &self.control, self.link.clone(), replicas));
        self.serving
            .extend(listeners.into_iter().map(|bound| connection::listen(&broker, &bound.name, bound.listener)));
        self.serving.push(self.host.spawn(async move { broker.groups.run().await }));
        Ok(())
    }

    /// A broker with new disks looks like a duplicate until its last life has timed out.
    async fn register(&self, registration: Register) -> Result<BrokerEpoch, NodeError> {
        let timers = self.control.config.timers;
        let mut give_up = None;
        loop {
            match self.link.submit(registration.clone()).await {
                Err(error)
                    if error.code() == ErrorCode::DuplicateBrokerRegistration
                        && Instant::now() < *give_up.get_or_insert(Instant::now() + 5 * timers.session_timeout) => {}
                outcome => return Ok(outcome?.0),
            }
            sleep(timers.heartbeat_interval).await;
        }
    }

    /// Has this broker's leaderships moved. Without a controller it gives up soon: the others will time it out.
    pub async fn hand_over(&mut self) {
        let (Some(life), true) = (self.life, self.control.config.controlled_shutdown) else { return };
        let mut images = self.control.feed.images();
        let hand_over = async {
            self.link.submit(SetBrokerState { broker: life, state: BrokerState::Stopped }).await.ok()?;
            images
                .wait_until(|image| {
                    life.find(image).is_ok_and(|broker| broker.state == BrokerState::Stopped && broker.is_swept)
                })
                .await;
            self.control.feed.image().active_brokers().next().map(drop)
        };
        let has_successors = timeout(self.control.config.timers.session_timeout / 2, hand_over).await.ok().flatten();
        self.heartbeats = None;
        if has_successors.is_some() {
            sleep(HINT_PERIOD).await;
        }
    }

    pub async fn stop(mut self) -> Result<(), NodeError> {
        self.serving.clear();
        match (self.replication, self.recovered.clean_stop_epoch) {
            (Some(replication), _) => Ok(replication.stop().await?),
            // The logs are untouched, and so still as the last clean stop left them.
            (None, Some(last_epoch)) => {
                let (store, epoch) = (self.store, self.life.map_or(last_epoch, |life| life.epoch));
                Ok(self.host.blocking(move || store.mark_clean_stop(epoch)).await?)
            }
            (None, None) => Ok(()),
        }
    }
}
