//! What a caller can have a node do, in plain arguments and apart from any protocol.
//!
//! Each operation of a [`Service`] authorizes its caller, validates its arguments, and has the controller or a replica
//! do the work. Nothing here knows of Kafka's messages or their versions: the handlers in `api/` translate those.

mod access;
mod append;
mod authorize;
mod cluster;
mod dead_letters;
mod delegation_tokens;
mod describe_settings;
pub mod duplicates;
mod partitions;
mod settings;
mod streams;
mod topics;

use std::time::Duration;

use floodmark_metadata::decide::Decision;
use floodmark_metadata::timeline::{Actor, AdminChange};
use floodmark_security::Caller;
use floodmark_wire::{ApiError, ErrorCode};
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

pub use access::CredentialChange;
pub use append::{BatchToAppend, WritableTopic};
pub use cluster::FIXED_FEATURES;
pub use dead_letters::dead_letter_topic_creator;
pub use delegation_tokens::NewToken;
pub use describe_settings::DescribedSetting;
pub use settings::{ConfigResource, SettingsChange};
pub use topics::{MutationQuota, NewPartitions, NewTopic, NewTopicLayout};

use crate::fault_hooks::InjectedError;
use crate::server::{CONTROLLER_TIMEOUT, Server};

/// How many decisions of one operation are at the controller at once. Concurrent decisions can share a Raft commit.
const CONCURRENT_DECISIONS: usize = 8;

/// A node's operations, on behalf of one caller.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub server: &'a Server,
    pub caller: &'a Caller,
    /// The name by which the timeline knows the caller's program.
    pub client_id: &'a str,
    /// Whether the caller has proved who it is with a delegation token.
    pub has_logged_in_with_token: bool,
    /// Always `None` outside a test cluster.
    pub injected_error: Option<InjectedErrorScope<'a>>,
}

/// An error that a test cluster has injected, and which authorizations it takes the place of.
#[derive(Clone, Copy)]
pub struct InjectedErrorScope<'a> {
    pub error: &'a InjectedError,
    pub is_only_for_topics: bool,
}

pub fn invalid_request(problem: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}

/// Runs the futures in `work`, a few at a time, and returns their results in order.
pub async fn run_concurrently<F: Future>(work: Vec<F>) -> Vec<F::Output> {
    stream::iter(work).buffered(CONCURRENT_DECISIONS).collect().await
}

impl Service<'_> {
    pub fn actor(&self) -> Actor {
        Actor::new(self.caller.clone(), self.client_id)
    }

    /// Has the controller run `decision` for the caller, who must already be authorized.
    async fn forward_to_controller<D: Decision<Response: Send + 'static>>(
        &self,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Response, ApiError> {
        self.server.forward_to_controller(Some(self.actor()), decision, deadline).await
    }

    /// Records changes that the caller has just made, and that the controller knows nothing of. This waits briefly for
    /// them to be committed, so that the caller then finds them in the timeline.
    pub async fn record_changes(&self, changes: impl IntoIterator<Item = AdminChange>) {
        let Server { host, cluster_health, event_reporter, .. } = self.server;
        let actor = self.actor();
        let now_ms = host.wall_clock_ms();
        let events = Vec::from_iter(changes.into_iter().flat_map(|change| change.into_events(Some(&actor), now_ms)));
        let limit = if cluster_health.view().has_lost_controller { Duration::ZERO } else { CONTROLLER_TIMEOUT };
        event_reporter.report(&events, limit).await;
    }
}
