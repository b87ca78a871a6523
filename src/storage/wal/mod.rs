//! A data directory's write-ahead log (WAL), by which many partitions share one fsync.
//!
//! A small append goes to its segment as usual, and a copy joins the WAL's next **commit**. Once that commit is
//! flushed, the records count as flushed, although their segment is not. After a power loss, recovery writes the copies
//! back into the segments before it looks at them (`replay.rs`). The WAL is read at no other time.
//!
//! Two rules keep a replay right:
//!
//! - A log **pins** its writes until it has flushed its segments, and only files without a pin are removed.
//! - Before a log changes its files in any way but appending, it flushes them and **voids** its writes
//!   (`exit.rs`).

mod contents;
mod exit;
mod files;
mod format;
mod log_state;
mod replay;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult, IoContext};
use floodmark_wire::records::Batch;
use floodmark_wire::{Offset, PartitionId};
use parking_lot::Mutex;

pub(crate) use contents::{LogWrites, encode_file};
pub use contents::{WalContents, WalWrite};
pub use exit::{WalExit, leave_wal};
pub(crate) use files::LeftoverFiles;
use files::WalFile;
pub use format::SegmentPosition;
pub(crate) use log_state::{SegmentVoid, WalState};
pub(crate) use replay::replay_writes;

use crate::LogName;

/// From this size on, the WAL asks for its logs to be flushed at once.
const LARGE_BYTES: u64 = 64 << 20;
/// From this size on, the WAL takes no writes, and each log flushes its own segments. This bounds a replay.
const MAX_BYTES: u64 = 192 << 20;
/// If some log cannot be flushed for a long time, the last of this many files takes all further writes.
const MAX_FILES: usize = 64;
const MAX_COMMIT_BYTES: usize = 16 << 20;
/// A buffer of up to this size is kept for the next commit.
const MAX_SPARE_BUFFER_BYTES: usize = 1 << 20;

/// Numbers a WAL's commits from 1, within one run of the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CommitNumber(u64);

/// What has become of a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CommitStatus {
    Pending,
    Flushed,
    /// Its writes may not be in the WAL, so their segments have to be flushed.
    Failed,
}

/// The write-ahead log of one data directory.
pub struct WriteAheadLog {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    /// Appends take this lock while they hold their log's, so it is never held during I/O.
    queue: Mutex<Queue>,
    /// Held for the whole of a commit. It is taken before `queue`.
    writer: Mutex<Writer>,
}

/// The entries that wait for the next commit, and what logs need to know of earlier commits.
#[derive(Default)]
struct Queue {
    entries: Vec<u8>,
    /// The voids among `entries`. A commit that cannot store its writes must still store these.
    voids: Vec<u8>,
    /// False while there is no file that works.
    takes_writes: bool,
    last_begun: CommitNumber,
    last_ended: CommitNumber,
    last_failed: CommitNumber,
    /// The commits up to this one are in no file any more.
    last_removed: CommitNumber,
    stored_bytes: u64,
    /// For each log, the oldest commit with a write whose segment has not been flushed.
    pins: BTreeMap<PartitionId, CommitNumber>,
}

/// The WAL's files.
#[derive(Default)]
struct Writer {
    /// The files that take no more frames, oldest first.
    closed: VecDeque<ClosedFile>,
    current: Option<WalFile>,
    next_serial: i64,
    next_sequence: u64,
    spare_buffer: Vec<u8>,
    /// After a failed fsync the WAL is never written again, since a later fsync would prove nothing.
    has_failed_fsync: bool,
}

#[derive(Clone, Copy)]
struct ClosedFile {
    serial: i64,
    last_commit: CommitNumber,
    used_bytes: u64,
}

impl WriteAheadLog {
    /// A WAL with no file, which takes no writes until [`Self::roll`] has created one.
    pub(crate) fn new(disk: &Arc<dyn Disk>, directory: &Path, first_serial: i64) -> Arc<Self> {
        let writer = Mutex::new(Writer { next_serial: first_serial, ..Writer::default() });
        Arc::new(Self { disk: disk.clone(), directory: directory.to_owned(), queue: Mutex::default(), writer })
    }

    /// Whether the logs should all be flushed now: the WAL is about to refuse writes for its size, or has stopped
    /// working.
    pub fn needs_logs_flushed(&self) -> bool {
        let queue = self.queue.lock();
        queue.stored_bytes >= LARGE_BYTES || !queue.takes_writes
    }

