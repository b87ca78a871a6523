//! The transactional ids of one partition of the transactions topic, as a state machine.

use floodmark_config::TransactionConfig;
use floodmark_wire::Malformed;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::metadata::decode_key;
use super::{Transaction, TransactionDecision, TransactionMetadata};
use crate::runtime::{CoordinatorStateMachine, ReplayedRecord, StepContext};
use crate::timer_map::TimerMap;

#[derive(Clone)]
pub struct TransactionStateMachine {
    pub config: TransactionConfig,
    pub decisions: mpsc::UnboundedSender<TransactionDecision>,
}

impl TransactionStateMachine {
    /// Passes on any decision that `work` makes.
    pub fn with_transaction<T>(
        &self,
        roster: &mut TimerMap<Transaction>,
        id: &str,
        step: &mut StepContext<'_>,
        work: impl FnOnce(&mut Transaction, &mut StepContext<'_>) -> T,
    ) -> T {
        roster.with_item(
            id,
            |id| Transaction::new(id, self.config),
            |transaction| {
                let result = work(transaction, step);
                // Nobody listens once the node is stopping. Its successor will find the decision in the log.
                drop(transaction.take_decision(step.coordinator_epoch).map(|decision| self.decisions.send(decision)));
                result
            },
        )
    }
}

impl CoordinatorStateMachine for TransactionStateMachine {
    type State = TimerMap<Transaction>;

    fn replay(
        &self,
        roster: &mut Self::State,
        ReplayedRecord { key, value, .. }: ReplayedRecord<'_>,
    ) -> Result<(), Malformed> {
        let Some(id) = decode_key(key)? else { return Ok(()) };
        let status = value.map(TransactionMetadata::decode).transpose()?;
        roster.with_item(id, |id| Transaction::new(id, self.config), |transaction| transaction.metadata = status);
        Ok(())
    }

    fn on_loaded(&self, roster: &mut Self::State, step: &mut StepContext<'_>) {
        roster.ids().iter().for_each(|id| {
            self.with_transaction(roster, id, step, |transaction, step| transaction.on_metadata_changed(step))
        });
    }

    fn next_deadline(&self, roster: &Self::State) -> Option<Instant> {
        roster.next_wake_up()
    }

    fn expire(&self, roster: &mut Self::State, step: &mut StepContext<'_>) {
        while let Some(id) = roster.take_due(step.now) {
            self.with_transaction(roster, &id, step, Transaction::expire);
        }
    }
}
