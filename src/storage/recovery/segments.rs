//! Loads a log's segments during recovery: decides which are trusted, which are checked, and where the log ends.

use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::{LeaderEpoch, Offset};

use super::RecoveryAttempt;
use super::batches::{SegmentCheckResult, SegmentChecker};
use crate::index::Index;
use crate::manifest::{Manifest, RolledSegment};
use crate::quarantine::QuarantinedEnd;
use crate::segment::{SEGMENT_EXTENSIONS, Segment, offsets_of_files};
use crate::{Log, ReadMode, first_segment};

/// What the manifest and the directory's listing say of one segment.
#[derive(Clone, Copy)]
struct SegmentListing {
    /// The base offset of the next segment file, or `None` for the last.
    next_base: Option<Offset>,
    manifest_entry: Option<RolledSegment>,
    was_damaged: bool,
    has_manifest: bool,
}

/// Loads the segments of one log, in one attempt at its recovery.
pub(super) struct SegmentLoader<'a> {
    pub log: &'a mut Log,
    pub attempt: &'a mut RecoveryAttempt,
}

impl SegmentLoader<'_> {
    /// Loads the segments oldest first, and ends the log at the first fault that cannot become a gap.
    pub fn load_segments(&mut self, names: &[String], manifest: Option<&Manifest>) -> DiskResult<()> {
        let mut bases = offsets_of_files(names, "log");
        self.remove_orphaned_indexes(names, &bases)?;
        self.handle_missing_first_segments(&mut bases)?;
        // With no checkpoint, the manifest is all that says how far the log was flushed.
        if let Some(last_rolled) = manifest.and_then(|manifest| manifest.segments.last())
            && self.attempt.expected.checkpoint.is_none()
        {
            self.attempt.raise_flushed_end(last_rolled.end_offset);
        }

        let mut last_epoch = None;
        for (index, &base) in bases.iter().enumerate() {
            let mut segment = self.log.folder.segment(base);
            if base < self.log.end_offset() {
                tracing::warn!(
                    "{} overlaps the segment before it, and is being quarantined as a .kept file",
                    segment.log_file.path().display()
                );
                self.quarantine(&segment)?;
                continue;
            }
            let listing = SegmentListing {
                next_base: bases.get(index + 1).copied(),
                manifest_entry: manifest.and_then(|manifest| manifest.segment(base)),
                was_damaged: manifest.is_some_and(|manifest| manifest.damaged_segments.binary_search(&base).is_ok()),
                has_manifest: manifest.is_some(),
            };
            let checked = self.load_segment(&mut segment, listing, last_epoch)?;
            last_epoch = checked.last_epoch;

            let later_bases = &bases[index + 1..];
            let next_base = later_bases.iter().copied().find(|&later| later >= segment.end_offset);
            if checked.fault.is_some() && next_base == Some(segment.end_offset) {
                self.remove_leftover_tail(&segment, last_epoch)?;
            }
            let fault = connect_to_next_segment(&mut segment, next_base, checked.fault, self.attempt.gaps_before)?;
            if listing.was_damaged && segment.gaps.is_empty() {
                // Somebody has repaired the file. Its batches may have producers that the later snapshots lack.
                self.log.snapshots.discard_after(base, &self.log.folder)?;
            }
            if fault.is_none() && next_base.is_some() {
                finish_indexes(&mut segment, self.attempt.check_from)?;
            }
            self.log.segments.push(segment);
            if let Some(fault) = fault {
                return self.truncate_after_last_valid_batch(&fault, later_bases, last_epoch);
            }
        }
        Ok(())
    }

    /// Handles a first segment that begins later than the first-segment marker says. If the earlier segments were
    /// deleted on purpose, this moves the marker. Otherwise it creates an empty segment in their place, which will get
    /// a gap for their offsets.
    fn handle_missing_first_segments(&mut self, bases: &mut Vec<Offset>) -> DiskResult<()> {
        let expected_first = self.log.segments.first_marker.unwrap_or_default();
        let Some(&found_first) = bases.first().filter(|&&first| first > expected_first) else { return Ok(()) };
        // Format 1 had no marker, and did not always store the start of a log whose first segments were deleted.
        let is_format_1 = self.attempt.expected.checkpoint.is_some_and(|checkpoint| checkpoint.summary.is_none());
        if is_format_1 || found_first <= self.log.cleaner.current.cleaned.log_start_offset {
            let disk = self.log.folder.disk();
            first_segment::set(disk, &self.log.folder.path, self.log.segments.first_marker, found_first)?;
            self.log.folder.fsync()?;
            self.log.segments.first_marker = Some(found_first);
            return Ok(());
        }
        self.log.folder.segment(expected_first).create_files()?;
        bases.insert(0, expected_first);
        self.attempt.raise_flushed_end(found_first);
        Ok(())
    }

    fn remove_orphaned_indexes(&self, names: &[String], bases: &[Offset]) -> DiskResult<()> {
        for extension in &SEGMENT_EXTENSIONS[1..] {
            for base in offsets_of_files(names, extension).into_iter().filter(|base| bases.binary_search(base).is_err())
            {
                self.log.folder.disk().remove_if_exists(&self.log.folder.offset_file(base, extension))?;
            }
        }
        Ok(())
    }

    /// Loads one segment. A rolled segment before the recovery point is trusted if it matches the manifest. Any other
    /// is checked batch by batch.
    fn load_segment(
        &mut self,
        segment: &mut Segment,
        listing: SegmentListing,
        last_epoch: Option<LeaderEpoch>,
    ) -> DiskResult<SegmentCheckResult> {
        let has_indexes = open_indexes(segment)?;
        // An operator who deletes the index files to have them rebuilt may have deleted the `.txnindex` files too. Only
        // the manifest could show that, so without one the aborts are rebuilt as well.
        if !has_indexes && !listing.has_manifest {
            self.log.snapshots.discard_after(segment.base_offset, &self.log.folder)?;
        }
        segment.last_append_ms = listing.manifest_entry.map_or(self.attempt.now_ms, |rolled| rolled.last_append_ms);
        let has_usable_indexes = has_indexes && !listing.was_damaged;
        let is_before_recovery_point = listing.next_base.is_some_and(|end| match listing.manifest_entry {
            Some(rolled) => rolled.end_offset <= self.attempt.check_from,
            None => end < self.attempt.check_from,
        });
        if has_usable_indexes && is_before_recovery_point && load_without_checking(segment, listing)? {
            return Ok(SegmentCheckResult { last_epoch, ..SegmentCheckResult::default() });
        }

        let checker = self.segment_checker();
        let from =
            if has_usable_indexes && !is_before_recovery_point { self.attempt.check_from } else { segment.base_offset };
        let mut checked = checker.check(segment, from, last_epoch)?;
        if segment.unchecked_bytes > 0 && !is_time_index_trustworthy(segment, listing, self.attempt)? {
            checked = checker.check(segment, segment.base_offset, last_epoch)?;
        }
        restore_last_append_time(segment, listing, self.attempt);
        if let Some(rolled) = listing.manifest_entry.filter(|rolled| rolled.end_offset >= segment.end_offset) {
            segment.compacted_records = rolled.compacted_records;
            // A copy of the file from before its compaction has only valid batches, but would bring deleted keys back.
            // Only its record count gives it away.
            let has_too_many_records = rolled.compacted_records.is_some_and(|records| checked.record_count > records);
            if has_too_many_records
                && segment.base_offset < self.log.cleaner.current.cleaned.compacted_end.min(self.attempt.gaps_before)
            {
                tracing::error!(
                    "{} is a copy from before its last compaction, and is treated as damaged",
                    segment.log_file.path().display()
                );
                make_unreadable(segment);
            }
        }
        if let Some(header) = &checked.last_empty_batch {
            self.log.cleaner.track_batch(header);
        }
        Ok(checked)
    }

    fn quarantine(&mut self, segment: &Segment) -> DiskResult<()> {
        let end = QuarantinedEnd::unknown(self.log);
        self.log.quarantine.add_segment(&self.log.folder, segment, end)
    }

    /// Copies the bytes after the segment's last batch into quarantine. Returns false if the disk has no room for them,
    /// or cannot read them.
    fn try_quarantine_tail(&mut self, segment: &Segment) -> DiskResult<bool> {
        let tail = segment.size..segment.log_file.size()?;
        if tail.is_empty() {
            return Ok(true);
        }
        let end = QuarantinedEnd::unknown(self.log);
        match self.log.quarantine.add_tail(&self.log.folder, &segment.log_file, tail, segment.end_offset, end) {
            Ok(()) => Ok(true),
            Err(error) if (error.is_full() && !error.is_failed_fsync()) || error.is_damage() => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn segment_checker(&self) -> SegmentChecker<'_> {
        SegmentChecker {
            config: &self.log.config,
            now_ms: self.attempt.now_ms,
            gaps_before: self.attempt.gaps_before,
            epochs: &self.log.epochs,
            proven_epochs_end: self.attempt.proven_epochs_end(),
        }
    }

    /// Removes the bytes after the last batch of a rolled segment that lacks no offset. A failed write leaves such
    /// bytes, and so does a power loss that undoes the truncation of a torn tail. Other tools could not read past them.
    fn remove_leftover_tail(&mut self, segment: &Segment, last_epoch: Option<LeaderEpoch>) -> DiskResult<()> {
        let has_valid_batch = self.segment_checker().find_next_batch(segment, last_epoch)?.is_some();
        if has_valid_batch && !self.try_quarantine_tail(segment)? {
            // The tail stays where it is. This broker never reads it.
            return Ok(());
        }
        segment.log_file.truncate(segment.size)?;
        // The log's own flushes skip a segment before the recovery point.
        segment.log_file.flush()
    }

    /// Ends the log after the last loaded segment's valid batches. What follows is quarantined, unless it is only a
    /// torn write.
    fn truncate_after_last_valid_batch(
        &mut self,
        fault: &DiskError,
        later_bases: &[Offset],
        last_epoch: Option<LeaderEpoch>,
    ) -> DiskResult<()> {
        self.attempt.has_truncated = true;
        let quarantined_before = self.log.quarantine.names().len();
        for &base in later_bases.iter().rev() {
            self.quarantine(&self.log.folder.segment(base))?;
        }
        let Some(last) = self.log.segments.last().cloned() else { return Ok(()) };
        let is_only_torn = last.end_offset >= self.attempt.expected.flushed_end
            && self.segment_checker().find_next_batch(&last, last_epoch)?.is_none();
        if is_only_torn || self.try_quarantine_tail(&last)? {
            last.log_file.truncate(last.size)?;
        } else {
            // The tail cannot be copied, so the whole file is quarantined.
            self.quarantine(&last)?;
            self.log.segments.pop();
            if self.log.segments.is_empty() {
                self.log.roll(last.base_offset)?;
            }
        }
        let name = &self.log.name;
        let end_offset = self.log.end_offset();
        if self.log.quarantine.names().len() > quarantined_before {
            tracing::error!("{fault}; {name} now ends at offset {end_offset}, and what followed is in .kept files");
        } else {
            tracing::info!("{name} was truncated after its last valid batch, at offset {end_offset} ({fault})");
        }
        Ok(())
    }
}

