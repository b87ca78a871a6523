//! Applying the settings that are set on a node at run time, and checking beforehand that they can be applied.

mod local_copy;

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{NodeConfig, Overrides, UpdateMode, find_node_setting, update_mode};
use floodmark_controller::{ControlPlane, ControllerClient};
use floodmark_host::{Host, watch};
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_security::{Authenticator, ConnectionQuotas, NodeAuthorizer};
use floodmark_wire::NodeId;
use tokio::time::{sleep, timeout};

pub use local_copy::apply_local_copy;

pub const HOW_TO_MEND: &str = "If a setting that was set at run time is at fault, start the node with \
                               --without-run-time-settings, delete the setting if it is still set, and restart the node";

/// How soon settings that could not be applied are tried again. A missing file may have come back by then.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the control plane's `live_config` up to date with the metadata.
pub struct RunTimeSettings {
    control: ControlPlane,
    id: NodeId,
    /// Whether the node keeps to its startup settings, so that an operator can get in and delete an override.
    is_ignored: bool,
    applied: tokio::sync::Mutex<Applied>,
}

#[derive(Default)]
struct Applied {
    /// The metadata version that was last looked at.
    version: u64,
    /// The cluster's and this node's overrides at that version.
    overrides: Option<[Overrides; 2]>,
}

impl RunTimeSettings {
    pub fn new(control: &ControlPlane, id: NodeId, is_ignored: bool) -> Arc<Self> {
        Arc::new(Self { control: control.clone(), id, is_ignored, applied: Default::default() })
    }

    /// Applies every change of the overrides. Never returns.
    pub async fn follow(self: Arc<Self>, controller_client: ControllerClient) {
        let mut images = self.control.metadata.watch_image();
        // Until a node has caught up, its metadata may be older than the local copy that it has started with.
        let has_used_copy = !Arc::ptr_eq(&self.control.live_config.borrow(), &self.control.config);
        while has_used_copy && controller_client.newest_image(images.clone()).await.is_err() {
            sleep(RETRY_INTERVAL).await;
        }
        let mut retries = Retries::default();
        loop {
            let image = images.borrow_and_update().clone();
            let outcome = self.refresh(&image).await;
            drop(image);
            retries.wait(outcome, &mut images).await;
        }
    }

    /// Returns the node's settings under the overrides in `image`, or in a later image.
    pub async fn refresh(&self, image: &MetadataImage) -> Result<Arc<NodeConfig>, String> {
        let mut applied = self.applied.lock().await;
        let overrides = [&image.settings.overrides, image.overrides(&OverridesOwner::Broker(self.id))];
        if image.version >= applied.version && applied.overrides.as_ref().map(<[_; 2]>::each_ref) != Some(overrides) {
            let overrides = overrides.map(Overrides::clone);
            self.apply(overrides.clone()).await?;
            applied.overrides = Some(overrides);
        }
        applied.version = image.version.max(applied.version);
        Ok(self.control.live_config.borrow().clone())
    }

    async fn apply(&self, [cluster, own]: [Overrides; 2]) -> Result<(), String> {
        let control = self.control.clone();
        let loaded = self.control.host.blocking(move || load_and_save(&control, &cluster, &own)).await;
        if self.is_ignored {
            return Ok(());
        }
        let live = loaded?;
        let peers = self.control.peers.clone();
        let update_own_credentials = move || {
            peers.node_authorizer.to_brokers.update(&live.listeners.to_brokers)?;
            peers.node_authorizer.to_controllers.update(&live.listeners.to_controllers)?;
            Ok::<_, String>(live)
        };
        self.control.live_config.send(self.control.host.blocking(update_own_credentials).await?);
        Ok(())
    }
}

/// Returns the node's settings under these overrides. The local copy is updated only once their credentials have
/// loaded, so that a mistake which a running node survives does not stop its next start. This blocks.
fn load_and_save(control: &ControlPlane, cluster: &Overrides, own: &Overrides) -> Result<Arc<NodeConfig>, String> {
    let ControlPlane { host, config, live_config, .. } = control;
    let new = config.with_overrides(cluster, own).map_err(|error| error.0)?;
    let old = live_config.borrow().clone();
    if new.listeners != old.listeners
        && let Some(problem) = check_credentials(host, &new).into_iter().next()
    {
        return Err(problem);
    }
    if let Err(error) = local_copy::save_local_copy(host, config, own) {
        tracing::warn!("a restart may need older settings of the listeners to reach the quorum: {error}");
    }
    Ok(Arc::new(new))
}

/// Whether `key` is a known setting that cannot be a cluster-wide default, such as a listener's key store.
pub fn is_per_broker(key: &str) -> bool {
    find_node_setting(key).is_some_and(|(name, _)| update_mode(name) != UpdateMode::ClusterWide)
}

/// Paces a loop that applies settings, and logs each new problem once.
#[derive(Default)]
pub struct Retries {
    last_problem: Option<String>,
}

impl Retries {
    /// Waits for the next of `changes`, or only for a while if `outcome` is a failure.
    pub async fn wait<T, U>(&mut self, outcome: Result<T, impl ToString>, changes: &mut watch::Receiver<U>) {
        let problem = outcome.err().map(|problem| problem.to_string());
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.last_problem) {
            tracing::error!("a setting that was set at run time cannot be applied, and is tried again: {problem}");
        }
        self.last_problem = problem;
        if self.last_problem.is_some() {
            // A timeout is the usual end of this wait.
            let _ = timeout(RETRY_INTERVAL, changes.next_change()).await;
        } else {
            changes.next_change().await;
        }
    }
}

/// Loads every certificate, key and rule that a node with these settings would, and returns all of the problems. This
/// blocks on files and the network, and binds no port.
pub fn check_credentials(host: &Host, config: &NodeConfig) -> Vec<String> {
    let mut problems = Vec::new();
    for endpoint in config.listeners.all() {
        let opened = Authenticator::open(host, &endpoint.name, &endpoint.security);
        problems.extend(opened.err().map(|problem| format!("listener {}: {problem}", endpoint.name)));
    }
    // The node's own credentials are those of its listeners, so their problems have mostly been listed.
    let own_problem = NodeAuthorizer::open(config).err();
    problems.extend(own_problem.filter(|own| problems.iter().all(|listed| !listed.ends_with(own))));
    problems.extend(ConnectionQuotas::new(&config.connections, host.disk.max_descriptors()).err());
    problems
}
