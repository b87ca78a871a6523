//! The state machine for one partition of the transactions topic: the transactional ids that hash to it.

use floodmark_config::TransactionConfig;
use floodmark_wire::Malformed;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::metadata::decode_key;
use super::{Transaction, TransactionDecision, TransactionMetadata};
use crate::runtime::{CoordinatorStateMachine, ReplayedRecord, StepContext};
use crate::timer_map::TimerMap;

/// Connects a map of transactional ids to the coordinator runtime.
#[derive(Clone)]
pub struct TransactionStateMachine {
    pub config: TransactionConfig,
    /// Where commit and abort decisions go, so that their markers get written.
    pub decisions: mpsc::UnboundedSender<TransactionDecision>,
}

impl TransactionStateMachine {
    /// Runs `work` on the transactional id `id`, and sends on any decision that it makes.
    pub fn with_transaction<T>(
        &self,
        transactions: &mut TimerMap<Transaction>,
        id: &str,
        step: &mut StepContext<'_>,
        work: impl FnOnce(&mut Transaction, &mut StepContext<'_>) -> T,
    ) -> T {
        transactions.with_item(
            id,
            |id| Transaction::new(id, self.config),
            |transaction| {
                let result = work(transaction, step);
                if let Some(decision) = transaction.take_decision(step.coordinator_epoch) {
                    // This fails only when the node is stopping. The next coordinator finds the decision in the log.
                    let _ = self.decisions.send(decision);
                }
                result
            },
        )
    }
}

impl CoordinatorStateMachine for TransactionStateMachine {
    type State = TimerMap<Transaction>;

    fn replay(
        &self,
        transactions: &mut Self::State,
        ReplayedRecord { key, value, .. }: ReplayedRecord<'_>,
    ) -> Result<(), Malformed> {
        let Some(id) = decode_key(key)? else { return Ok(()) };
        let metadata = value.map(TransactionMetadata::decode).transpose()?;
        transactions.with_item(
            id,
            |id| Transaction::new(id, self.config),
            |transaction| transaction.metadata = metadata,
        );
        Ok(())
    }

    fn on_loaded(&self, transactions: &mut Self::State, step: &mut StepContext<'_>) {
        for id in transactions.ids() {
            self.with_transaction(transactions, &id, step, |transaction, step| transaction.on_metadata_changed(step));
        }
    }

    fn next_deadline(&self, transactions: &Self::State) -> Option<Instant> {
        transactions.next_wake_up()
    }

    fn expire(&self, transactions: &mut Self::State, step: &mut StepContext<'_>) {
        while let Some(id) = transactions.take_due(step.now) {
            self.with_transaction(transactions, &id, step, Transaction::expire);
        }
    }
}
