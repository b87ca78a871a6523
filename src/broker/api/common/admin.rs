//! Sending the changes that an admin request asks for to the controller.

use floodmark_metadata::decide::{AccessEdit, AlterAccess};
use floodmark_security::Caller;
use floodmark_wire::ApiError;
use futures_util::{StreamExt, stream};

use super::timeouts::admin_deadline;
use crate::api::RequestContext;

/// How many decisions of one request are at the controller at once. Concurrent decisions can share a Raft commit.
const CONCURRENT_DECISIONS: usize = 8;
/// The most ACL, quota or user changes that are sent to the controller in one decision.
const MAX_EDITS_PER_DECISION: usize = 200;

/// Runs the futures in `work`, a few at a time, and returns their results in order.
pub async fn run_concurrently<F: Future>(work: Vec<F>) -> Vec<F::Output> {
    stream::iter(work).buffered(CONCURRENT_DECISIONS).collect().await
}

/// Has the controller apply changes to ACLs, quotas or users. Each edit is logged first, with who asked for it, because
/// it may take effect even if no response comes back.
pub async fn alter_access(context: &RequestContext<'_>, edits: &[AccessEdit]) -> Result<(), ApiError> {
    let deadline = admin_deadline(0);
    for chunk in edits.chunks(MAX_EDITS_PER_DECISION) {
        let Caller { principal, address } = &context.client.caller;
        for edit in chunk {
            match edit {
                AccessEdit::Put(entry) => tracing::info!("{principal} at {address} sets {entry}"),
                AccessEdit::Remove(key) => tracing::info!("{principal} at {address} removes {key}"),
            }
        }
        if let Err(error) = context.broker.forward_to_controller(AlterAccess(chunk.to_vec()), deadline).await {
            tracing::warn!(
                "the controller has not confirmed the changes to ACLs, users or quotas by {principal}: {error}"
            );
            return Err(error);
        }
    }
    Ok(())
}
