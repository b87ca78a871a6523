//! Sending the changes that an admin request asks for to the controller, and recording who has asked.

use std::time::Duration;

use floodmark_metadata::decide::{AccessEdit, AlterAccess, Decision};
use floodmark_metadata::timeline::{Actor, AdminChange};
use floodmark_wire::ApiError;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::timeouts::admin_deadline;
use crate::api::RequestContext;
use crate::broker::{Broker, CONTROLLER_TIMEOUT};

/// How many decisions of one request are at the controller at once. Concurrent decisions can share a Raft commit.
const CONCURRENT_DECISIONS: usize = 8;
/// The most ACL, quota or user changes that are sent to the controller in one decision.
const MAX_EDITS_PER_DECISION: usize = 200;

/// Runs the futures in `work`, a few at a time, and returns their results in order.
pub async fn run_concurrently<F: Future>(work: Vec<F>) -> Vec<F::Output> {
    stream::iter(work).buffered(CONCURRENT_DECISIONS).collect().await
}

/// Has the controller apply changes to ACLs, quotas or users.
pub async fn alter_access(context: &RequestContext<'_>, edits: &[AccessEdit]) -> Result<(), ApiError> {
    let deadline = admin_deadline(0);
    for chunk in edits.chunks(MAX_EDITS_PER_DECISION) {
        context.forward_to_controller(AlterAccess(chunk.to_vec()), deadline).await?;
    }
    Ok(())
}

impl RequestContext<'_> {
    pub fn actor(&self) -> Actor {
        Actor::new(self.client.caller.clone(), &self.header.client_id)
    }

    /// Has the controller run `decision` for this request's client.
    pub async fn forward_to_controller<D: Decision<Response: Send + 'static>>(
        &self,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Response, ApiError> {
        self.broker.forward_to_controller(Some(self.actor()), decision, deadline).await
    }

    /// Records changes that this request has just made, and that the controller knows nothing of. This waits briefly for
    /// them to be committed, so that the client then finds them in the timeline.
    pub async fn record_changes(&self, changes: impl IntoIterator<Item = AdminChange>) {
        let Broker { host, cluster_health, event_reporter, .. } = self.broker;
        let actor = self.actor();
        let now_ms = host.wall_clock_ms();
        let events = Vec::from_iter(changes.into_iter().flat_map(|change| change.into_events(Some(&actor), now_ms)));
        let limit = if cluster_health.view().has_lost_controller { Duration::ZERO } else { CONTROLLER_TIMEOUT };
        event_reporter.report(&events, limit).await;
    }
}
