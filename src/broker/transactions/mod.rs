//! What transactions need between brokers: a leader asks a coordinator whether one may write, and a coordinator has
//! leaders write its markers. Each errand goes to whoever leads some partition, which may be this broker.

mod admission;
mod markers;

use std::convert::Infallible;
use std::time::Duration;

use floodmark_coordinator::Admission;
use floodmark_metadata::Image;
use floodmark_peer::{Connection, PeerError, answer_all};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, PartitionId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use admission::Admit;
pub use admission::{Opening, Warrants};
use markers::Mark;

use crate::broker::Broker;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Errand {
    Admit(Admit),
    Mark(Mark),
}

/// An admission for the one kind, and none for the other.
pub type Report = Result<Option<Admission>, ApiError>;

impl Broker {
    pub async fn serve_errands(&self, connection: Connection) -> Result<Infallible, PeerError> {
        answer_all(connection, |errand| self.run_errand(errand)).await
    }

    async fn run_errand(&self, errand: Errand) -> Report {
        let run = async {
            match errand {
                Errand::Admit(admit) => self.admit(admit).await.map(Some),
                Errand::Mark(mark) => self.mark(mark).await.map(|()| None),
            }
        };
        Ok(timeout(self.config.timers.failover_patience(), run).await.unwrap_or(Err(ErrorCode::RequestTimedOut))?)
    }

    /// One attempt, which ends early if `partition` gets another leader.
    async fn send_errand(&self, partition: PartitionId, errand: impl FnOnce(LeaderEpoch) -> Errand) -> Report {
        let (image, mut images) = (self.replicas.image(), self.replicas.images());
        let current = image.partition(partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let (leader, epoch) = (current.leader.ok_or(ErrorCode::LeaderNotAvailable)?, current.leader_epoch);
        if leader == self.id {
            return self.run_errand(errand(epoch)).await;
        }
        let address = image.broker(leader).and_then(|broker| broker.endpoints.get(&self.config.listeners.inter_broker));
        let has_moved = |image: &Image| image.partition(partition).is_none_or(|now| now.leader_epoch != epoch);
        tokio::select! {
            biased;
            report = self.errands.ask(address.ok_or(ErrorCode::ListenerNotFound)?, errand(epoch)) => {
                report.ok_or(ErrorCode::NetworkException)?
            }
            () = images.wait_until(|image| has_moved(image)) => Err(ErrorCode::NotLeaderOrFollower.into()),
        }
    }

    /// Repeats `attempt` until it gives something. News from the controller cuts a pause short.
    async fn keep_trying<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn() -> F) -> T {
        let mut pause = FIRST_PAUSE;
        loop {
            let version = self.replicas.image().version;
            if let Some(outcome) = attempt().await {
                return outcome;
            }
            let _ = timeout(pause, self.replicas.images().wait_until(|image| image.version > version)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
