//! Electing the leaders of partitions, and reassigning their replicas.

use std::collections::BTreeMap;

use floodmark_metadata::decide::{ElectLeaders, MAX_PARTITIONS_PER_DECISION, Reassign};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId};
use tokio::time::{Instant, sleep};

use super::Service;

impl Service<'_> {
    /// Asks the controller to elect a leader for each partition in `undecided`. An unclean election has no result until
    /// the live replicas have told the controller where their logs end, so it is retried until then or until
    /// `deadline`.
    pub async fn elect_leaders(
        &self,
        is_unclean: bool,
        mut undecided: Vec<PartitionId>,
        deadline: Instant,
    ) -> Result<BTreeMap<PartitionId, Result<(), ApiError>>, ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        let mut outcomes = BTreeMap::new();
        while !undecided.is_empty() {
            let partitions: Vec<_> = undecided.drain(..undecided.len().min(MAX_PARTITIONS_PER_DECISION)).collect();
            let decision = ElectLeaders { is_unclean, partitions: partitions.clone() };
            let response = self.forward_to_controller(decision, deadline).await;
            let decided_before = outcomes.len();
            let mut results = response.map(Vec::into_iter);
            for id in partitions {
                let outcome = match &mut results {
                    Ok(results) => results.next().flatten(),
                    Err(error) => Some(Err(error.clone())),
                };
                if let Some(outcome) = outcome {
                    outcomes.insert(id, outcome);
                } else if Instant::now() >= deadline {
                    outcomes.insert(id, Err(ErrorCode::RequestTimedOut.into()));
                } else {
                    undecided.push(id);
                }
            }
            if outcomes.len() == decided_before {
                sleep(self.server.timeouts.tick_interval()).await;
            }
        }
        Ok(outcomes)
    }

    /// Starts reassigning each partition to its replicas, or cancels its reassignment if they are `None`. Returns one
    /// result for each target.
    pub async fn reassign(
        &self,
        targets: &[(PartitionId, Option<Vec<NodeId>>)],
        may_change_replication_factor: bool,
        deadline: Instant,
    ) -> Result<Vec<Result<(), ApiError>>, ApiError> {
        self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
        let mut outcomes = Vec::new();
        for chunk in targets.chunks(MAX_PARTITIONS_PER_DECISION) {
            let decision = Reassign { targets: chunk.to_vec(), may_change_replication_factor };
            outcomes.extend(self.forward_to_controller(decision, deadline).await?);
        }
        Ok(outcomes)
    }
}
