//! The replies for which a session has to wait for the disk.

use std::sync::Arc;

use floodmark_wire::{EpochEnd, ErrorCode, PartitionId};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::FetchStream;
use super::response::Reply;
use crate::Replica;
use crate::disk_scheduler::JobClass;
use crate::protocol::{LogMismatch, StreamId};
use crate::replica::cleaning_jobs;

/// The most disk jobs that one session has at a time. This bounds its memory, and leaves threads for consumers' reads.
const MAX_DISK_JOBS: usize = 4;

/// The disk jobs of one session that have not ended.
#[derive(Default)]
pub struct DiskJobs {
    running: FuturesUnordered<BoxFuture<'static, DiskReply>>,
    /// Whether one of them may be a throttled read. A throttle is charged when the records are sent, so nothing more
    /// may be read until then.
    has_throttled_read: bool,
}

/// The outcome of a stream's disk job. The cause of an error has been logged.
pub struct DiskReply {
    pub partition: PartitionId,
    pub stream: StreamId,
    pub reply: Result<Reply, ErrorCode>,
}

impl DiskJobs {
    /// Whether another job may be started. No stream is served otherwise, since any could turn out to need one.
    pub fn has_room(&self) -> bool {
        self.running.len() < MAX_DISK_JOBS && !self.has_throttled_read
    }

    /// Sets `stream` aside until `job` ends.
    pub fn start(
        &mut self,
        partition: PartitionId,
        stream: &mut FetchStream,
        job: impl Future<Output = Result<Reply, ErrorCode>> + Send + 'static,
    ) {
        stream.has_disk_job = true;
        let stream = stream.id;
        self.running.push(job.map(move |reply| DiskReply { partition, stream, reply }).boxed());
    }

    /// Leaves no room until every job that is running has ended.
    pub fn mark_throttled(&mut self) {
        self.has_throttled_read = true;
    }

    /// Waits for a job to end. Returns `None` at once if none is running.
    pub async fn next(&mut self) -> Option<DiskReply> {
        let reply = self.running.next().await;
        self.has_throttled_read &= !self.running.is_empty();
        reply
    }
}

/// The reply to a follower whose log ends before this one begins.
pub async fn log_start_reply(replica: Arc<Replica>, reported_end: EpochEnd) -> Result<Reply, ErrorCode> {
    let snapshot = replica.run_log_job(JobClass::Urgent, cleaning_jobs::log_start_snapshot).await;
    let snapshot = snapshot.inspect_err(|error| tracing::error!("{error}"));
    let snapshot = snapshot.map_err(|_| ErrorCode::KafkaStorageError)?;
    Ok(Reply::Mismatch(reported_end, LogMismatch::StartsAt(snapshot)))
}

/// The reply to a follower that has to compare the checksum of its last batch with this log's.
pub async fn checksum_reply(replica: Arc<Replica>, reported_end: EpochEnd) -> Result<Reply, ErrorCode> {
    let checked = replica.clone();
    let read = async move { checked.reader().checksum_at(reported_end.end_offset + -1) };
    let checksum = replica.run_on_disk(JobClass::Read, read).await?;
    Ok(Reply::Mismatch(reported_end, LogMismatch::LastBatchChecksum(checksum)))
}
