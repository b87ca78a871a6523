//! The transactional ids of one partition of the transactions topic, as a state machine.

use floodmark_config::TransactionConfig;
use floodmark_wire::Malformed;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::status::decode_key;
use super::{Decision, Status, Transaction};
use crate::roster::Roster;
use crate::runtime::{Machine, Replayed, Step};

#[derive(Clone)]
pub struct TransactionMachine {
    pub config: TransactionConfig,
    pub decisions: mpsc::UnboundedSender<Decision>,
}

impl TransactionMachine {
    /// Passes on any decision that `work` makes.
    pub fn with<T>(
        &self,
        roster: &mut Roster<Transaction>,
        id: &str,
        step: &mut Step<'_>,
        work: impl FnOnce(&mut Transaction, &mut Step<'_>) -> T,
    ) -> T {
        roster.with(
            id,
            |id| Transaction::new(id, self.config),
            |transaction| {
                let result = work(transaction, step);
                // Nobody listens once the node is stopping. Its successor will find the decision in the log.
                drop(transaction.take_decision(step.epoch).map(|decision| self.decisions.send(decision)));
                result
            },
        )
    }
}

impl Machine for TransactionMachine {
    type State = Roster<Transaction>;

    fn replay(&self, roster: &mut Self::State, Replayed { key, value, .. }: Replayed<'_>) -> Result<(), Malformed> {
        let Some(id) = decode_key(key)? else { return Ok(()) };
        let status = value.map(Status::decode).transpose()?;
        roster.with(id, |id| Transaction::new(id, self.config), |transaction| transaction.status = status);
        Ok(())
    }

    fn start(&self, roster: &mut Self::State, step: &mut Step<'_>) {
        roster.ids().iter().for_each(|id| self.with(roster, id, step, |transaction, step| transaction.take_up(step)));
    }

    fn next_deadline(&self, roster: &Self::State) -> Option<Instant> {
        roster.next_wake_up()
    }

    fn expire(&self, roster: &mut Self::State, step: &mut Step<'_>) {
        while let Some(id) = roster.take_due(step.now) {
            self.with(roster, &id, step, Transaction::expire);
        }
    }
}
