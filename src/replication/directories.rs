//! A broker's log directories: the space used in each, and the replicas that go offline when one fails.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskError, DiskSpace};
use floodmark_metadata::decide::{MAX_PARTITIONS_PER_DECISION, TakeOffline};
use floodmark_storage::{Log, LogName};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};

use crate::directory_moves::MoveDestination;
use crate::log_directory::LogDirectory;
use crate::replicas::ReplicaContext;
use crate::{Replica, ReplicaManager};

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

impl ReplicaManager {
    /// Lists every log directory with its logs. A log that is being moved appears in both directories.
    pub async fn directory_usage(&self) -> Vec<DirectoryUsage> {
        let mut logs = BTreeMap::<PathBuf, Vec<LogUsage>>::new();
        let destinations = self.context.move_destinations.lock().clone();
        let usage_of = |log: &Log| {
            let usage =
                LogUsage { name: log.name().clone(), bytes: log.size_bytes(), end: log.end_offset(), future_lag: None };
            (log.data_directory().to_owned(), usage)
        };
        for (path, usage) in self.all().iter().map(|replica| replica.inspect_log(usage_of)) {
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
        let sizes = topics.map(|replicas| {
            (replicas[0].id().topic, replicas.iter().map(|replica| replica.inspect_log(Log::size_bytes)).sum())
        });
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
        let is_cordoned =
            self.context.control.live_config.borrow().cordoned_dirs.iter().any(|cordoned| cordoned == path);
        // Naming the replica's present directory cancels a move.
        if is_cordoned && replica.as_ref().is_none_or(|replica| replica.data_directory() != path) {
            return Err(ErrorCode::InvalidReplicaAssignment);
        }
        if !is_online || replica.as_deref().is_some_and(retire_if_offline) {
            return Err(ErrorCode::KafkaStorageError);
        }
        self.context
            .move_destinations
            .lock()
            .insert(id, MoveDestination { path: path.to_owned(), copied: (0, Offset(0)) });
        self.context.pending_moves.mark(id);
        if replica.is_some() { Ok(()) } else { Err(ErrorCode::ReplicaNotAvailable) }
    }

    /// Whether a replica that this broker holds is being moved to another directory.
    pub fn has_directory_moves(&self) -> bool {
        let requested = Vec::from_iter(self.context.move_destinations.lock().keys().copied());
        requested.into_iter().any(|id| self.get(id).is_some())
    }

    /// Retires the replicas whose directories have failed, and tells the controller.
    pub(crate) async fn report_offline_replicas(&self) -> Result<(), ApiError> {
        let mut offline = Vec::new();
        for replica in self.all() {
            if retire_if_offline(&replica) {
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

/// Retires a replica if its directory has failed, and returns whether the directory has.
pub fn retire_if_offline(replica: &Replica) -> bool {
    replica.handle(|state, context| {
        let is_offline = replica.context.store.is_offline(&state.local.log);
        if is_offline {
            state.retire(context);
        }
        is_offline
    })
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
            self.stop_after_disk_failure(error);
        }
    }

    /// Takes the directory at `path` offline, if `error` shows that the whole directory has failed and the node has
    /// another. Returns whether it did.
    pub fn try_fail_directory(&self, path: &Path, error: &DiskError) -> bool {
        let is_taken_offline = error.is_directory_failure() && self.store.take_directory_offline(path, error);
        if is_taken_offline {
            self.check_failed_directories();
        }
        is_taken_offline
    }

    /// Stops the node, and makes sure that its next startup does not trust the page cache.
    pub fn stop_after_disk_failure(&self, error: &DiskError) {
        // The node is stopping with `error`, so a second failure on the same disk has nobody to go to.
        drop(self.store.unmark_running());
        self.control.fatal.raise(error);
    }

    /// False once the log's directory has failed or the node is stopping with an error. An fsync may have failed then,
    /// and the success of another would prove nothing.
    pub fn may_flush(&self, log: &Log) -> bool {
        self.control.fatal.reason().is_none() && !self.store.is_offline(log)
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
