//! They run one after another on one cluster, and each has names of its own.

mod classic_groups;
mod committed_offsets;
mod consumer_groups;
mod deletion;
mod discovery;
mod fetch;
mod migration;
mod offsets_by_time;
mod operations;
mod produce;
mod reassignment;
mod settings;
mod topics;
mod transactional_reads;
mod transactions;

use futures_util::future::LocalBoxFuture;

use crate::talk::Talk;

type Scenario = fn(&mut Talk) -> LocalBoxFuture<'_, ()>;

macro_rules! scenarios {
    ($($name:ident),*) => { &[$((stringify!($name), |talk| Box::pin($name::run(talk)))),*] };
}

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
