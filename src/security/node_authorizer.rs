//! How a node shows the others that it is one of them, and how it tells them from clients.

use std::sync::Arc;

use floodmark_config::{AccessConfig, ClientAuth, NodeConfig};

use crate::{Acls, AuthSession, Operation, Permissions, Resource, SecureConnector};

pub struct NodeAuthorizer {
    pub to_brokers: SecureConnector,
    pub to_controllers: SecureConnector,
    config: Arc<AccessConfig>,
}

impl NodeAuthorizer {
    /// Blocks.
    pub fn open(config: &NodeConfig) -> Result<Self, String> {
        let (to_brokers, to_controllers) = (&config.listeners.to_brokers, &config.listeners.to_controllers);
        Ok(Self {
            to_brokers: SecureConnector::open(to_brokers)?,
            to_controllers: SecureConnector::open(to_controllers)?,
            config: config.access.clone(),
        })
    }

    /// Whether the other end of `session` may act as a node. `own` is how this node dials the same listener.
    ///
    /// `allow.everyone.if.no.acl.found` makes no user a node, since a node can read and change everything.
    pub fn is_node(&self, session: &AuthSession, own: &SecureConnector, acls: &Acls) -> bool {
        let (caller, config) = (session.caller(), &*self.config);
        let permissions = Permissions { config, acls, caller };
        let asks_for_certificates =
            session.listener_security().tls.as_ref().is_some_and(|tls| tls.client_auth != ClientAuth::None);
        match () {
            () if config.super_users.contains(caller.principal.as_str()) => true,
            () if caller.principal.is_anonymous() => {
                session.listener_security().sasl.is_none()
                    && !asks_for_certificates
                    && permissions.allows(Operation::ClusterAction, Resource::Cluster)
            }
            () if own.principal().as_ref() == Some(&caller.principal) => true,
            () if config.enforces_acls => permissions.explicitly_allows(Operation::ClusterAction, Resource::Cluster),
            () => self.accepts_any_principal(own),
        }
    }

    /// Whether anybody who is let in counts as a node. Each node has a certificate or a token of its own, and nothing
    /// says which those are.
    pub fn accepts_any_principal(&self, own: &SecureConnector) -> bool {
        !self.config.enforces_acls && self.config.super_users.is_empty() && !own.is_plaintext() && own.user().is_none()
    }
}
