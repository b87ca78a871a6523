//! Detects at startup that a log directory has been replaced by an older copy, such as a restored backup.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use floodmark_metadata::MetadataPosition;
use floodmark_storage::{Log, RecoveredLogs};
use floodmark_wire::BrokerEpoch;

/// The log directories that are known to lack data that the broker once stored in them.
#[derive(Default)]
pub struct OlderCopies(BTreeSet<PathBuf>);

impl OlderCopies {
    /// Finds the directories that were copied before the broker's last registration. Both a directory's broker epoch
    /// marker and its saved metadata position must be older, because a single file may have been restored by itself.
    pub fn from_before(
        registered: BrokerEpoch,
        recovered: &RecoveredLogs,
        saved_positions: &BTreeMap<PathBuf, MetadataPosition>,
    ) -> Self {
        // A broker epoch is the metadata version at which the broker registered.
        let is_position_older =
            |path: &PathBuf| saved_positions.get(path).is_some_and(|position| position.version < registered.0 as u64);
        let older = recovered
            .broker_epochs_by_directory
            .iter()
            .filter(|&(path, &epoch)| epoch < registered && is_position_older(path));
        Self(older.map(|(path, _)| path.clone()).collect())
    }

    pub fn add(&mut self, directory: &Path) {
        self.0.insert(directory.to_owned());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains_log(&self, log: &Log) -> bool {
        self.0.contains(log.data_directory())
    }

    pub fn log_errors(&self) {
        for path in &self.0 {
            tracing::error!(
                "{} is an older copy, and lacks what this broker has stored since; no replica in it can be elected \
                 until it has caught up",
                path.display()
            );
        }
    }
}
