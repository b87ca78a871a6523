//! A broker's log directories: the space used in each, the replicas that go offline when one fails, and moving a log
//! from one directory to another.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskError, DiskResult, DiskSpace};
use floodmark_metadata::decide::{MAX_PARTITIONS_PER_DECISION, TakeOffline};
use floodmark_storage::{Log, LogDirectoryMove, LogName};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use tokio::time::{Instant, sleep};

use crate::disk_scheduler::JobClass;
use crate::log_directory::LogDirectory;
use crate::replicas::ReplicaContext;
use crate::throttle::RateLimiter;
use crate::{Replica, ReplicaEvent, ReplicaManager};

/// The most bytes that one disk job copies while moving a log.
const MAX_CHUNK_BYTES: usize = 8 << 20;

/// One log directory and the logs in it, as DescribeLogDirs reports them.
pub struct DirectoryUsage {
    pub path: PathBuf,
    /// `None` if the directory has failed.
    pub space: Option<DiskSpace>,
    pub logs: Vec<LogUsage>,
}

/// The size of one log in a directory.
#[derive(Clone)]
pub struct LogUsage {
    pub name: LogName,
    pub bytes: u64,
    pub end: Offset,
    /// Set only for a future log, which is a copy still being moved here: the most offsets that it can lack.
    pub future_lag: Option<i64>,
}

/// The directory that an operator wants a replica moved to, and the progress of the move.
#[derive(Clone)]
pub(crate) struct MoveDestination {
    pub path: PathBuf,
    /// The bytes copied so far, and the base offset of the segment that is being copied.
    copied: (u64, Offset),
}

impl ReplicaManager {
    /// Lists every log directory with its logs. A log that is being moved appears in both directories.
    pub async fn directory_usage(&self) -> Vec<DirectoryUsage> {
        let mut logs = BTreeMap::<PathBuf, Vec<LogUsage>>::new();
        let destinations = self.context.move_destinations.lock().clone();
        for (path, usage) in self.all().iter().map(|replica| replica.usage()) {
            if let Some(MoveDestination { path, copied: (bytes, position) }) =
                destinations.get(&usage.name.id).filter(|destination| destination.path != path)
            {
                let future =
                    LogUsage { bytes: *bytes, future_lag: Some((usage.end - *position).max(0)), ..usage.clone() };
                logs.entry(path.clone()).or_default().push(future);
            }
            logs.entry(path).or_default().push(usage);
        }
        let this = self.clone();
        let usage = |(path, space): (PathBuf, Option<DiskSpace>)| DirectoryUsage {
            logs: logs.remove(&path).filter(|_| space.is_some()).unwrap_or_default(),
            path,
            space,
        };
        let spaces = self.context.host.blocking(move || this.directory_spaces()).await;
        spaces.into_iter().map(usage).collect()
    }

    /// The disk space of each log directory, or `None` if it has failed or cannot be measured. Does blocking I/O.
    pub fn directory_spaces(&self) -> Vec<(PathBuf, Option<DiskSpace>)> {
        let space = |(path, is_online): (&Path, bool)| {
            let space = if is_online { self.context.host.disk.space(path).ok() } else { None };
            (path.to_owned(), space)
        };
        self.context.store.directories().map(space).collect()
    }

