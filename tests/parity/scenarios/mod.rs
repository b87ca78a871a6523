//! The scenarios for a cluster without security. They run in order on one cluster, so each uses topic and group names
//! of its own. A scenario's module name is also the name of its recording in `kafka/`.

pub mod classic_groups;
pub mod committed_offsets;
pub mod consumer_groups;
mod controllers;
pub mod deletion;
mod discovery;
pub mod fetch;
mod migration;
mod offsets_by_time;
mod operations;
mod produce;
pub mod reassignment;
mod run_time_settings;
pub mod settings;
mod share_acknowledge;
mod share_dead_letters;
mod share_fetch;
pub mod share_groups;
mod share_offsets;
mod share_sessions;
mod share_settings;
mod share_transactions;
pub mod streams_groups;
mod telemetry;
mod topics;
pub mod transactional_reads;
mod transactions;

use futures_util::future::LocalBoxFuture;

use crate::client::ParityClient;

/// Sends a series of requests, and records the responses in the client.
pub type Scenario = fn(&mut ParityClient) -> LocalBoxFuture<'_, ()>;

/// Pairs the name of each module with its `run` function.
macro_rules! scenarios {
    ($($name:ident),*) => { &[$((stringify!($name), |client| Box::pin($name::run(client)))),*] };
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
    telemetry,
    run_time_settings,
    streams_groups,
    share_groups,
    share_settings,
    share_sessions,
    share_fetch,
    share_acknowledge,
    share_offsets,
    share_transactions,
    share_dead_letters,
    controllers,
    operations
];
