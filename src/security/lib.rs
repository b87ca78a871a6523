//! Who is at the other end of a connection, and what they may do: TLS, SASL, ACLs and quotas.
//!
//! An [`Entrance`] secures the listening end and a [`Dialer`] the other. [`Access`] is the part of the metadata that they and
//! the handlers consult. This crate knows nothing of where that is stored, or of any request but those of SASL.

mod access;
mod acl;
mod authenticator;
mod connection_quotas;
mod connector;
mod http_authenticator;
mod node_authorizer;
mod principal;
mod quota;
mod reloadable;
pub mod sasl;
mod secure_listener;
mod tls;

pub use access::{AccessEntry, AccessKey, AccessMetadata, StoredLogin};
pub use acl::{Acl, AclFilter, Acls, Named, Operation, PatternType, Permissions, Resource, ResourceKind, TopicViewer};
pub use authenticator::TlsIdentity;
pub use authenticator::{AuthSession, ConnectionRefusal};
pub use connection_quotas::{ConnectionPermit, ConnectionQuotas};
pub use connector::{ConnectError, OutboundConnection, SecureConnector};
pub use http_authenticator::{HttpAuthError, HttpAuthenticator, HttpCredentials};
pub use node_authorizer::NodeAuthorizer;
pub use principal::{Caller, Principal};
pub use quota::{QuotaEntity, QuotaEntityKind, QuotaKind, QuotaMeter, QuotaMeters, Quotas};
pub use secure_listener::{AcceptOptions, AuthenticatedConnection, SecureListener};
