//! A broker's several directories: what is in each, the replicas that go offline with one, and moves between them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{DiskResult, Space};
use floodmark_metadata::decide::{MAX_PARTITIONS_PER_DECISION, TakeOffline};
use floodmark_storage::{LogName, Relocation};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use tokio::time::{Instant, sleep};

use crate::replicas::Shared;
use crate::throttle::Pace;
use crate::{Event, Replica, Replicas};

/// The most that one job copies.
const STEP_BYTES: usize = 8 << 20;

pub struct DirectoryUsage {
    pub path: PathBuf,
    /// `None` if it has failed.
    pub space: Option<Space>,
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
pub(crate) struct Destination {
    pub path: PathBuf,
    copied: (u64, Offset),
}

impl Replicas {
    pub async fn directory_usage(&self) -> Vec<DirectoryUsage> {
        let (mut logs, destinations) =
            (BTreeMap::<PathBuf, Vec<LogUsage>>::new(), self.shared.destinations.lock().clone());
        for (path, usage) in self.all().iter().map(|replica| replica.usage()) {
            if let Some(Destination { path, copied: (bytes, position) }) =
                destinations.get(&usage.name.id).filter(|to| to.path != path)
            {
                let future =
                    LogUsage { bytes: *bytes, future_lag: Some((usage.end - *position).max(0)), ..usage.clone() };
                logs.entry(path.clone()).or_default().push(future);
            }
            logs.entry(path).or_default().push(usage);
        }
        let this = self.clone();
        let usage = |(path, space): (PathBuf, Option<Space>)| DirectoryUsage {
            logs: logs.remove(&path).filter(|_| space.is_some()).unwrap_or_default(),
            path,
            space,
        };
        self.shared.host.blocking(move || this.directory_spaces()).await.into_iter().map(usage).collect()
    }

    /// One that has failed has no space. Blocks.
    pub fn directory_spaces(&self) -> Vec<(PathBuf, Option<Space>)> {
        let space = |(path, works): (&Path, bool)| {
            (path.to_owned(), works.then(|| self.shared.host.disk.space(path).ok()).flatten())
        };
        self.shared.store.directories().map(space).collect()
    }

    /// Of the topics that take any room.
    pub fn bytes_by_topic(&self) -> Vec<(TopicId, u64)> {
        let all = self.all();
        let topics = all.chunk_by(|one, next| one.id().topic == next.id().topic);
        let sizes = topics.map(|same| (same[0].id().topic, same.iter().map(|replica| replica.size_bytes()).sum()));
        sizes.filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Has a replica moved to `destination`. If this broker has none yet, that is where it will be created.
    pub fn relocate(&self, id: Option<PartitionId>, destination: &Path) -> Result<(), ErrorCode> {
        let is_meant = |path: &Path| std::path::absolute(path).is_ok_and(|path| path == destination);
        let (path, works) =
            self.shared.store.directories().find(|(path, _)| is_meant(path)).ok_or(ErrorCode::LogDirNotFound)?;
        let id = id.ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let replica = self.get(id);
        if !works || replica.as_ref().is_some_and(|replica| replica.retire_if_offline()) {
            return Err(ErrorCode::KafkaStorageError);
        }
        self.shared.destinations.lock().insert(id, Destination { path: path.to_owned(), copied: (0, Offset(0)) });
        self.shared.relocating.mark(id);
        replica.map(drop).ok_or(ErrorCode::ReplicaNotAvailable)
    }

    /// Retires the replicas whose directories have failed, and tells the controller.
    pub(crate) async fn take_offline(&self) -> Result<(), ApiError> {
        let offline =
            Vec::from_iter(self.all().iter().filter(|replica| replica.retire_if_offline()).map(|replica| replica.id()));
        for some in offline.chunks(MAX_PARTITIONS_PER_DECISION) {
            self.shared.link.submit(TakeOffline { broker: self.shared.broker, partitions: some.to_vec() }).await?;
        }
        Ok(())
    }
}

impl Shared {
    /// For whoever may have made the store give up a directory.
    pub fn note_outage(&self) {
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

pub async fn report_outages(replicas: Replicas) -> Result<(), ApiError> {
    let (mut failed, mut known) = (replicas.shared.failed_directories.subscribe(), 0);
    loop {
        known = failed.wait_for(|&count| (count > known).then_some(count)).await;
        replicas.take_offline().await?;
    }
}

/// Moves one log at a time.
pub async fn relocate(replicas: Replicas) {
    let (shared, mut pace) = (&replicas.shared, Pace::default());
    loop {
        shared.relocating.wait().await;
        for replica in replicas.take_marked(&shared.relocating) {
            let wanted = || shared.destinations.lock().get(&replica.id()).map(|to| to.path.clone());
            while let Some(path) =
                wanted().filter(|path| *path != replica.usage().0 && replica.leader_epoch().is_some())
            {
                if let Err(error) = attempt(shared, &replica, &path, &mut pace).await {
                    tracing::error!(
                        "{} cannot be moved to {}, and stays where it is: {error}",
                        replica.name(),
                        path.display()
                    );
                    break;
                }
            }
            replica.end_relocation();
            shared.destinations.lock().remove(&replica.id());
        }
        let image = replicas.image();
        shared.destinations.lock().retain(|id, _| image.partition(*id).is_some());
    }
}

/// Ends when the log has moved, has been cut, or is wanted somewhere else.
async fn attempt(shared: &Shared, replica: &Arc<Replica>, path: &Path, pace: &mut Pace) -> DiskResult<()> {
    let Some(mut relocation) = replica.begin_relocation(path) else {
        sleep(shared.timers().tick()).await;
        return Ok(());
    };
    let is_wanted = |relocation: &Relocation| {
        let mut destinations = shared.destinations.lock();
        let destination = destinations.get_mut(&replica.id()).filter(|to| to.path == path);
        destination.map(|to| to.copied = (relocation.copied_bytes, relocation.position())).is_some()
    };
    let mut outcome = Ok(false);
    while matches!(outcome, Ok(false)) && is_wanted(&relocation) && replica.update_relocation(&mut relocation) {
        let rate = shared.throttles.lock().rates.relocation;
        let limit = match rate.map_or(Ok(STEP_BYTES), |rate| pace.allowance(rate, Instant::now())) {
            Ok(bytes) => bytes.min(STEP_BYTES),
            Err(pause) => {
                sleep(pause).await;
                continue;
            }
        };
        let (replica, before) = (replica.clone(), relocation.copied_bytes);
        let step = move || (step(&replica, &mut relocation, limit), relocation);
        (outcome, relocation) = shared.host.blocking(step).await;
        pace.charge(rate.map_or(0, |_| (relocation.copied_bytes - before) as usize));
    }
    if matches!(outcome, Ok(true)) {
        shared.host.witness(&Event::Relocated);
        tracing::info!("{} has moved to {}", replica.name(), path.display());
    } else {
        shared.host.blocking(move || relocation.abandon()).await;
    }
    shared.note_outage();
    outcome.map(drop)
}

/// Returns whether the log has moved. Blocks.
fn step(replica: &Replica, relocation: &mut Relocation, limit: usize) -> DiskResult<bool> {
    let position = relocation.position();
    match relocation.advance(limit as u64) {
        Ok(false) => replica.finish_relocation(relocation),
        // Retention has removed the segment meanwhile, or the log has been cut.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
            let _turn = replica.disk_turn.lock();
            let is_explained = !replica.update_relocation(relocation) || relocation.position() != position;
            if is_explained { Ok(false) } else { Err(error) }
        }
        advanced => advanced.map(|_| false),
    }
}
