//! Loads the files that a log keeps beside its segments. Whatever is missing, damaged or out of date is rebuilt.

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use super::RecoveryAttempt;
use crate::checkpoint::{LogSummary, MAX_FILE_BYTES};
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::epochs::{self, LeaderEpochCache};
use crate::manifest::Manifest;
use crate::producer_snapshots::ProducerSnapshots;
use crate::quarantine::Quarantine;
use crate::segment::offsets_of_files;
use crate::transactions::CompletedTransactions;
use crate::{Log, aborts, checksummed, first_segment};

/// Loads the small files of one log, whose folder has the files `names`.
pub(super) struct SmallFileLoader<'a> {
    pub log: &'a mut Log,
    pub names: &'a [String],
}

impl SmallFileLoader<'_> {
    /// Loads the cleaner checkpoint and the aborted transactions, and lists the snapshots and the quarantined files.
    pub fn load_small_files(&mut self, manifest: Option<&Manifest>, summary: Option<LogSummary>) -> DiskResult<()> {
        self.log.quarantine = Quarantine::find(self.names);
        self.log.snapshots = ProducerSnapshots::find(self.names);
        self.log.segments.first_marker =
            first_segment::load(self.log.folder.disk(), &self.log.folder.path, self.names)?;
        let first_offset = first_offset(self.names);
        // Without the cleaner checkpoint, there is no telling which snapshots have a transaction open whose marker
        // compaction has since removed.
        if !self.load_cleaner_checkpoint(summary)? {
            self.log.snapshots.discard_after(first_offset, &self.log.folder)?;
        }
        self.load_aborts(manifest, first_offset)
    }

    /// Returns false if the file is damaged or out of date. The log will then be compacted again.
    fn load_cleaner_checkpoint(&mut self, summary: Option<LogSummary>) -> DiskResult<bool> {
        let path = self.log.folder.file(cleaner_checkpoint::FILE_NAME);
        let mut is_valid = true;
        self.log.cleaner.saved = CleanerCheckpoint::default();
        if self.names.iter().any(|name| name == cleaner_checkpoint::FILE_NAME) {
            let content = self.log.folder.disk().read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            match CleanerCheckpoint::parse(&content) {
                Some(saved) => self.log.cleaner.saved = saved,
                None => is_valid = false,
            }
        }
        self.log.cleaner.current = self.log.cleaner.saved.clone();
        if let Some(summary) = summary {
            self.log.cleaner.current.cleaned.log_start_offset =
                self.log.cleaner.current.cleaned.log_start_offset.max(summary.log_start_offset);
            if self.log.cleaner.current.empty_batches_end() < summary.empty_batches_end {
                self.log.cleaner.current.appended_empty_batches_end = Some(summary.empty_batches_end);
                is_valid = false;
            }
        }
        self.log.cleaner.empty_batches_end = self.log.cleaner.current.empty_batches_end();
        if !is_valid {
            tracing::warn!("{} is missing, damaged or out of date, and will be rewritten", path.display());
        }
        Ok(is_valid)
    }

    /// Loads the `.txnindex` files. If one is damaged or incomplete, this discards the producer snapshots after its
    /// start, so that the replay from an earlier snapshot rebuilds it.
    fn load_aborts(&mut self, manifest: Option<&Manifest>, first_offset: Offset) -> DiskResult<()> {
        self.log.transactions = CompletedTransactions::default();
        for base_offset in offsets_of_files(self.names, aborts::EXTENSION) {
            self.log.transactions.aborts.unload_before(base_offset);
            let path = self.log.folder.offset_file(base_offset, aborts::EXTENSION);
            let content = self.log.folder.disk().read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            if let Err(problem) = self.log.transactions.aborts.load(base_offset, &content) {
                tracing::warn!("rebuilding {} from the log: {problem}", path.display());
                self.log.snapshots.discard_after(base_offset.max(first_offset), &self.log.folder)?;
            }
        }

        let resolved_end = first_offset.max(self.log.cleaner.current.cleaned.compacted_end);
        let last_markers = self.log.transactions.aborts.last_marker_of_each_file();
        let is_missing = |marker: &&Offset| {
            let next_marker = last_markers.get(last_markers.partition_point(|last| last < *marker));
            **marker >= resolved_end
                && next_marker
                    .is_none_or(|&last| aborts::file_base_offset_for(last) != aborts::file_base_offset_for(**marker))
        };
        if let Some(&marker) = manifest.and_then(|manifest| manifest.last_abort_markers.iter().find(is_missing)) {
            let base_offset = aborts::file_base_offset_for(marker);
            let path = self.log.folder.offset_file(base_offset, aborts::EXTENSION);
            tracing::warn!("rebuilding {} from the log: it lacks the abort at offset {marker}", path.display());
            self.log.snapshots.discard_after(base_offset.max(first_offset), &self.log.folder)?;
        }
        Ok(())
    }

    /// Loads `leader-epoch-checkpoint`. Returns `None` if the epochs must be rebuilt from the batches.
    pub fn load_epochs(&self, attempt: &mut RecoveryAttempt) -> DiskResult<Option<LeaderEpochCache>> {
        attempt.has_proven_epochs = false;
        let content = self.log.folder.disk().read(&self.log.folder.file(epochs::FILE_NAME), MAX_FILE_BYTES)?;
        let Some(content) = content.filter(|_| !attempt.ignores_saved_epochs) else { return Ok(None) };
        let verified = checksummed::verify(&content);
        let Some(mut epochs) = LeaderEpochCache::parse(verified.unwrap_or(&content)) else { return Ok(None) };
        // A file of format 1 gets its checksum at the next flush.
        epochs.is_dirty = verified.is_none();
        if let Some(checkpoint) = attempt.expected.checkpoint
            && let Some(summary) = checkpoint.summary
            && checkpoint.recovery_point() > first_offset(self.names)
        {
            if epochs.epoch_at(checkpoint.recovery_point() + -1) != summary.epoch {
                return Ok(None);
            }
            attempt.has_proven_epochs = verified.is_some();
        }
        Ok(Some(epochs))
    }
}

fn first_offset(names: &[String]) -> Offset {
    offsets_of_files(names, "log").first().copied().unwrap_or_default()
}
