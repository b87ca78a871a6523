//! How a node shows the others that it is one of them, and how it tells them from clients.

use std::sync::Arc;

use floodmark_config::{AccessConfig, ClientAuth, NodeConfig};

use crate::{Acls, Dialer, Operation, Permissions, Resource, Session};

pub struct Kinship {
    pub to_brokers: Dialer,
    pub to_controllers: Dialer,
    config: Arc<AccessConfig>,
}

impl Kinship {
    /// Blocks.
    pub fn open(config: &NodeConfig) -> Result<Self, String> {
        let (to_brokers, to_controllers) = (&config.listeners.to_brokers, &config.listeners.to_controllers);
        Ok(Self {
            to_brokers: Dialer::open(to_brokers)?,
            to_controllers: Dialer::open(to_controllers)?,
            config: config.access.clone(),
        })
    }

    /// Whether the other end of `session` may act as a node. `own` is how this node dials the same listener.
    ///
    /// `allow.everyone.if.no.acl.found` makes no user a node, since a node can read and change everything.
    pub fn recognizes(&self, session: &Session, own: &Dialer, acls: &Acls) -> bool {
        let (caller, config) = (session.caller(), &*self.config);
        let permissions = Permissions { config, acls, caller };
        let asks_for_certificates =
            session.listener().tls.as_ref().is_some_and(|tls| tls.client_auth != ClientAuth::None);
        match () {
            () if config.super_users.contains(caller.principal.as_str()) => true,
            () if caller.principal.is_anonymous() => {
                session.listener().sasl.is_none()
                    && !asks_for_certificates
                    && permissions.allow(Operation::ClusterAction, Resource::Cluster)
            }
            () if own.principal().as_ref() == Some(&caller.principal) => true,
            () if config.enforces_acls => permissions.grant(Operation::ClusterAction, Resource::Cluster),
            () => self.has_no_way_to_tell(own),
        }
    }

    /// Whether anybody who is let in counts as a node. Each node has a certificate or a token of its own, and nothing
    /// says which those are.
    pub fn has_no_way_to_tell(&self, own: &Dialer) -> bool {
        !self.config.enforces_acls && self.config.super_users.is_empty() && !own.is_plain() && own.user().is_none()
    }
}
