//! Who is at the other end of a connection, and what they may do: TLS, SASL, ACLs and quotas.
//!
//! An [`Entrance`] secures the listening end and a [`Dialer`] the other. [`Access`] is the part of the metadata that they and
//! the handlers consult. This crate knows nothing of where that is stored, or of any request but those of SASL.

mod access;
mod acl;
mod dialer;
mod doorman;
mod entrance;
mod gate;
mod kinship;
mod porter;
mod principal;
mod quota;
mod reloaded;
pub mod sasl;
mod tls;

pub use access::{Access, Entry, Key, StoredLogin};
pub use acl::{Acl, AclFilter, Acls, Matching, Named, Operation, Permissions, Resource, ResourceKind, Viewer};
pub use dialer::{DialError, Dialer, Dialled};
pub use doorman::{Doorman, Ticket};
pub use entrance::{Entrance, Guest, Terms};
pub use gate::Visitor;
pub use gate::{Refusal, Session};
pub use kinship::Kinship;
pub use porter::{Credentials, Denial, Porter};
pub use principal::{Caller, Principal};
pub use quota::{Entity, EntityKind, Meter, Meters, QuotaKind, Quotas};
