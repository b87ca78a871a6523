//! They run one after another on one cluster, and each has names of its own.

pub mod classic_groups;
pub mod committed_offsets;
pub mod consumer_groups;
pub mod deletion;
mod discovery;
pub mod fetch;
mod migration;
mod offsets_by_time;
mod operations;
mod produce;
pub mod reassignment;
pub mod settings;
mod topics;
pub mod transactional_reads;
mod transactions;

use futures_util::future::LocalBoxFuture;

use crate::client::ParityClient;

pub type Scenario = fn(&mut ParityClient) -> LocalBoxFuture<'_, ()>;

macro_rules! scenarios {
    ($($name:ident),*) => { &[$((stringify!($name), |talk| Box::pin($name::run(talk)))),*] };
}
pub(crate) use scenarios;

pub const ALL: &[(&str, Scenario)] = scenarios![
    discovery,
    topics,
    settings,
    produce,
    fetch,
    offsets_by_time,
    deletion,
    committed_offsets,
    classic_groups,
    consumer_groups,
    migration,
    transactions,
    transactional_reads,
    reassignment,
    operations
];