impl RecoveryAttempt {
    /// Raises the flushed end on the evidence of the log's own files. This does not undo an earlier attempt's decision
    /// to end the log at a gap.
    fn raise_flushed_end(&mut self, offset: Offset) {
        if self.gaps_before == self.expected.flushed_end {
            self.gaps_before = self.gaps_before.max(offset);
        }
        self.expected.flushed_end = self.expected.flushed_end.max(offset);
    }
}

/// Makes `segment` end where the next one begins, adding a gap if need be. If the log must end in this segment instead,
/// returns the reason.
fn connect_to_next_segment(
    segment: &mut Segment,
    next_base: Option<Offset>,
    fault: Option<DiskError>,
    gaps_before: Offset,
) -> DiskResult<Option<DiskError>> {
    let Some(next_base) = next_base else { return Ok(fault) };
    // No offset is missing, whatever came after the last batch.
    if next_base == segment.end_offset {
        return Ok(None);
    }
    let missing = format!("offsets {} to {} are missing after it", segment.end_offset, next_base + -1);
    let fault = fault.unwrap_or_else(|| segment.damage_error(missing));
    if segment.end_offset >= gaps_before {
        return Ok(Some(fault));
    }
    tracing::error!("{fault}; the next valid batch is at offset {next_base}");
    segment.add_gap_until(segment.log_file.size()?, next_base);
    Ok(None)
}

