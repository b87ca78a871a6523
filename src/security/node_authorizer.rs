//! How a node proves to other nodes that it is one of them, and how it tells other nodes from clients.

use std::sync::Arc;

use floodmark_config::{AccessConfig, ClientAuth, ClientSecurity, NodeConfig};
use parking_lot::Mutex;

use crate::{Acls, AuthSession, Operation, Permissions, Resource, SecureConnector};

/// Holds this node's credentials for connecting to other nodes, and decides which incoming connections may act as
/// nodes.
pub struct NodeAuthorizer {
    pub to_brokers: NodeConnector,
    pub to_controllers: NodeConnector,
    config: Arc<AccessConfig>,
}

/// The connector for one kind of listener on other nodes. Its credentials can be changed while the node runs.
pub struct NodeConnector(Mutex<(ClientSecurity, Arc<SecureConnector>)>);

impl NodeConnector {
    fn open(security: &ClientSecurity) -> Result<Self, String> {
        Ok(Self(Mutex::new((security.clone(), Arc::new(SecureConnector::open(security)?)))))
    }

    pub fn current(&self) -> Arc<SecureConnector> {
        self.0.lock().1.clone()
    }

    /// Uses `security` for new connections. If it has changed, this blocks while it reads key and trust stores.
    pub fn update(&self, security: &ClientSecurity) -> Result<(), String> {
        if self.0.lock().0 != *security {
            let connector = Arc::new(SecureConnector::open(security)?);
            *self.0.lock() = (security.clone(), connector);
        }
        Ok(())
    }
}

impl NodeAuthorizer {
    /// Loads this node's credentials. This blocks while it reads key and trust stores.
    pub fn open(config: &NodeConfig) -> Result<Self, String> {
        Ok(Self {
            to_brokers: NodeConnector::open(&config.listeners.to_brokers)?,
            to_controllers: NodeConnector::open(&config.listeners.to_controllers)?,
            config: config.access.clone(),
        })
    }

    /// Whether the remote end of `session` may act as a node. `own_connector` is how this node connects to the same
    /// listener on other nodes.
    ///
    /// `allow.everyone.if.no.acl.found` never makes an authenticated user a node, since a node can read and change
    /// everything.
    pub fn is_node(&self, session: &AuthSession, own_connector: &SecureConnector, acls: &Acls) -> bool {
        let caller = session.caller();
        let config = &*self.config;
        let permissions = Permissions { config, acls, caller };
        let asks_for_certificates =
            session.listener_security().tls.as_ref().is_some_and(|tls| tls.client_auth != ClientAuth::None);
        if config.super_users.contains(caller.principal.as_str()) {
            return true;
        }
        if caller.principal.is_anonymous() {
            // An anonymous caller can be a node only on a listener that gives it no way to identify itself.
            return session.listener_security().sasl.is_none()
                && !asks_for_certificates
                && permissions.allows(Operation::ClusterAction, Resource::Cluster);
        }
        if own_connector.principal().as_ref() == Some(&caller.principal) {
            return true;
        }
        if config.enforces_acls {
            return permissions.explicitly_allows(Operation::ClusterAction, Resource::Cluster);
        }
        self.accepts_any_principal(own_connector)
    }

    /// Whether every authenticated principal counts as a node. That is so when nodes identify themselves by certificate
    /// or token, which may differ for each node, and neither ACLs nor `super.users` say which principals are nodes.
    pub fn accepts_any_principal(&self, own_connector: &SecureConnector) -> bool {
        !self.config.enforces_acls
            && self.config.super_users.is_empty()
            && !own_connector.is_plaintext()
            && own_connector.user().is_none()
    }
}
