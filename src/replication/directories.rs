//! A broker's several directories: what is in each, the replicas that go offline with one, and moves between them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskResult, DiskSpace};
use floodmark_metadata::decide::{MAX_PARTITIONS_PER_DECISION, TakeOffline};
use floodmark_storage::{LogDirectoryMove, LogName};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use tokio::time::{Instant, sleep};

use crate::replicas::ReplicaContext;
use crate::throttle::RateLimiter;
use crate::{Replica, ReplicaEvent, ReplicaManager};

/// The most that one job copies.
const MAX_CHUNK_BYTES: usize = 8 << 20;

pub struct DirectoryUsage {
    pub path: PathBuf,
    /// `None` if it has failed.
    pub space: Option<DiskSpace>,
    pub logs: Vec<LogUsage>,
}

#[derive(Clone)]
pub struct LogUsage {
    pub name: LogName,
    pub bytes: u64,
    pub end: Offset,
    /// For a copy that is on its way from another directory, how many offsets it lacks at most.
    pub future_lag: Option<i64>,
}

/// The directory that an operator wants a replica in, and how far its copy there has come.
#[derive(Clone)]
pub(crate) struct MoveDestination {
    pub path: PathBuf,
    copied: (u64, Offset),
}

impl ReplicaManager {
    pub async fn directory_usage(&self) -> Vec<DirectoryUsage> {
        let (mut logs, destinations) =
            (BTreeMap::<PathBuf, Vec<LogUsage>>::new(), self.context.move_destinations.lock().clone());
        for (path, usage) in self.all().iter().map(|replica| replica.usage()) {
            if let Some(MoveDestination { path, copied: (bytes, position) }) =
                destinations.get(&usage.name.id).filter(|to| to.path != path)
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
        self.context.host.blocking(move || this.directory_spaces()).await.into_iter().map(usage).collect()
    }

    /// One that has failed has no space. Blocks.
    pub fn directory_spaces(&self) -> Vec<(PathBuf, Option<DiskSpace>)> {
        let space = |(path, works): (&Path, bool)| {
            (path.to_owned(), works.then(|| self.context.host.disk.space(path).ok()).flatten())
        };
        self.context.store.directories().map(space).collect()
    }

    /// Of the topics that take any room.
    pub fn bytes_by_topic(&self) -> Vec<(TopicId, u64)> {
        let all = self.all();
        let topics = all.chunk_by(|one, next| one.id().topic == next.id().topic);
        let sizes = topics.map(|same| (same[0].id().topic, same.iter().map(|replica| replica.size_bytes()).sum()));
        sizes.filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Has a replica moved to `destination`. If this broker has none yet, that is where it will be created.
    pub fn request_directory_move(&self, id: Option<PartitionId>, destination: &Path) -> Result<(), ErrorCode> {
        let is_meant = |path: &Path| std::path::absolute(path).is_ok_and(|path| path == destination);
        let (path, works) =
            self.context.store.directories().find(|(path, _)| is_meant(path)).ok_or(ErrorCode::LogDirNotFound)?;
        let id = id.ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let replica = self.get(id);
        if !works || replica.as_ref().is_some_and(|replica| replica.retire_if_offline()) {
            return Err(ErrorCode::KafkaStorageError);
        }
        self.context
            .move_destinations
            .lock()
            .insert(id, MoveDestination { path: path.to_owned(), copied: (0, Offset(0)) });
        self.context.pending_moves.mark(id);
        replica.map(drop).ok_or(ErrorCode::ReplicaNotAvailable)
    }

    /// Retires the replicas whose directories have failed, and tells the controller.
    pub(crate) async fn report_offline_replicas(&self) -> Result<(), ApiError> {
        let offline =
            Vec::from_iter(self.all().iter().filter(|replica| replica.retire_if_offline()).map(|replica| replica.id()));
        for some in offline.chunks(MAX_PARTITIONS_PER_DECISION) {
            self.context
                .controller_client
                .submit(TakeOffline { broker: self.context.broker, partitions: some.to_vec() })
                .await?;
        }
        Ok(())
    }
}

impl ReplicaContext {
    /// For whoever may have made the store give up a directory.
    pub fn check_failed_directories(&self) {
        let config = &self.control.config;
        let failed = Vec::from_iter(self.store.directories().filter(|(_, works)| !works).map(|(path, _)| path));
        if config.roles.controller && failed.contains(&&*config.metadata_dir) {
            self.control.fatal.raise(format!(
                "the directory {} has failed, and holds the quorum's files",
                config.metadata_dir.display()
            ));
        }
        self.failed_directories.send_if_different(failed.len());
    }
}

pub async fn report_failed_directories(replicas: ReplicaManager) -> Result<(), ApiError> {
    let (mut failed, mut known) = (replicas.context.failed_directories.subscribe(), 0);
    loop {
        known = failed.wait_for(|&count| (count > known).then_some(count)).await;
        replicas.report_offline_replicas().await?;
    }
}

/// Moves one log at a time.
pub async fn run_directory_moves(replicas: ReplicaManager) {
    let (shared, mut pace) = (&replicas.context, RateLimiter::default());
    loop {
        shared.pending_moves.wait().await;
        for replica in replicas.take_marked(&shared.pending_moves) {
            let wanted = || shared.move_destinations.lock().get(&replica.id()).map(|to| to.path.clone());
            while let Some(path) =
                wanted().filter(|path| *path != replica.usage().0 && replica.leader_epoch().is_some())
            {
                if let Err(error) = try_directory_move(shared, &replica, &path, &mut pace).await {
                    tracing::error!(
                        "{} cannot be moved to {}, and stays where it is: {error}",
                        replica.name(),
                        path.display()
                    );
                    break;
                }
            }
            replica.end_directory_move();
            shared.move_destinations.lock().remove(&replica.id());
        }
        let image = replicas.image();
        shared.move_destinations.lock().retain(|id, _| image.partition(*id).is_some());
    }
}

/// Ends when the log has moved, has been cut, or is wanted somewhere else.
async fn try_directory_move(
    shared: &ReplicaContext,
    replica: &Arc<Replica>,
    path: &Path,
    pace: &mut RateLimiter,
) -> DiskResult<()> {
    let Some(mut relocation) = replica.begin_directory_move(path) else {
        sleep(shared.timers().tick_interval()).await;
        return Ok(());
    };
    let is_wanted = |relocation: &LogDirectoryMove| {
        let mut destinations = shared.move_destinations.lock();
        let destination = destinations.get_mut(&replica.id()).filter(|to| to.path == path);
        destination.map(|to| to.copied = (relocation.copied_bytes, relocation.current_base_offset())).is_some()
    };
    let mut outcome = Ok(false);
    while matches!(outcome, Ok(false)) && is_wanted(&relocation) && replica.update_directory_move(&mut relocation) {
        let rate = shared.throttles.lock().rates.log_dir_move;
        let limit = match rate.map_or(Ok(MAX_CHUNK_BYTES), |rate| pace.allowance(rate, Instant::now())) {
            Ok(bytes) => bytes.min(MAX_CHUNK_BYTES),
            Err(pause) => {
                sleep(pause).await;
                continue;
            }
        };
        let (replica, before) = (replica.clone(), relocation.copied_bytes);
        let step = move || (copy_next_chunk(&replica, &mut relocation, limit), relocation);
        (outcome, relocation) = shared.host.blocking(step).await;
        pace.charge(rate.map_or(0, |_| (relocation.copied_bytes - before) as usize));
    }
    if matches!(outcome, Ok(true)) {
        shared.host.report_to_simulator(&ReplicaEvent::MovedDirectory);
        tracing::info!("{} has moved to {}", replica.name(), path.display());
    } else {
        shared.host.blocking(move || relocation.abandon()).await;
    }
    shared.check_failed_directories();
    outcome.map(drop)
}

/// Returns whether the log has moved. Blocks.
fn copy_next_chunk(replica: &Replica, relocation: &mut LogDirectoryMove, limit: usize) -> DiskResult<bool> {
    let position = relocation.current_base_offset();
    match relocation.copy_next_chunk(limit as u64) {
        Ok(false) => replica.finish_directory_move(relocation),
        // Retention has removed the segment meanwhile, or the log has been cut.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
            let _turn = replica.disk_lock.lock();
            let is_explained =
                !replica.update_directory_move(relocation) || relocation.current_base_offset() != position;
            if is_explained { Ok(false) } else { Err(error) }
        }
        advanced => advanced.map(|_| false),
    }
}
