//! Loading what a log keeps beside its segments. Whatever is missing, damaged or older than it should be is rebuilt.

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use super::RecoveryAttempt;
use crate::checkpoint::{LogSummary, MAX_FILE_BYTES};
use crate::cleaner_checkpoint::{self, CleanerCheckpoint};
use crate::epochs::{self, LeaderEpochCache};
use crate::manifest::Manifest;
use crate::producers::SNAPSHOT_EXTENSION;
use crate::quarantine::QuarantinedFile;
use crate::segment::{offset_file, offsets_of_files};
use crate::transactions::CompletedTransactions;
use crate::{Log, aborts, checksummed, first_segment};

impl Log {
    pub(super) fn load_small_files(
        &mut self,
        names: &[String],
        manifest: Option<&Manifest>,
        summary: Option<LogSummary>,
    ) -> DiskResult<()> {
        self.quarantined = names.iter().filter_map(|name| QuarantinedFile::parse(name)).collect();
        self.producer_snapshots = offsets_of_files(names, SNAPSHOT_EXTENSION).into_iter().collect();
        self.first_segment_marker = first_segment::load(&*self.resources.disk, &self.directory, names)?;
        let first_offset = first_offset(names);
        // Without the marks, nothing says which snapshots have open a transaction whose marker compaction has removed.
        if !self.load_cleaner_checkpoint(names, summary)? {
            self.discard_snapshots_after(first_offset)?;
        }
        self.load_aborts(names, manifest, first_offset)
    }

    /// Returns false if they are damaged or out of date. The log is then compacted afresh.
    fn load_cleaner_checkpoint(&mut self, names: &[String], summary: Option<LogSummary>) -> DiskResult<bool> {
        let path = self.directory.join(cleaner_checkpoint::FILE_NAME);
        let mut is_sound = true;
        self.saved_cleaner_checkpoint = CleanerCheckpoint::default();
        if names.iter().any(|name| name == cleaner_checkpoint::FILE_NAME) {
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            match CleanerCheckpoint::parse(&content) {
                Some(saved) => self.saved_cleaner_checkpoint = saved,
                None => is_sound = false,
            }
        }
        self.cleaner_checkpoint = self.saved_cleaner_checkpoint.clone();
        if let Some(summary) = summary {
            self.cleaner_checkpoint.cleaned.log_start_offset =
                self.cleaner_checkpoint.cleaned.log_start_offset.max(summary.log_start_offset);
            if self.cleaner_checkpoint.empty_batches_end() < summary.empty_batches_end {
                self.cleaner_checkpoint.appended_empty_batches_end = Some(summary.empty_batches_end);
                is_sound = false;
            }
        }
        self.empty_batches_end = self.cleaner_checkpoint.empty_batches_end();
        if !is_sound {
            tracing::warn!("{} is missing, damaged or out of date, and is written anew", path.display());
        }
        Ok(is_sound)
    }

    /// They are all there up to any snapshot that this leaves.
    fn load_aborts(&mut self, names: &[String], manifest: Option<&Manifest>, first_offset: Offset) -> DiskResult<()> {
        self.transactions = CompletedTransactions::default();
        for name in offsets_of_files(names, aborts::EXTENSION) {
            self.transactions.aborts.unload_before(name);
            let path = offset_file(&self.directory, name, aborts::EXTENSION);
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            if let Err(problem) = self.transactions.aborts.load(name, &content) {
                tracing::warn!("rebuilding {} from the log: {problem}", path.display());
                self.discard_snapshots_after(name.max(first_offset))?;
            }
        }

        let settled_end = first_offset.max(self.cleaner_checkpoint.cleaned.compacted_end);
        let found = self.transactions.aborts.last_marker_of_each_file();
        let is_lacking = |marker: &&Offset| {
            let next_found = found.get(found.partition_point(|last| last < *marker));
            **marker >= settled_end
                && next_found
                    .is_none_or(|&last| aborts::file_base_offset_for(last) != aborts::file_base_offset_for(**marker))
        };
        if let Some(&marker) = manifest.and_then(|manifest| manifest.last_abort_markers.iter().find(is_lacking)) {
            let name = aborts::file_base_offset_for(marker);
            let path = offset_file(&self.directory, name, aborts::EXTENSION);
            tracing::warn!("rebuilding {} from the log: it lacks the abort at offset {marker}", path.display());
            self.discard_snapshots_after(name.max(first_offset))?;
        }
        Ok(())
    }

    /// `None` if they must be rebuilt from the batches.
    pub(super) fn load_epochs(
        &self,
        names: &[String],
        attempt: &mut RecoveryAttempt,
    ) -> DiskResult<Option<LeaderEpochCache>> {
        attempt.has_proven_epochs = false;
        let content = self.resources.disk.read(&self.directory.join(epochs::FILE_NAME), MAX_FILE_BYTES)?;
        let Some(content) = content.filter(|_| !attempt.ignores_saved_epochs) else { return Ok(None) };
        let verified = checksummed::verify(&content);
        let Some(mut epochs) = LeaderEpochCache::parse(verified.unwrap_or(&content)) else { return Ok(None) };
        // A file of format 1 gets its checksum at the next sync.
        epochs.is_dirty = verified.is_none();
        if let Some(checkpoint) = attempt.expected.checkpoint
            && let Some(summary) = checkpoint.summary
            && checkpoint.recovery_point() > first_offset(names)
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
