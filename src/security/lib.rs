//! Authentication, authorization and quotas: TLS, SASL, ACLs, and limits on rates and connections.
//!
//! An [`Authenticator`] secures incoming connections, and a [`SecureConnector`] outgoing ones. [`AccessMetadata`] holds
//! the users, ACLs and quotas that they and the request handlers consult. This crate does not know where that metadata
//! is stored, and handles no requests except those of SASL.

mod access;
mod acl;
mod authenticator;
mod connection_quotas;
mod connector;
mod delegation_token;
mod http_authenticator;
mod node_authorizer;
mod principal;
mod quota;
mod reloadable;
pub mod sasl;
mod tls;

pub use access::{AccessEntry, AccessKey, AccessMetadata, StoredLogin};
pub use acl::{Acl, AclFilter, Acls, Named, Operation, PatternType, Permissions, Resource, ResourceKind, TopicViewer};
pub use authenticator::{AuthSession, Authenticator, ConnectionRefusal, TlsIdentity};
pub use connection_quotas::{ConnectionPermit, ConnectionQuotas, ListenerQuota};
pub use connector::{ConnectError, OutboundConnection, SecureConnector};
pub use delegation_token::{DelegationToken, TokenHmac};
pub use http_authenticator::{HttpAuthError, HttpAuthenticator, HttpCredentials};
pub use node_authorizer::NodeAuthorizer;
pub use principal::{Caller, Principal};
pub use quota::{QuotaEntity, QuotaEntityKind, QuotaKind, QuotaMeter, QuotaMeters, Quotas};
pub use tls::{check_trusts_itself, parse_jks};
