//! Noticing at a start that a log directory has been put back from an older copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use floodmark_metadata::MetadataPosition;
use floodmark_storage::{Log, RecoveredLogs};
use floodmark_wire::BrokerEpoch;

/// The log directories that are known to lack what the broker has stored in them.
#[derive(Default)]
pub struct OlderCopies(BTreeSet<PathBuf>);

impl OlderCopies {
    /// Finds the directories that were copied before the broker's last registration. Both the marker of their last life
    /// and their note of the metadata must say so, since one file alone may have been put back.
    pub fn from_before(
        registered: BrokerEpoch,
        recovered: &RecoveredLogs,
        noted: &BTreeMap<PathBuf, MetadataPosition>,
    ) -> Self {
        // A broker's epoch is the version at which it registered.
        let is_note_older = |path: &PathBuf| noted.get(path).is_some_and(|note| note.version < registered.0 as u64);
        let older = recovered
            .broker_epochs_by_directory
            .iter()
            .filter(|&(path, &epoch)| epoch < registered && is_note_older(path));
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
                "{} is an older copy, and lacks what this broker has stored since; no replica in it can be elected until \
                 it has caught up",
                path.display()
            );
        }
    }
}
