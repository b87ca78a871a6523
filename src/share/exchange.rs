//! The requests that share groups need between brokers. Each goes to the leader of some partition, which may be this
//! broker: of the group's partition of the offsets topic, of a queue's partition, or of a dead-letter topic's.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use floodmark_coordinator::{DeliveryState, FencingToken, StateWrite};
use floodmark_replication::AppendOptions;
use floodmark_wire::records::{ValidationBudget, validate};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionId};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::LeaderReport;
use crate::context::ShareContext;
use crate::queue::QueueId;

/// How far a dead letter may exceed its topic's `max.message.bytes`. The headers that explain it would otherwise keep a
/// record of the largest size out of a topic with the same limit.
const DEAD_LETTER_HEADROOM_BYTES: usize = 4 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub enum ShareRequest {
    /// To the coordinator.
    LoadState(QueueId, FencingToken),
    /// To the coordinator.
    WriteState(QueueId, StateWrite),
    /// To the queue's leader, whose state an operator has reset or deleted. It responds once it has noticed.
    VerifyState(QueueId),
    /// To the queue's leader, which has dead letters to write whether or not any consumer is there.
    Resume(QueueId),
    /// To the queue's leader.
    Report(QueueId),
    /// To the leader of a dead-letter topic's partition, with one batch. It responds before the batch is committed.
    AppendDeadLetters(PartitionId, Bytes),
    /// To that leader. Unlike the append, this can be repeated for as long as the commit takes.
    AwaitCommit(AppendedBatch),
}

/// Where a batch of dead letters is in its log. It stays there for as long as the leader epoch lasts.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AppendedBatch {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    end_offset: Offset,
}

#[derive(Serialize, Deserialize)]
pub enum ShareResponse {
    Done,
    /// `None` if the start offset is not chosen yet.
    State(Option<DeliveryState>),
    Report(LeaderReport),
    Appended(AppendedBatch),
}

impl ShareContext {
    /// Sends a request, once.
    pub async fn send(&self, request: ShareRequest) -> Result<ShareResponse, ApiError> {
        let partition = match &request {
            ShareRequest::LoadState(id, _) | ShareRequest::WriteState(id, _) => {
                self.groups.partition_for(&id.group).ok_or(ErrorCode::GroupIdNotFound)?
            }
            ShareRequest::VerifyState(id) | ShareRequest::Resume(id) | ShareRequest::Report(id) => id.partition,
            ShareRequest::AppendDeadLetters(partition, _)
            | ShareRequest::AwaitCommit(AppendedBatch { partition, .. }) => *partition,
        };
        self.leaders.send(partition, |_| request, |request| self.handle(request)).await
    }

    /// Takes a queue's state over from whoever had it. It retries through failovers of the coordinator.
    pub async fn load_state(
        &self,
        id: &QueueId,
        leader_epoch: LeaderEpoch,
    ) -> Result<(FencingToken, Option<DeliveryState>), ApiError> {
        let attempt = || async {
            let token = FencingToken { leader_epoch, load_number: self.load_count.fetch_add(1, Relaxed) };
            match self.send(ShareRequest::LoadState(id.clone(), token)).await {
                Ok(ShareResponse::State(state)) => Some(Ok((token, state))),
                Err(error) if error.code() == ErrorCode::FencedLeaderEpoch => {
                    Some(Err(ErrorCode::NotLeaderOrFollower.into()))
                }
                Err(error) if !error.code().is_retriable() => Some(Err(error)),
                _ => None,
            }
        };
        self.leaders.retry_with_backoff(attempt).await
    }

    /// The future is boxed because it is large, and most of its callers' futures live as long as a queue.
    pub fn handle(&self, request: ShareRequest) -> BoxFuture<'_, Result<ShareResponse, ApiError>> {
        let share_groups = self.groups.share_groups();
        let handling = async move {
            match request {
                ShareRequest::LoadState(id, token) => {
                    return share_groups.load_state(&id.group, id.partition, token).await.map(ShareResponse::State);
                }
                ShareRequest::Report(id) => return Ok(ShareResponse::Report(LeaderReport::new(self, &id)?)),
                ShareRequest::WriteState(id, write) => share_groups.write_state(&id.group, id.partition, write).await?,
                ShareRequest::VerifyState(id) => {
                    if let Some(queue) = self.queues.loaded(&id) {
                        // This fails if the queue was fenced and has closed, which is the point.
                        let _ = queue.wait_until_stored(queue.store_again()).await;
                    }
                }
                ShareRequest::Resume(id) => drop(self.queues.load(&id, &self.replicas)?),
                ShareRequest::AppendDeadLetters(partition, batch) => {
                    return self.append_dead_letters(partition, batch).map(ShareResponse::Appended);
                }
                ShareRequest::AwaitCommit(AppendedBatch { partition, leader_epoch, end_offset }) => {
                    let replica = self.replicas.get(partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
                    replica.commit_waiter(leader_epoch, Some(end_offset))?.wait().await?;
                }
            }
            Ok(ShareResponse::Done)
        };
        self.leaders.limit_handling(handling).boxed()
    }

    /// Appends a batch as if a producer had sent it with acks=all.
    fn append_dead_letters(&self, partition: PartitionId, batch: Bytes) -> Result<AppendedBatch, ApiError> {
        let replica = self.replicas.get(partition).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let mut budget = ValidationBudget::for_request(batch.len());
        let mut rules = replica.config().produce.clone();
        rules.max_batch_bytes += DEAD_LETTER_HEADROOM_BYTES;
        let validated = validate(batch, &rules, &mut budget, self.host.wall_clock_ms());
        let batch = validated.map_err(|rejection| rejection.error)?;
        let leader_epoch = replica.leading_epoch().ok_or(ErrorCode::NotLeaderOrFollower)?;
        let options =
            AppendOptions { needs_commit: true, leader_epoch: Some(leader_epoch), ..AppendOptions::default() };
        let end_offset = replica.append(batch, options)?.written.end_offset;
        Ok(AppendedBatch { partition, leader_epoch, end_offset })
    }
}