/// Opens the segment's index files, and returns whether both look valid. If not, they must be rebuilt.
fn open_indexes(segment: &mut Segment) -> DiskResult<bool> {
    let size = segment.log_file.size()?;
    let Some(offset_index) = Index::open(segment.offset_index.file.clone())? else { return Ok(false) };
    let Some(time_index) = Index::open(segment.time_index.file.clone())? else { return Ok(false) };
    segment.offset_index = offset_index;
    segment.time_index = time_index;
    Ok(segment.offset_index.last().is_none_or(|last| last.position > 0 && u64::from(last.position) < size))
}

/// Loads a rolled segment without reading all its batches, and returns whether its files match the manifest.
///
/// A segment that the manifest lacks must at least end where the next begins, and have a valid last time index entry.
fn load_without_checking(segment: &mut Segment, listing: SegmentListing) -> DiskResult<bool> {
    segment.size = segment.log_file.size()?;
    segment.unchecked_bytes = segment.size;
    segment.max_time_entry = segment.time_index.last();
    if let Some(rolled) = listing.manifest_entry {
        segment.end_offset = rolled.end_offset;
        segment.compacted_records = rolled.compacted_records;
        return Ok(RolledSegment::from(&*segment) == rolled);
    }
    let last_batch = segment.scan_from_index(0..segment.size, ReadMode::Blocking, |_| true)?.last().transpose();
    match last_batch {
        Ok(Some((_, header))) => segment.end_offset = header.end_offset(),
        Err(error) if !error.is_damage() => return Err(error),
        _ => return Ok(false),
    }
    let has_valid_max_timestamp =
        segment.max_time_entry.map_or(Ok(false), |newest| segment.verify_time_entry(newest))?;
    Ok(Some(segment.end_offset) == listing.next_base && has_valid_max_timestamp)
}

