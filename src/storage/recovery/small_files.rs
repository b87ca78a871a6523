//! Loading what a log keeps beside its segments. Whatever is missing, damaged or older than it should be is rebuilt.

use floodmark_host::DiskResult;
use floodmark_wire::Offset;

use super::Attempt;
use crate::checkpoint::{MAX_FILE_BYTES, Summary};
use crate::epochs::{self, Epochs};
use crate::kept::KeptFile;
use crate::manifest::Manifest;
use crate::marks::{self, Marks};
use crate::producers::SNAPSHOT_EXTENSION;
use crate::segment::{offset_file, offsets_of_files};
use crate::transactions::Outcomes;
use crate::{Log, aborts, checksummed, first_segment};

impl Log {
    pub(super) fn load_small_files(
        &mut self,
        names: &[String],
        manifest: Option<&Manifest>,
        summary: Option<Summary>,
    ) -> DiskResult<()> {
        self.kept = names.iter().filter_map(|name| KeptFile::parse(name)).collect();
        self.snapshots = offsets_of_files(names, SNAPSHOT_EXTENSION).into_iter().collect();
        self.first_segment_marker = first_segment::load(&*self.resources.disk, &self.directory, names)?;
        let first_offset = first_offset(names);
        // Without the marks, nothing says which snapshots have open a transaction whose marker compaction has removed.
        if !self.load_marks(names, summary)? {
            self.discard_snapshots_after(first_offset)?;
        }
        self.load_aborts(names, manifest, first_offset)
    }

    /// Returns false if they are damaged or out of date. The log is then compacted afresh.
    fn load_marks(&mut self, names: &[String], summary: Option<Summary>) -> DiskResult<bool> {
        let path = self.directory.join(marks::FILE_NAME);
        let mut is_sound = true;
        self.saved_marks = Marks::default();
        if names.iter().any(|name| name == marks::FILE_NAME) {
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            match Marks::parse(&content) {
                Some(saved) => self.saved_marks = saved,
                None => is_sound = false,
            }
        }
        self.marks = self.saved_marks.clone();
        if let Some(summary) = summary {
            self.marks.cleaned.start = self.marks.cleaned.start.max(summary.start);
            if self.marks.fillers_end() < summary.fillers_end {
                self.marks.fillers_end = Some(summary.fillers_end);
                is_sound = false;
            }
        }
        self.fillers_end = self.marks.fillers_end();
        if !is_sound {
            tracing::warn!("{} is missing, damaged or out of date, and is written anew", path.display());
        }
        Ok(is_sound)
    }

    /// They are all there up to any snapshot that this leaves.
    fn load_aborts(&mut self, names: &[String], manifest: Option<&Manifest>, first_offset: Offset) -> DiskResult<()> {
        self.outcomes = Outcomes::default();
        for name in offsets_of_files(names, aborts::EXTENSION) {
            self.outcomes.aborts.unload_before(name);
            let path = offset_file(&self.directory, name, aborts::EXTENSION);
            let content = self.resources.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default();
            if let Err(problem) = self.outcomes.aborts.load(name, &content) {
                tracing::warn!("rebuilding {} from the log: {problem}", path.display());
                self.discard_snapshots_after(name.max(first_offset))?;
            }
        }

        let settled_end = first_offset.max(self.marks.cleaned.compacted_end);
        let found = self.outcomes.aborts.last_of_each_file();
        let is_lacking = |marker: &&Offset| {
            let next_found = found.get(found.partition_point(|last| last < *marker));
            **marker >= settled_end
                && next_found.is_none_or(|&last| aborts::file_for(last) != aborts::file_for(**marker))
        };
        if let Some(&marker) = manifest.and_then(|manifest| manifest.last_aborts.iter().find(is_lacking)) {
            let name = aborts::file_for(marker);
            let path = offset_file(&self.directory, name, aborts::EXTENSION);
            tracing::warn!("rebuilding {} from the log: it lacks the abort at offset {marker}", path.display());
            self.discard_snapshots_after(name.max(first_offset))?;
        }
        Ok(())
    }

    /// `None` if they must be rebuilt from the batches.
    pub(super) fn load_epochs(&self, names: &[String], attempt: &mut Attempt) -> DiskResult<Option<Epochs>> {
        attempt.has_proven_epochs = false;
        let content = self.resources.disk.read(&self.directory.join(epochs::FILE_NAME), MAX_FILE_BYTES)?;
        let Some(content) = content.filter(|_| !attempt.ignores_saved_epochs) else { return Ok(None) };
        let verified = checksummed::verify(&content);
        let Some(mut epochs) = Epochs::parse(verified.unwrap_or(&content)) else { return Ok(None) };
        // A file of format 1 gets its checksum at the next sync.
        epochs.changed = verified.is_none();
        if let Some(checkpoint) = attempt.expected.checkpoint
            && let Some(summary) = checkpoint.summary
            && checkpoint.recovery_point() > first_offset(names)
        {
            if epochs.at(checkpoint.recovery_point() + -1) != summary.epoch {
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