    /// The size on this broker of each topic that has any data here.
    pub fn bytes_by_topic(&self) -> Vec<(TopicId, u64)> {
        let all = self.all();
        let topics = all.chunk_by(|one, next| one.id().topic == next.id().topic);
        let sizes =
            topics.map(|replicas| (replicas[0].id().topic, replicas.iter().map(|replica| replica.size_bytes()).sum()));
        sizes.filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Starts moving a replica to the directory `destination`. If this broker does not hold the replica yet, the result
    /// is `ReplicaNotAvailable`, and the replica will be created in `destination`. `id` is `None` for an unknown
    /// partition.
    pub fn request_directory_move(&self, id: Option<PartitionId>, destination: &Path) -> Result<(), ErrorCode> {
        let is_destination = |path: &Path| std::path::absolute(path).is_ok_and(|path| path == destination);
        let (path, is_online) =
            self.context.store.directories().find(|(path, _)| is_destination(path)).ok_or(ErrorCode::LogDirNotFound)?;
        let id = id.ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let replica = self.get(id);
        if !is_online || replica.as_ref().is_some_and(|replica| replica.retire_if_offline()) {
            return Err(ErrorCode::KafkaStorageError);
        }
        self.context
            .move_destinations
            .lock()
            .insert(id, MoveDestination { path: path.to_owned(), copied: (0, Offset(0)) });
        self.context.pending_moves.mark(id);
        if replica.is_some() { Ok(()) } else { Err(ErrorCode::ReplicaNotAvailable) }
    }

    /// Retires the replicas whose directories have failed, and tells the controller.
    pub(crate) async fn report_offline_replicas(&self) -> Result<(), ApiError> {
        let mut offline = Vec::new();
        for replica in self.all() {
            if replica.retire_if_offline() {
                offline.push(replica.id());
            }
        }
        for chunk in offline.chunks(MAX_PARTITIONS_PER_DECISION) {
            let request = TakeOffline { broker: self.context.broker, partitions: chunk.to_vec() };
            self.context.controller_client.submit(request).await?;
        }
        Ok(())
    }
}

impl ReplicaContext {
    pub fn directory_of(&self, log: &Log) -> Arc<LogDirectory> {
        let holds_log = |directory: &&Arc<LogDirectory>| directory.path == log.data_directory();
        self.directories.iter().find(holds_log).expect("every log comes from this broker's store").clone()
    }

    /// Takes the directory at `path` offline, after an error that leaves nothing there to be trusted. If the node
    /// cannot go on without the directory, it stops.
    pub fn fail_directory(&self, path: &Path, error: &DiskError) {
        if self.store.take_directory_offline(path, error) {
            self.check_failed_directories();
        } else {
            // The node is stopping with `error`, so a second failure on the same disk has nobody to go to.
            drop(self.store.unmark_running());
            self.control.fatal.raise(error);
        }
    }