/// Whether the segment's largest timestamp can be trusted, given that for the unchecked part it came from the time
/// index. A timestamp that is too old would make retention delete the segment early.
fn is_time_index_trustworthy(
    segment: &Segment,
    listing: SegmentListing,
    attempt: &RecoveryAttempt,
) -> DiskResult<bool> {
    let in_manifest = listing.manifest_entry.map(|rolled| rolled.max_timestamp);
    let known = in_manifest.max(checkpointed_newest_ms(segment, attempt));
    if Some(segment.max_timestamp()) < known {
        return Ok(false);
    }
    segment.max_time_entry.map_or(Ok(true), |newest| segment.verify_time_entry(newest))
}

/// [`Segment::newest_ms`] as of the checkpoint, if `segment` held the last flushed record then.
fn checkpointed_newest_ms(segment: &Segment, attempt: &RecoveryAttempt) -> Option<i64> {
    let checkpoint = attempt.expected.checkpoint?;
    let was_being_written =
        segment.base_offset < checkpoint.flushed_end && checkpoint.flushed_end <= segment.end_offset;
    checkpoint.summary.filter(|_| was_being_written).map(|summary| summary.newest_ms).filter(|&ms| ms >= 0)
}

/// Restores the time of the last append, which checking the segment has set to the present. Otherwise every recovery
/// would restart the segment's retention.
fn restore_last_append_time(segment: &mut Segment, listing: SegmentListing, attempt: &RecoveryAttempt) {
    let is_as_checkpointed =
        attempt.expected.checkpoint.is_some_and(|checkpoint| checkpoint.flushed_end == segment.end_offset);
    let checkpointed = checkpointed_newest_ms(segment, attempt).filter(|_| is_as_checkpointed);
    let in_manifest = listing.manifest_entry.map(|rolled| rolled.last_append_ms);
    segment.last_append_ms = in_manifest.or(checkpointed).unwrap_or(attempt.now_ms);
}

/// Turns the whole segment into one gap.
fn make_unreadable(segment: &mut Segment) {
    let size = segment.size;
    let end_offset = segment.end_offset;
    segment.gaps.clear();
    segment.size = 0;
    segment.end_offset = segment.base_offset;
    segment.add_gap_until(size, end_offset);
}

/// Completes the indexes of a rolled segment.
fn finish_indexes(segment: &mut Segment, recovery_point: Offset) -> DiskResult<()> {
    segment.index_max_timestamp();
    // No later flush goes back before the recovery point, so indexes that were rebuilt there must be flushed now.
    let needs_flush = segment.unchecked_bytes == 0 && segment.end_offset < recovery_point;
    let mut save = || -> DiskResult<()> {
        segment.offset_index.write_pending()?;
        segment.time_index.write_pending()?;
        if needs_flush {
            segment.offset_index.file.flush()?;
            segment.time_index.file.flush()?;
        }
        Ok(())
    };
    match save() {
        // On a full disk the entries stay in memory, and the log can still be read and deleted.
        Err(error) if error.is_full() && !error.is_failed_fsync() => Ok(()),
        saved => saved,
    }
}