    /// Adds a copy of an append to the next commit, and pins it unless `is_pinned`. `None` if the WAL cannot take it.
    fn queue_write(
        &self,
        name: &LogName,
        at: SegmentPosition,
        batches: &[Batch],
        is_pinned: bool,
    ) -> Option<CommitNumber> {
        let queue = &mut *self.queue.lock();
        let commit_bytes = queue.entries.len() + batches.iter().map(|batch| batch.header().size).sum::<usize>();
        if !queue.takes_writes || queue.stored_bytes >= MAX_BYTES || commit_bytes > MAX_COMMIT_BYTES {
            return None;
        }
        format::encode_write(&mut queue.entries, name, at, batches);
        let commit = CommitNumber(queue.last_begun.0 + 1);
        if !is_pinned {
            queue.pins.insert(name.id, commit);
        }
        Some(commit)
    }

    /// Adds to the next commit an entry that voids the log's writes to the segments that begin before `before_segment`.
    fn queue_void(&self, id: PartitionId, before_segment: Offset) {
        let queue = &mut *self.queue.lock();
        format::encode_void(&mut queue.entries, id, before_segment);
        format::encode_void(&mut queue.voids, id, before_segment);
    }

    fn set_pin(&self, id: PartitionId, commit: Option<CommitNumber>) {
        let pins = &mut self.queue.lock().pins;
        match commit {
            Some(commit) => pins.insert(id, commit),
            None => pins.remove(&id),
        };
    }

    fn status(&self, commit: CommitNumber) -> CommitStatus {
        let queue = self.queue.lock();
        if commit > queue.last_ended {
            CommitStatus::Pending
        } else if commit > queue.last_failed {
            CommitStatus::Flushed
        } else {
            CommitStatus::Failed
        }
    }

    /// Whether a replay could find, or will be able to find, the entries of `commit`.
    fn may_hold(&self, commit: CommitNumber) -> bool {
        commit > self.queue.lock().last_removed
    }

    /// Writes and flushes every entry that is queued. Blocks on the disk.
    ///
    /// It succeeds if all voids are stored. Whether the writes are, each log finds out with
    /// [`Log::collect_wal_commits`](crate::Log::collect_wal_commits).
    pub fn commit(&self) -> DiskResult<()> {
        let writer = &mut *self.writer.lock();
        let mut queue = self.queue.lock();
        if queue.entries.is_empty() {
            return Ok(());
        }
        let mut entries = std::mem::replace(&mut queue.entries, std::mem::take(&mut writer.spare_buffer));
        let mut voids = std::mem::take(&mut queue.voids);
        queue.last_begun.0 += 1;
        drop(queue);

        let used_before = writer.used_bytes();
        let stored = writer.store(&*self.disk, &self.directory, &entries, &voids);

        let mut queue = self.queue.lock();
        queue.last_ended = queue.last_begun;
        queue.stored_bytes += writer.used_bytes() - used_before;
        if !matches!(stored, Ok(Stored::Everything)) {
            queue.last_failed = queue.last_ended;
            queue.takes_writes = false;
        }
        if stored.is_err() {
            // Somebody else may be about to commit these voids, and must not find an empty queue and succeed.
            queue.entries.splice(..0, voids.iter().copied());
            voids.append(&mut queue.voids);
            queue.voids = voids;
        }
        drop(queue);
        if entries.capacity() <= MAX_SPARE_BUFFER_BYTES {
            entries.clear();
            writer.spare_buffer = entries;
        }
        stored.map(drop)
    }

    /// Starts a new file, unless the current one is unused and works. Blocks on the disk. It must not overlap
    /// [`Self::remove_unpinned_files`].
    pub(crate) fn roll(&self) -> DiskResult<()> {
        let writer = self.writer.lock();
        let is_fresh = writer.current.as_ref().is_some_and(|file| file.used_bytes == 0);
        if writer.has_failed_fsync || writer.closed.len() >= MAX_FILES || (is_fresh && self.queue.lock().takes_writes) {
            return Ok(());
        }
        let serials = writer.serials();
        // Commits go on while the file is prepared.
        drop(writer);
        let created = WalFile::create(&*self.disk, &self.directory, serials.end).and_then(|file| {
            files::save_manifest(&*self.disk, &self.directory, serials.start..serials.end + 1)?;
            Ok(file)
        });
        let writer = &mut *self.writer.lock();
        let queue = &mut *self.queue.lock();
        // Without a new file the writes stop, so that the pins on the current one run out and it can be removed.
        queue.takes_writes = created.is_ok();
        writer.has_failed_fsync |= created.as_ref().is_err_and(|error| error.is_failed_fsync());
        let file = created?;
        writer.close_current(queue.last_ended);
        writer.current = Some(file);
        writer.next_serial += 1;
        Ok(())
    }