    /// Publishes the number of failed directories, and stops the node if one of them holds the quorum's files. Call it
    /// after any operation that may have taken a directory offline.
    pub fn check_failed_directories(&self) {
        let config = &self.control.config;
        let failed = Vec::from_iter(self.store.directories().filter(|(_, is_online)| !is_online).map(|(path, _)| path));
        if config.roles.controller && failed.contains(&&*config.metadata_dir) {
            self.control.fatal.raise(format!(
                "the directory {} has failed, and holds the quorum's files",
                config.metadata_dir.display()
            ));
        }
        self.failed_directories.send_if_different(failed.len());
    }
}

/// Tells the controller which replicas are offline, each time that another directory fails.
pub async fn report_failed_directories(replicas: ReplicaManager) -> Result<(), ApiError> {
    let mut failed = replicas.context.failed_directories.subscribe();
    let mut reported_count = 0;
    loop {
        reported_count = failed.wait_for(|&count| (count > reported_count).then_some(count)).await;
        replicas.report_offline_replicas().await?;
    }
}

/// Carries out the requested moves between log directories, one log at a time.
pub async fn run_directory_moves(replicas: ReplicaManager) {
    let context = &replicas.context;
    let mut limiter = RateLimiter::default();
    loop {
        context.pending_moves.wait().await;
        for replica in replicas.take_marked(&context.pending_moves) {
            // The destination may change during a move, so it is read again for each attempt.
            let destination =
                || context.move_destinations.lock().get(&replica.id()).map(|destination| destination.path.clone());
            let needs_move = |path: &PathBuf| {
                let (current_path, _) = replica.usage();
                *path != current_path && replica.leader_epoch().is_some()
            };
            while let Some(path) = destination().filter(needs_move) {
                if let Err(error) = try_directory_move(context, &replica, &path, &mut limiter).await {
                    tracing::error!(
                        "{} cannot be moved to {}, and stays where it is: {error}",
                        replica.name(),
                        path.display()
                    );
                    break;
                }
            }
            replica.end_directory_move();
            context.move_destinations.lock().remove(&replica.id());
        }
        let image = replicas.image();
        context.move_destinations.lock().retain(|id, _| image.partition(*id).is_some());
    }
}

/// Makes one attempt to move a log to `path`. Returns when the log has moved, has been truncated, or is wanted in
/// another directory. If the log is being compacted, this only waits a little, and the caller tries again.
async fn try_directory_move(
    context: &ReplicaContext,
    replica: &Arc<Replica>,
    path: &Path,
    limiter: &mut RateLimiter,
) -> DiskResult<()> {
    let Some(mut directory_move) = replica.begin_directory_move(path) else {
        sleep(context.timeouts().tick_interval()).await;
        return Ok(());
    };
    // Returns false if `path` is no longer the destination.
    let record_progress = |directory_move: &LogDirectoryMove| {
        let mut destinations = context.move_destinations.lock();
        let Some(destination) = destinations.get_mut(&replica.id()).filter(|destination| destination.path == path)
        else {
            return false;
        };
        destination.copied = (directory_move.copied_bytes, directory_move.current_base_offset());
        true
    };
    let mut has_moved = Ok(false);
    while matches!(has_moved, Ok(false))
        && record_progress(&directory_move)
        && replica.update_directory_move(&mut directory_move)
    {
        let rate = context.throttles.lock().rates.log_dir_move;
        let limit = match rate.map_or(Ok(MAX_CHUNK_BYTES), |rate| limiter.allowance(rate, Instant::now())) {
            Ok(bytes) => bytes.min(MAX_CHUNK_BYTES),
            Err(pause) => {
                sleep(pause).await;
                continue;
            }
        };
        let copied_before = directory_move.copied_bytes;
        (has_moved, directory_move) = copy_next_chunk(replica, directory_move, limit).await;
        if rate.is_some() {
            limiter.charge((directory_move.copied_bytes - copied_before) as usize);
        }
    }
    if matches!(has_moved, Ok(true)) {
        context.host.report_to_simulator(&ReplicaEvent::MovedDirectory);
        tracing::info!("{} has moved to {}", replica.name(), path.display());
    } else {
        replica.run_on_disk(JobClass::Bulk, async move { directory_move.abandon() }).await;
    }
    context.check_failed_directories();
    has_moved.map(drop)
}

/// Copies up to `limit` bytes, and switches the log to its new directory once there is no more to copy. Returns whether
/// the log has moved.
async fn copy_next_chunk(
    replica: &Arc<Replica>,
    mut directory_move: LogDirectoryMove,
    limit: usize,
) -> (DiskResult<bool>, LogDirectoryMove) {
    let position = directory_move.current_base_offset();
    let copy = async move { (directory_move.copy_next_chunk(limit as u64), directory_move) };
    let (has_more, mut directory_move) = replica.run_on_disk(JobClass::Bulk, copy).await;
    if let Ok(true) = has_more {
        return (Ok(false), directory_move);
    }
    let moved_replica = replica.clone();
    let finish = async move {
        let has_moved = match has_more {
            Ok(_) => moved_replica.finish_directory_move(&mut directory_move),
            // A missing or short segment is no fault if retention has deleted it meanwhile, or the log was truncated.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                let is_explained = !moved_replica.update_directory_move(&mut directory_move)
                    || directory_move.current_base_offset() != position;
                if is_explained { Ok(false) } else { Err(error) }
            }
            Err(error) => Err(error),
        };
        (has_moved, directory_move)
    };
    replica.run_log_job(JobClass::Bulk, finish).await
}
