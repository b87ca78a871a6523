//! What is wrong with a broker's stored data, for `floodmark health` and the metrics.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_storage::{DamagedRange, LogName, StrayLog};

use crate::ReplicaManager;

#[derive(Clone, Default)]
pub struct StorageReport {
    pub damaged: Vec<DamagedLog>,
    /// The files that were taken out of a log, and are kept until it has their records again.
    pub quarantined_files: Vec<QuarantinedFileReport>,
    /// Each with its size in bytes.
    pub strays: Vec<(StrayLog, u64)>,
    /// The log with the oldest write that is not synced, and that write's age.
    pub longest_unflushed: Option<(LogName, Duration)>,
}

#[derive(Clone)]
pub struct DamagedLog {
    pub name: LogName,
    /// `None` if no read has failed, as when a write found one of its files gone.
    pub range: Option<DamagedRange>,
}

#[derive(Clone)]
pub struct QuarantinedFileReport {
    pub log: LogName,
    pub path: PathBuf,
    pub bytes: u64,
}

impl StorageReport {
    pub fn quarantined_bytes(&self) -> u64 {
        let in_files = self.quarantined_files.iter().map(|file| file.bytes);
        in_files.chain(self.strays.iter().map(|&(_, bytes)| bytes)).sum()
    }
}

impl ReplicaManager {
    /// What is known without touching a disk, so that it can be told while one hangs. It has no sizes yet.
    pub fn storage_report(&self) -> StorageReport {
        let strays = self.context.store.strays().into_iter().map(|stray| (stray, 0)).collect();
        let mut report = StorageReport { strays, ..StorageReport::default() };
        for replica in self.all() {
            let found = replica.storage_report();
            report.damaged.extend(found.damage);
            let kept = |path| QuarantinedFileReport { log: replica.name().clone(), path, bytes: 0 };
            report.quarantined_files.extend(found.quarantined_files.into_iter().map(kept));
            if found.unflushed_for > report.longest_unflushed.as_ref().map(|&(_, age)| age) {
                report.longest_unflushed = found.unflushed_for.map(|age| (replica.name().clone(), age));
            }
        }
        report
    }

    /// Fills in the sizes of what is kept aside, and drops what an operator has removed. Blocks.
    pub fn measure_quarantined_data(&self, report: &mut StorageReport) {
        let store = &self.context.store;
        report.quarantined_files.retain_mut(|file| store.file_size(&file.path).map(|size| file.bytes = size).is_some());
        report.strays.retain_mut(|(stray, bytes)| store.folder_size(&stray.path).map(|size| *bytes = size).is_some());
    }
}