    /// Removes the files that no log needs any more. Blocks on the disk.
    pub(crate) fn remove_unpinned_files(&self) -> DiskResult<()> {
        let mut writer = self.writer.lock();
        let queue = self.queue.lock();
        let oldest_pin = queue.pins.values().min().copied();
        // The current file stays while any void may have to go into it.
        let is_out_of_use = !queue.takes_writes && oldest_pin.is_none();
        let last_ended = queue.last_ended;
        drop(queue);
        if is_out_of_use {
            writer.close_current(last_ended);
            return self.remove_files(&Vec::from(writer.closed.clone()), 0..0, Some(&mut writer));
        }
        let is_unpinned = |file: &ClosedFile| oldest_pin.is_none_or(|pin| file.last_commit < pin);
        let unpinned = Vec::from_iter(writer.closed.iter().copied().take_while(is_unpinned));
        let serials = writer.serials();
        drop(writer);
        self.remove_files(&unpinned, serials.start + unpinned.len() as i64..serials.end, None)
    }

    /// Removes the oldest files, `removed`, and leaves those with the serials `kept`. If the caller passes the locked
    /// `writer`, no commit can run meanwhile.
    fn remove_files(
        &self,
        removed: &[ClosedFile],
        kept: std::ops::Range<i64>,
        mut writer: Option<&mut Writer>,
    ) -> DiskResult<()> {
        if !removed.is_empty() {
            files::save_manifest(&*self.disk, &self.directory, kept)?;
        }
        for file in removed {
            files::remove(&*self.disk, &self.directory, file.serial)?;
            match &mut writer {
                Some(writer) => writer.closed.pop_front(),
                None => self.writer.lock().closed.pop_front(),
            };
            let queue = &mut *self.queue.lock();
            queue.last_removed = file.last_commit;
            queue.stored_bytes -= file.used_bytes;
        }
        Ok(())
    }

    /// Stops taking writes, and removes every file. Call it at a clean shutdown, once every log has been flushed.
    pub(crate) fn close(&self) -> DiskResult<()> {
        self.queue.lock().takes_writes = false;
        self.remove_unpinned_files()
    }
}

/// How much of a commit is on disk.
enum Stored {
    Everything,
    OnlyVoids,
}

impl Writer {
    /// Stores `entries` as a frame, or if there is no room for them, only the `voids` among them.
    fn store(&mut self, disk: &dyn Disk, directory: &Path, entries: &[u8], voids: &[u8]) -> DiskResult<Stored> {
        if self.has_failed_fsync {
            return Err(io::Error::other("an earlier fsync of its write-ahead log has failed")).during_fsync(directory);
        }
        let Some(file) = &mut self.current else {
            // With no file at all, there is nothing to void.
            let no_file = Err(io::Error::other("it has no current write-ahead log file")).during("write", directory);
            return if self.closed.is_empty() || voids.is_empty() { Ok(Stored::OnlyVoids) } else { no_file };
        };
        let sequence = self.next_sequence;
        let mut commit_frame = |file: &mut WalFile, content| {
            let committed = file.commit_frame(content, sequence);
            self.has_failed_fsync = committed.as_ref().is_err_and(|error| error.is_failed_fsync());
            self.next_sequence += u64::from(committed.is_ok());
            committed
        };
        let committed = file.make_room_for_writes(entries.len()).and_then(|()| commit_frame(file, entries));
        if let Err(error) = &committed
            && !error.is_full()
            && !error.is_failed_fsync()
        {
            tracing::error!("{error}; the logs flush their own segments until there is a new write-ahead log");
        }
        match committed {
            Ok(()) => {}
            Err(error) if error.is_failed_fsync() => return Err(error),
            // Each log now flushes its own segments, and reports whatever is wrong with the disk.
            Err(_) if voids.is_empty() => return Ok(Stored::OnlyVoids),
            Err(_) => return commit_frame(file, voids).map(|()| Stored::OnlyVoids),
        }
        match file.check_not_replaced(disk) {
            Ok(()) => Ok(Stored::Everything),
            Err(error) => {
                tracing::error!("{error}; the logs flush their own segments until there is a new write-ahead log");
                Ok(Stored::OnlyVoids)
            }
        }
    }

    fn close_current(&mut self, last_commit: CommitNumber) {
        if let Some(WalFile { serial, used_bytes, .. }) = self.current.take() {
            self.closed.push_back(ClosedFile { serial, last_commit, used_bytes });
        }
    }

    fn used_bytes(&self) -> u64 {
        self.current.as_ref().map_or(0, |file| file.used_bytes)
    }

    /// The serials of the files that exist.
    fn serials(&self) -> std::ops::Range<i64> {
        let count = self.closed.len() + usize::from(self.current.is_some());
        self.next_serial - count as i64..self.next_serial
    }
}
