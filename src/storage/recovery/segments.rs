//! Loading a log's segments: which are taken on trust, which are checked, and where the log ends.

use floodmark_host::{DiskError, DiskResult, IoContext};
use floodmark_wire::{LeaderEpoch, Offset};

use super::Attempt;
use super::batches::{BatchRules, Checked};
use crate::index::Index;
use crate::manifest::{Manifest, RolledSegment};
use crate::segment::{EXTENSIONS, Segment, offset_file, offsets_of_files};
use crate::{Access, Log, first_segment};

/// What the manifest and the directory's listing say of one segment.
#[derive(Clone, Copy)]
struct Listing {
    next_base: Option<Offset>,
    rolled: Option<RolledSegment>,
    was_damaged: bool,
    has_manifest: bool,
}

impl Log {
    pub(super) fn load_segments(
        &mut self,
        names: &[String],
        manifest: Option<&Manifest>,
        attempt: &mut Attempt,
    ) -> DiskResult<()> {
        let mut bases = offsets_of_files(names, "log");
        self.remove_orphaned_indexes(names, &bases)?;
        self.account_for_missing_start(&mut bases, attempt)?;
        // With no checkpoint, the manifest is all that says how far the log was synced.
        if let Some(last_rolled) = manifest.and_then(|manifest| manifest.segments.last())
            && attempt.expected.checkpoint.is_none()
        {
            attempt.raise_synced_end(last_rolled.end_offset);
        }

        let mut last_epoch = None;
        for (at, &base) in bases.iter().enumerate() {
            let mut segment = Segment::at(&self.resources, &self.directory, base);
            if base < self.end_offset() {
                tracing::warn!("{} overlaps the segment before it, and is kept aside", segment.log.path().display());
                self.keep_segment(&segment, None)?;
                continue;
            }
            let listing = Listing {
                next_base: bases.get(at + 1).copied(),
                rolled: manifest.and_then(|manifest| manifest.segment(base)),
                was_damaged: manifest.is_some_and(|manifest| manifest.damaged_segments.binary_search(&base).is_ok()),
                has_manifest: manifest.is_some(),
            };
            let checked = self.load_segment(&mut segment, listing, last_epoch, attempt)?;
            last_epoch = checked.last_epoch;

            let later_bases = &bases[at + 1..];
            let next_base = later_bases.iter().copied().find(|&later| later >= segment.end_offset);
            let fault = bridge(&mut segment, next_base, checked.fault, attempt.gaps_before)?;
            if listing.was_damaged && segment.gaps.is_empty() {
                // Its file has been put right, so its batches may tell of producers that later snapshots lack.
                self.discard_snapshots_after(base)?;
            }
            if fault.is_none() && next_base.is_some() {
                finish_indexes(&mut segment, attempt.check_from)?;
            }
            self.segments.push(segment);
            if let Some(fault) = fault {
                return self.end_at_last_segment(&fault, later_bases, last_epoch, attempt);
            }
        }
        Ok(())
    }

    /// If segments are missing before the first, an empty one takes their place, and will get a gap for their offsets.
    fn account_for_missing_start(&mut self, bases: &mut Vec<Offset>, attempt: &mut Attempt) -> DiskResult<()> {
        let expected_first = self.first_segment_marker.unwrap_or_default();
        let Some(&found_first) = bases.first().filter(|&&first| first > expected_first) else { return Ok(()) };
        // Format 1 had no marker, and did not always store the start of a log whose first segments were deleted.
        let is_format_1 = attempt.expected.checkpoint.is_some_and(|checkpoint| checkpoint.summary.is_none());
        if is_format_1 || found_first <= self.marks.cleaned.start {
            let disk = &*self.resources.disk;
            first_segment::set(disk, &self.directory, self.first_segment_marker, found_first)?;
            disk.sync_dir(&self.directory).during("sync", &self.directory)?;
            self.first_segment_marker = Some(found_first);
            return Ok(());
        }
        Segment::at(&self.resources, &self.directory, expected_first).create_files()?;
        bases.insert(0, expected_first);
        attempt.raise_synced_end(found_first);
        Ok(())
    }

    fn remove_orphaned_indexes(&self, names: &[String], bases: &[Offset]) -> DiskResult<()> {
        for extension in &EXTENSIONS[1..] {
            for base in offsets_of_files(names, extension).into_iter().filter(|base| bases.binary_search(base).is_err())
            {
                self.resources.disk.discard(&offset_file(&self.directory, base, extension))?;
            }
        }
        Ok(())
    }

