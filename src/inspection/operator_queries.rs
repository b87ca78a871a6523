//! The questions of Floodmark's command line that Kafka's protocol has no request for.
//!
//! A query and its answer are JSON, in a tagged field of DescribeCluster. So they use a client's listener and login, and
//! survive a difference of versions. Apache Kafka ignores the tag.

use std::time::Duration;

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, RELEASE};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{AuthorizedView, ClientQuery, EventCursor, EventFilter, GroupSelection, HealthProblem};

/// How long a query for events waits until this node has all the metadata that the controller has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// The answer is a `Result` of an [`ApiError`] and the type that each variant names.
#[derive(Serialize, Deserialize)]
pub enum OperatorQuery {
    /// A list of [`HealthProblem`]s, for the broker that is asked: those of its stored data, and
    /// the dead letters that it cannot write.
    StorageProblems,
    /// A map from node ids to the versions of Floodmark that they run.
    Releases,
    /// An [`EventPage`](crate::EventPage).
    Events { filter: EventFilter, cursor: EventCursor, limit: usize },
    /// A [`ClientReport`](crate::ClientReport).
    Clients(ClientQuery),
    /// A [`GroupDetail`](crate::GroupDetail).
    Group(String),
}

impl AuthorizedView {
    pub async fn answer(self, query: &[u8]) -> Vec<u8> {
        let query = match serde_json::from_slice(query) {
            Ok(query) => query,
            Err(error) => {
                let problem = format!("This broker runs Floodmark {RELEASE}, and cannot read the query: {error}");
                return encode::<()>(Err(ApiError::new(ErrorCode::InvalidRequest, problem)));
            }
        };
        match query {
            OperatorQuery::StorageProblems => match self.require_permission(Operation::Describe, Resource::Cluster) {
                Ok(()) => encode(Ok(self.own_problems().await)),
                refused => encode(refused),
            },
            OperatorQuery::Releases => encode(self.releases().await),
            OperatorQuery::Events { filter, cursor, limit } => {
                let page = self.caught_up().await.events(filter, cursor, limit).await;
                self.encode_large(Ok(page)).await
            }
            OperatorQuery::Clients(query) => self.encode_large(self.clients(query).await).await,
            OperatorQuery::Group(id) => self.encode_large(self.group(&id, GroupSelection::ALL).await).await,
        }
    }

    async fn own_problems(&self) -> Vec<HealthProblem> {
        let mut problems = self.inspector.storage_problems().await;
        if let Some(broker) = self.inspector.node_id() {
            problems.extend(self.dead_letter_findings(broker, &self.inspector.dead_letter_problems()));
        }
        problems
    }

    /// A view that has every change which was committed before this call, if a controller says soon which those are.
    async fn caught_up(&self) -> Self {
        let control = &self.inspector.control;
        let has_controller = !control.health.view().has_lost_controller;
        if let Some(node) = self.inspector.started_node.get().filter(|_| has_controller) {
            // Otherwise the events that this node has are better than none.
            let _ =
                timeout(CATCH_UP_TIMEOUT, node.controller_client.newest_image(control.metadata.watch_image())).await;
        }
        self.inspector.authorized_view(self.caller.clone())
    }

    async fn encode_large<T: Serialize + Send + 'static>(&self, answer: Result<T, ApiError>) -> Vec<u8> {
        self.inspector.run_blocking(|| encode(answer)).await
    }
}

fn encode<T: Serialize>(answer: Result<T, ApiError>) -> Vec<u8> {
    serde_json::to_vec(&answer).expect("every answer has only keys that JSON allows")
}
