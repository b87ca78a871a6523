//! The listeners of one of a node's roles, which are opened, changed and closed as its settings change.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{ConnectionLimits, Endpoint, NodeConfig};
use floodmark_host::{Address, Host, Listener, Plane, Task};
use floodmark_peer::SecureListener;
use floodmark_security::ConnectionQuotas;

use super::NodeError;
use crate::connection::{ListenerRole, listen};
use crate::server::EndpointType;

/// The most Kafka clients on a node's controller listeners. They count apart from the broker's clients, and no run-time
/// limit applies to them, so that an operator can always get in.
const MAX_CONTROLLER_CLIENTS: usize = 64;

/// A node's broker listeners, or its controller listeners.
pub struct ListenerSet {
    /// The plane that drives the connections.
    host: Host,
    endpoint_type: EndpointType,
    quotas: Arc<ConnectionQuotas>,
    limits: ConnectionLimits,
    open: BTreeMap<String, OpenListener>,
}

struct OpenListener {
    endpoint: Endpoint,
    secure_listener: Arc<SecureListener>,
    advertised: Address,
    /// The bound socket, until [`ListenerSet::accept`] hands it to `task`.
    socket: Option<Box<dyn Listener>>,
    task: Option<Task>,
}

impl ListenerSet {
    /// Binds the listeners of `endpoint_type`, without accepting connections yet.
    pub async fn bind(host: &Host, endpoint_type: EndpointType, config: &NodeConfig) -> Result<Self, NodeError> {
        let mut limits = config.connections.clone();
        if endpoint_type == EndpointType::Controller {
            limits.max_connections = limits.max_connections.min(MAX_CONTROLLER_CLIENTS);
        }
        let quotas = ConnectionQuotas::new(&limits, host.disk.max_descriptors()).map_err(NodeError::Fatal)?;
        let mut listeners = Self { host: host.clone(), endpoint_type, quotas, limits, open: BTreeMap::new() };
        for endpoint in listeners.endpoints(config) {
            listeners.add(endpoint, config).await?;
        }
        Ok(listeners)
    }

    /// The advertised address of each listener, by name.
    pub fn advertised_endpoints(&self) -> BTreeMap<String, Address> {
        self.open.iter().map(|(name, listener)| (name.clone(), listener.advertised.clone())).collect()
    }

    /// Starts accepting connections on the listeners that do not yet.
    pub fn accept(&mut self, role: &ListenerRole) {
        for listener in self.open.values_mut() {
            if let Some(socket) = listener.socket.take() {
                listener.task = Some(listen(&self.host, role.clone(), listener.secure_listener.clone(), socket));
            }
        }
    }

    /// Brings the listeners into line with `config`, as far as it can. A listener that is removed closes its
    /// connections. Returns the first problem, after which this can be called again.
    pub async fn update(&mut self, config: &NodeConfig) -> Result<(), NodeError> {
        let endpoints = self.endpoints(config);
        let is_gone = |_: &String, open: &mut OpenListener| {
            endpoints.iter().all(|wanted| (&wanted.name, &wanted.bind) != (&open.endpoint.name, &open.endpoint.bind))
        };
        for (name, closed) in Vec::from_iter(self.open.extract_if(.., is_gone)) {
            if let Some(task) = closed.task {
                task.cancel().await;
            }
            tracing::info!("listener {name} is closed");
        }
        let mut outcome = self.update_limits(&config.connections).await;
        for endpoint in endpoints {
            let updated = if self.open.contains_key(&endpoint.name) {
                self.change(endpoint).await
            } else {
                self.add(endpoint, config).await
            };
            outcome = outcome.and(updated);
        }
        outcome
    }

    fn endpoints<'a>(&self, config: &'a NodeConfig) -> &'a [Endpoint] {
        match self.endpoint_type {
            EndpointType::Broker => &config.listeners.broker,
            EndpointType::Controller => &config.listeners.controller,
        }
    }

    async fn update_limits(&mut self, limits: &ConnectionLimits) -> Result<(), NodeError> {
        if self.endpoint_type == EndpointType::Broker && *limits != self.limits {
            let quotas = self.quotas.clone();
            let new_limits = limits.clone();
            self.host.blocking(move || quotas.set_limits(&new_limits)).await.map_err(NodeError::Fatal)?;
            self.limits = limits.clone();
        }
        Ok(())
    }

    async fn add(&mut self, endpoint: &Endpoint, config: &NodeConfig) -> Result<(), NodeError> {
        let is_for_nodes =
            self.endpoint_type == EndpointType::Controller || endpoint.name == config.listeners.inter_broker;
        let host = self.host.clone();
        let quotas = self.quotas.clone();
        let settings = endpoint.clone();
        // The node's voter starts after this, and must not wait behind the data plane's disk jobs.
        let open = self
            .host
            .on_plane(Plane::Control)
            .blocking(move || SecureListener::open(&host, &settings, quotas, is_for_nodes));
        let secure_listener = Arc::new(open.await.map_err(NodeError::Fatal)?);

        let Endpoint { name, bind, mut advertised, .. } = endpoint.clone();
        let network = self.host.network.clone();
        let address = bind.clone();
        let socket = self.host.spawn(async move { network.listen(&address).await }).await;
        let socket = socket.map_err(|cause| NodeError::Listen { name: name.clone(), address: bind, cause })?;
        if advertised.port == 0 {
            advertised.port = socket.port();
        }
        let advertised = with_host_name(&self.host, advertised);
        let listener =
            OpenListener { endpoint: endpoint.clone(), secure_listener, advertised, socket: Some(socket), task: None };
        self.open.insert(name, listener);
        Ok(())
    }

    async fn change(&mut self, endpoint: &Endpoint) -> Result<(), NodeError> {
        let mut endpoint = endpoint.clone();
        let Some(listener) = self.open.get_mut(&endpoint.name) else { return Ok(()) };
        if self.endpoint_type == EndpointType::Controller {
            endpoint.max_connections = listener.endpoint.max_connections;
            endpoint.max_per_second = listener.endpoint.max_per_second;
        }
        if endpoint != listener.endpoint {
            let host = self.host.clone();
            let secure_listener = listener.secure_listener.clone();
            let settings = endpoint.clone();
            self.host
                .blocking(move || secure_listener.reconfigure(&host, &settings))
                .await
                .map_err(NodeError::Fatal)?;
            listener.endpoint = endpoint;
        }
        Ok(())
    }
}

/// Fills in this machine's host name if `address` has none.
pub fn with_host_name(host: &Host, address: Address) -> Address {
    if address.host.is_empty() { Address::new(host.host_name(), address.port) } else { address }
}