    fn load_segment(
        &mut self,
        segment: &mut Segment,
        listing: Listing,
        last_epoch: Option<LeaderEpoch>,
        attempt: &Attempt,
    ) -> DiskResult<Checked> {
        let has_indexes = open_indexes(segment)?;
        // Whoever deletes index files to have them rebuilt may well have deleted those of the aborts too.
        if !has_indexes && !listing.has_manifest {
            self.discard_snapshots_after(segment.base_offset)?;
        }
        segment.written_ms = listing.rolled.map_or(attempt.now_ms, |rolled| rolled.written_ms);
        let is_sound = has_indexes && !listing.was_damaged;
        let is_before_recovery_point = listing.next_base.is_some_and(|end| match listing.rolled {
            Some(rolled) => rolled.end_offset <= attempt.check_from,
            None => end < attempt.check_from,
        });
        if is_sound && is_before_recovery_point && adopt_unchecked(segment, listing)? {
            return Ok(Checked { last_epoch, ..Checked::default() });
        }

        let rules = self.batch_rules(attempt);
        let from = if is_sound && !is_before_recovery_point { attempt.check_from } else { segment.base_offset };
        let mut checked = rules.check(segment, from, last_epoch)?;
        if segment.unchecked_bytes > 0 && !has_true_time_index(segment, listing, attempt)? {
            checked = rules.check(segment, segment.base_offset, last_epoch)?;
        }
        restore_age(segment, listing, attempt);
        if let Some(rolled) = listing.rolled.filter(|rolled| rolled.end_offset >= segment.end_offset) {
            segment.compacted_records = rolled.compacted_records;
            // A copy from before a compaction has only whole batches, and would bring deleted keys back.
            let has_too_many = rolled.compacted_records.is_some_and(|records| checked.records > records);
            if has_too_many && segment.base_offset < self.marks.cleaned.compacted_end.min(attempt.gaps_before) {
                tracing::error!("{} is from before its last compaction", segment.log.path().display());
                make_unreadable(segment);
            }
        }
        if let Some(filler) = &checked.last_filler {
            self.note_if_filler(filler);
        }
        Ok(checked)
    }

    fn batch_rules(&self, attempt: &Attempt) -> BatchRules<'_> {
        BatchRules {
            config: &self.config,
            now_ms: attempt.now_ms,
            gaps_before: attempt.gaps_before,
            epochs: &self.epochs,
            proven_epochs_end: attempt.proven_epochs_end(),
        }
    }

    /// Cuts off what follows the last segment's whole batches. It is kept aside unless it is only a torn write.
    fn end_at_last_segment(
        &mut self,
        fault: &DiskError,
        later_bases: &[Offset],
        last_epoch: Option<LeaderEpoch>,
        attempt: &mut Attempt,
    ) -> DiskResult<()> {
        attempt.has_cut = true;
        let kept_before = self.kept.len();
        for &base in later_bases.iter().rev() {
            self.keep_segment(&Segment::at(&self.resources, &self.directory, base), None)?;
        }
        let Some(last) = self.segments.last().cloned() else { return Ok(()) };
        let tail = last.size..last.log.size()?;
        let is_only_torn = last.end_offset >= attempt.expected.synced_end
            && self.batch_rules(attempt).find_next_batch(&last, last_epoch)?.is_none();
        let kept =
            if tail.is_empty() || is_only_torn { Ok(()) } else { self.keep_tail(&last.log, tail, last.end_offset) };
        match kept {
            Ok(()) => last.log.truncate(last.size)?,
            // The tail cannot be copied, so the whole file is kept.
            Err(error) if error.is_full() && !error.is_failed_sync() || error.is_damage() => {
                self.keep_segment(&last, None)?;
                self.segments.pop();
                if self.segments.is_empty() {
                    self.roll(last.base_offset)?;
                }
            }
            Err(error) => return Err(error),
        }
        let (name, end_offset) = (&self.name, self.end_offset());
        if self.kept.len() > kept_before {
            tracing::error!("{fault}; {name} now ends at offset {end_offset}, and what followed is in .kept files");
        } else {
            tracing::info!("{name} was cut back to its last whole batch, at offset {end_offset} ({fault})");
        }
        Ok(())
    }
}

impl Attempt {
    /// For evidence from the log's own files. It does not undo a decision to end the log at a gap.
    fn raise_synced_end(&mut self, offset: Offset) {
        if self.gaps_before == self.expected.synced_end {
            self.gaps_before = self.gaps_before.max(offset);
        }
        self.expected.synced_end = self.expected.synced_end.max(offset);
    }
}

