//! Applying the settings that are set on a node at run time, and checking beforehand that they can be applied.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{NodeConfig, Overrides};
use floodmark_controller::ControlPlane;
use floodmark_host::{Host, watch};
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_security::{Authenticator, ConnectionQuotas, NodeAuthorizer};
use floodmark_wire::NodeId;
use tokio::time::timeout;

/// How soon settings that could not be applied are tried again. A missing file may have come back by then.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the control plane's `live_config` up to date with the metadata.
pub struct RunTimeSettings {
    control: ControlPlane,
    id: NodeId,
    /// The metadata version that was last looked at, and the cluster's and this node's overrides in `live_config`.
    applied: tokio::sync::Mutex<(u64, [Overrides; 2])>,
}

impl RunTimeSettings {
    pub fn new(control: &ControlPlane, id: NodeId) -> Arc<Self> {
        Arc::new(Self { control: control.clone(), id, applied: Default::default() })
    }

    /// Applies every change of the overrides. Never returns.
    pub async fn follow(self: Arc<Self>) {
        let mut images = self.control.metadata.watch_image();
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
        let ControlPlane { host, config, live_config, peers, .. } = &self.control;
        let (applied_version, applied) = &mut *self.applied.lock().await;
        let overrides = [&image.settings.overrides, image.overrides(&OverridesOwner::Broker(self.id))];
        if image.version >= *applied_version && overrides != applied.each_ref() {
            let live = Arc::new(config.with_overrides(overrides[0], overrides[1]).map_err(|error| error.0)?);
            let peers = peers.clone();
            let new_config = live.clone();
            let update_own_credentials = host.blocking(move || {
                peers.node_authorizer.to_brokers.update(&new_config.listeners.to_brokers)?;
                peers.node_authorizer.to_controllers.update(&new_config.listeners.to_controllers)
            });
            update_own_credentials.await?;
            live_config.send(live);
            *applied = overrides.map(Overrides::clone);
        }
        *applied_version = image.version.max(*applied_version);
        Ok(live_config.borrow().clone())
    }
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
