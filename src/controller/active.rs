//! The active controller: decides, commits, and only then replies.

use std::sync::Arc;

use floodmark_metadata::decide::{self, BrokerLife, Command, Draft, LogReports, SetBrokerState};
use floodmark_metadata::{BrokerState, Image, Record};
use floodmark_raft::{Batch, Quorum, QuorumError};
use floodmark_wire::{ClusterId, NodeId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use crate::announce::announce;
use crate::liveness::Liveness;
use crate::protocol::Reply;
use crate::{Control, feed};

/// Work for the active controller. If this node is not, or stops being, that, the reply is dropped.
pub enum Work {
    Heard(NodeId),
    Decide(Command, oneshot::Sender<Reply>),
}

/// Acts as the controller whenever this node leads the quorum.
pub async fn run(control: Control, quorum: Arc<Quorum>, mut queue: mpsc::Receiver<Work>) {
    let (me, mut status) = (Some(quorum.voter()), quorum.status());
    loop {
        let term = tokio::select! {
            biased;
            term = status.wait_for(|status| (status.leader == me).then_some(status.term)) => term,
            _ = async { while queue.recv().await.is_some() {} } => return,
        };
        tokio::select! {
            biased;
            () = status.wait_until(|status| status.leader != me || status.term != term) => {}
            Err(error) = Controller::lead(&control, &quorum, term, &mut queue) => {
                tracing::debug!("the controller pauses: {error}");
                sleep(control.config.timers.election_timeout / 10).await;
            }
        }
    }
}

struct Controller<'a> {
    control: &'a Control,
    quorum: &'a Quorum,
    liveness: Liveness,
    reports: LogReports,
}

impl<'a> Controller<'a> {
    async fn lead(
        control: &'a Control,
        quorum: &'a Quorum,
        term: u64,
        queue: &mut mpsc::Receiver<Work>,
    ) -> Result<(), QuorumError> {
        quorum.catch_up_as_leader().await?;
        tracing::info!("node {} is the active controller, in term {term}", quorum.voter());
        let liveness = Liveness::new(control.config.timers.session_timeout, Instant::now());
        let mut controller = Self { control, quorum, liveness, reports: LogReports::default() };
        let mut next_check = Instant::now();
        loop {
            let image = control.feed.image();
            let has_work = image.cluster_id.is_none() || image.brokers().any(|broker| !broker.is_swept);
            let first = tokio::select! {
                biased;
                Some(work) = queue.recv() => Some(work),
                () = std::future::ready(()), if has_work => None,
                () = sleep_until(next_check) => None,
            };
            let is_check_due = next_check <= Instant::now();
            if is_check_due {
                next_check = Instant::now() + controller.liveness.check_interval();
            }
            let work = first.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok()));
            controller.run_batch(&image, work, is_check_due).await?;
        }
    }

    /// One batch is in flight at a time. All that queues behind it goes into the next.
    async fn run_batch(
        &mut self,
        image: &Image,
        mut queued: impl Iterator<Item = Work>,
        is_check_due: bool,
    ) -> Result<(), QuorumError> {
        let mut draft = Draft::new(image.clone(), &mut self.reports);
        if image.cluster_id.is_none() {
            draft.put(Record::ClusterId(ClusterId::random(&self.control.host)));
        }
        let mut replies = Vec::new();
        while !draft.is_full()
            && let Some(work) = queued.next()
        {
            match work {
                Work::Heard(broker) => self.liveness.hear(broker, Instant::now()),
                Work::Decide(_, reply) if reply.is_closed() => {}
                Work::Decide(command, reply) => replies.push((reply, command.decide(&mut draft))),
            }
        }
        // In a full draft, heartbeats may still be waiting in the queue.
        if is_check_due && !draft.is_full() {
            let active = draft.image().active_brokers().map(|broker| broker.life());
            self.liveness.silent(active, Instant::now()).into_iter().for_each(|broker| fence(broker, &mut draft));
        }
        decide::sweep(&mut draft);

        let (changes, mut version) = (draft.into_changes(), image.version);
        if !changes.is_empty() {
            self.quorum
                .commit(Batch { based_on: version, changes: changes.iter().map(feed::encode).collect() })
                .await?;
            version += 1;
            announce(image, &self.control.feed.image(), &changes);
        }
        for (reply, result) in replies {
            drop(reply.send(Reply::Done { result: result.map(Into::into), version }));
        }
        Ok(())
    }
}

fn fence(broker: BrokerLife, draft: &mut Draft<'_>) {
    let fenced = Command::from(SetBrokerState { broker, state: BrokerState::Fenced }).decide(draft);
    assert!(fenced.is_ok(), "{broker:?} was active a moment ago: {fenced:?}");
}
