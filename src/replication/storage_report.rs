//! A report of the problems with a broker's stored data, for `floodmark health` and the metrics.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_storage::{DamagedRange, LogName, StrayLog};

use crate::ReplicaManager;
use crate::replica_state::LocalLog;

/// The damaged, quarantined and unflushed data on one broker.
#[derive(Clone, Default)]
pub struct StorageReport {
    pub damaged: Vec<DamagedLog>,
    /// The files that were taken out of a log, and are kept until the log has their records again.
    pub quarantined_files: Vec<QuarantinedFileReport>,
    /// The whole logs that are quarantined, each with its size in bytes.
    pub strays: Vec<(StrayLog, u64)>,
    /// The log with the oldest unflushed write, and that write's age.
    pub longest_unflushed: Option<(LogName, Duration)>,
}

/// A log with damage that has not been repaired.
#[derive(Clone)]
pub struct DamagedLog {
    pub name: LogName,
    /// `None` if no read has failed, as when a write found one of its files gone.
    pub range: Option<DamagedRange>,
}

/// One quarantined file, and the log that it came from.
#[derive(Clone)]
pub struct QuarantinedFileReport {
    pub log: LogName,
    pub path: PathBuf,
    pub bytes: u64,
}

impl StorageReport {
    fn add(&mut self, local: &LocalLog, is_offline: bool) {
        let name = local.log.name();
        if local.repair.damage().is_some() {
            self.damaged.push(DamagedLog { name: name.clone(), range: local.log.first_damage() });
        }
        let file_report = |path| QuarantinedFileReport { log: name.clone(), path, bytes: 0 };
        self.quarantined_files.extend(local.log.quarantined_files().map(file_report));
        if let Some(age) = local.unflushed_since().filter(|_| !is_offline).map(|since| since.elapsed())
            && self.longest_unflushed.as_ref().is_none_or(|&(_, longest)| age > longest)
        {
            self.longest_unflushed = Some((name.clone(), age));
        }
    }

    pub fn quarantined_bytes(&self) -> u64 {
        let in_files = self.quarantined_files.iter().map(|file| file.bytes);
        in_files.chain(self.strays.iter().map(|&(_, bytes)| bytes)).sum()
    }
}

impl ReplicaManager {
    /// Builds the report without touching a disk, so that it works while a disk hangs. The sizes are all 0 until
    /// [`Self::measure_quarantined_data`] fills them in.
    pub fn storage_report(&self) -> StorageReport {
        let strays = self.context.store.strays().into_iter().map(|stray| (stray, 0)).collect();
        let mut report = StorageReport { strays, ..StorageReport::default() };
        for replica in self.all() {
            replica.inspect(|state| report.add(&state.local, self.context.store.is_offline(&state.local.log)));
        }
        report
    }

    /// Fills in the sizes of the quarantined data, and drops the entries that an operator has deleted. Does blocking
    /// I/O.
    pub fn measure_quarantined_data(&self, report: &mut StorageReport) {
        let store = &self.context.store;
        report.quarantined_files.retain_mut(|file| {
            let Some(size) = store.file_size(&file.path) else { return false };
            file.bytes = size;
            true
        });
        report.strays.retain_mut(|(stray, bytes)| {
            let Some(size) = store.folder_size(&stray.path) else { return false };
            *bytes = size;
            true
        });
    }
}