/// Makes a segment reach the next, with a gap if need be. Returns why the log must end in it instead, if it must.
fn bridge(
    segment: &mut Segment,
    next_base: Option<Offset>,
    fault: Option<DiskError>,
    gaps_before: Offset,
) -> DiskResult<Option<DiskError>> {
    let Some(next_base) = next_base else { return Ok(fault) };
    // Bytes after its last batch are what a failed write left, and no offset is missing.
    if next_base == segment.end_offset {
        return Ok(None);
    }
    let missing = format!("offsets {} to {} are missing after it", segment.end_offset, next_base + -1);
    let fault = fault.unwrap_or_else(|| segment.damaged(missing));
    if segment.end_offset >= gaps_before {
        return Ok(Some(fault));
    }
    tracing::error!("{fault}; the next whole batch is at offset {next_base}");
    segment.skip_to(segment.log.size()?, next_base);
    Ok(None)
}

/// Adopts the segment's index files if both look sound. Otherwise they are to be rebuilt.
fn open_indexes(segment: &mut Segment) -> DiskResult<bool> {
    let size = segment.log.size()?;
    let Some(offsets) = Index::open(segment.offsets.file.clone())? else { return Ok(false) };
    let Some(times) = Index::open(segment.times.file.clone())? else { return Ok(false) };
    segment.offsets = offsets;
    segment.times = times;
    Ok(segment.offsets.last().is_none_or(|last| last.position > 0 && u64::from(last.position) < size))
}

/// Takes a rolled segment as it is, if its files are as the manifest says. Returns whether they are.
///
/// One that the manifest lacks must at least end where the next begins.
fn adopt_unchecked(segment: &mut Segment, listing: Listing) -> DiskResult<bool> {
    segment.size = segment.log.size()?;
    segment.unchecked_bytes = segment.size;
    segment.newest = segment.times.last();
    if let Some(rolled) = listing.rolled {
        segment.end_offset = rolled.end_offset;
        segment.compacted_records = rolled.compacted_records;
        return Ok(RolledSegment::from(&*segment) == rolled);
    }
    let last_batch = segment.scan_from_index(0..segment.size, Access::Blocking, |_| true)?.last().transpose();
    match last_batch {
        Ok(Some((_, header))) => segment.end_offset = header.end_offset(),
        Err(error) if !error.is_damage() => return Err(error),
        _ => return Ok(false),
    }
    let has_true_newest = segment.newest.map_or(Ok(false), |newest| segment.confirms(newest))?;
    Ok(Some(segment.end_offset) == listing.next_base && has_true_newest)
}

/// Whether the newest timestamp, of which the unchecked part came from the time index, can be believed. One that is too
/// old would have retention delete the segment early.
fn has_true_time_index(segment: &Segment, listing: Listing, attempt: &Attempt) -> DiskResult<bool> {
    let in_manifest = listing.rolled.map(|rolled| rolled.max_timestamp);
    let known = in_manifest.max(checkpointed_newest_ms(segment, attempt));
    if Some(segment.max_timestamp()) < known {
        return Ok(false);
    }
    segment.newest.map_or(Ok(true), |newest| segment.confirms(newest))
}

/// The time from which `segment` aged at the checkpoint, if it was the one being written then.
fn checkpointed_newest_ms(segment: &Segment, attempt: &Attempt) -> Option<i64> {
    let checkpoint = attempt.expected.checkpoint?;
    let was_being_written = segment.base_offset < checkpoint.synced_end && checkpoint.synced_end <= segment.end_offset;
    checkpoint.summary.filter(|_| was_being_written).map(|summary| summary.newest_ms).filter(|&ms| ms >= 0)
}

/// Checking a segment is no write to it, and must not make it young again.
fn restore_age(segment: &mut Segment, listing: Listing, attempt: &Attempt) {
    let is_as_checkpointed =
        attempt.expected.checkpoint.is_some_and(|checkpoint| checkpoint.synced_end == segment.end_offset);
    let checkpointed = checkpointed_newest_ms(segment, attempt).filter(|_| is_as_checkpointed);
    let in_manifest = listing.rolled.map(|rolled| rolled.written_ms);
    segment.written_ms = in_manifest.or(checkpointed).unwrap_or(attempt.now_ms);
}

fn make_unreadable(segment: &mut Segment) {
    let (size, end_offset) = (segment.size, segment.end_offset);
    segment.gaps.clear();
    segment.size = 0;
    segment.end_offset = segment.base_offset;
    segment.skip_to(size, end_offset);
}

/// Completes the indexes of a rolled segment.
fn finish_indexes(segment: &mut Segment, recovery_point: Offset) -> DiskResult<()> {
    segment.index_newest();
    // No later sync goes back this far.
    let needs_sync = segment.unchecked_bytes == 0 && segment.end_offset < recovery_point;
    let mut save = || {
        segment.offsets.write_pending()?;
        segment.times.write_pending()?;
        segment.files()[1..].iter().filter(|_| needs_sync).try_for_each(|file| file.sync())
    };
    match save() {
        // On a full disk the entries stay in memory, and the log can still be read and deleted.
        Err(error) if error.is_full() && !error.is_failed_sync() => Ok(()),
        saved => saved,
    }
}
