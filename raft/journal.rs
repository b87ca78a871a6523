//! The journal: the file that holds a voter's vote and Raft log. It consists of a header and then checksummed frames.
//! Each frame is flushed before the next is written, so only the last can be torn.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskError, DiskResult, File, IoContext, OpenMode};
use serde::{Deserialize, Serialize};

use crate::format::{self, LogId, RaftEntry, Vote};
use crate::{JOURNAL_FILE, QuorumId, SNAPSHOT_FILE, VoterId, bit_repair};

pub const MAX_FILE_BYTES: u64 = 4 * format::MAX_BYTES as u64;

/// The file's magic bytes and format version. Without them, a file that is zeroed or has a later format would be
/// mistaken for a torn write, and truncated.
const HEADER: &[u8] = b"FMQJ\0\0\0\x01";

/// The space that is kept allocated past the end of the file, so that on a full disk leaders can still be elected and
/// topics deleted.
const RESERVE_BYTES: u64 = 2 << 20;

/// One change to the journal's content. A frame holds a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JournalOperation {
    Vote(Vote),
    Append(RaftEntry),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Removes the entries up to and including this one.
    Purge(LogId),
    /// The serial number of this write. Serials only rise, so a lower one reveals a rollback. See [`crate::serials`].
    Serial(u64),
    /// The voter whose journal this is.
    Owner(VoterId),
    /// The quorum whose log this is.
    Quorum(QuorumId),
}

/// The state that results from applying all of a journal's operations.
#[derive(Default)]
pub struct JournalContent {
    pub vote: Option<Vote>,
    pub last_purged: Option<LogId>,
    pub entries: BTreeMap<u64, RaftEntry>,
    pub serial: u64,
    /// The voter whose journal this is. It is `None` in data format 1, where the owner has the id of its data
    /// directory.
    pub owner: Option<VoterId>,
    pub quorum_id: QuorumId,
}

impl JournalContent {
    /// Parses a journal. Also returns the size of its header and valid frames, after which there may be a torn write.
    pub fn parse(bytes: &[u8], path: &Path) -> DiskResult<(Self, u64)> {
        if let Some((&[b'F', b'M', b'Q', b'J', 0, 0, 0, version @ 2..=255], _)) = bytes.split_first_chunk() {
            return Err(DiskError::damaged(path, format!("it has format {version}, and this release reads 1")));
        }
        let damaged = |position| DiskError::damaged(path, format!("it is damaged at byte {position}"));
        let mut content = Self::default();
        let mut rest = bytes.strip_prefix(HEADER).ok_or_else(|| damaged(0))?;
        while let Some((frame, after)) = format::unframe(rest) {
            for operation in format::decode::<Vec<JournalOperation>>(frame).during("decode", path)? {
                content.apply(operation);
            }
            rest = after;
        }
        // Only the last frame can be torn, so a valid frame further on means damage. Truncating there would take back a
        // vote or an entry that other voters count on.
        let size = (bytes.len() - rest.len()) as u64;
        if (1..rest.len()).any(|skip| format::unframe(&rest[skip..]).is_some()) {
            return Err(damaged(size));
        }
        Ok((content, size))
    }

    /// Reads what it can from a damaged journal. It repairs frames with one flipped bit, and stops at the first with
    /// more.
    pub fn salvage(bytes: &[u8]) -> Self {
        let mut content = Self::default();
        let mut rest = bytes.get(HEADER.len()..).unwrap_or_default();
        while let Some((frame, after)) = bit_repair::unframe(rest)
            && let Ok(operations) = format::decode::<Vec<JournalOperation>>(&frame)
        {
            for operation in operations {
                content.apply(operation);
            }
            rest = after;
        }
        content
    }

    pub fn apply(&mut self, operation: JournalOperation) {
        match operation {
            JournalOperation::Vote(vote) => self.vote = Some(vote),
            JournalOperation::Append(entry) => {
                self.entries.insert(entry.id.index, entry);
            }
            JournalOperation::Truncate(index) => {
                self.entries.split_off(&index);
            }
            JournalOperation::Purge(id) => {
                self.entries = self.entries.split_off(&id.index.saturating_add(1));
                self.last_purged = Some(id);
            }
            JournalOperation::Serial(serial) => self.serial = serial,
            JournalOperation::Owner(voter) => self.owner = Some(voter),
            JournalOperation::Quorum(id) => self.quorum_id = id,
        }
    }

    /// Fails if this journal and the snapshot in `directory`, which ends at `snapshot_index`, do not fit together,
    /// because that means that one of them has lost data.
    pub fn check_against_snapshot(&self, snapshot_index: Option<u64>, directory: &Path) -> DiskResult<()> {
        if self.last_purged.map(|id| id.index) > snapshot_index {
            let problem = "it is missing, or older than the start of the journal";
            return Err(DiskError::damaged(&directory.join(SNAPSHOT_FILE), problem));
        }
        if self.vote.is_none() && snapshot_index.is_some() {
            return Err(DiskError::damaged(&directory.join(JOURNAL_FILE), "it has lost its content"));
        }
        Ok(())
    }

    pub fn last_id(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|entry| entry.id).or(self.last_purged)
    }

    /// The shortest list of operations that produces this content.
    pub fn to_operations(&self) -> Vec<JournalOperation> {
        let mut operations = vec![JournalOperation::Serial(self.serial), JournalOperation::Quorum(self.quorum_id)];
        operations.extend(self.owner.map(JournalOperation::Owner));
        operations.extend(self.vote.map(JournalOperation::Vote));
        operations.extend(self.last_purged.map(JournalOperation::Purge));
        operations.extend(self.entries.values().cloned().map(JournalOperation::Append));
        operations
    }
}

/// The open journal file.
pub struct Journal {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    file: Arc<dyn File>,
    size: u64,
    /// The file size at which more space is reserved.
    next_reservation: u64,
}

impl Journal {
    /// Opens a journal whose first `size` bytes are valid, and truncates the torn write that may follow them.
    pub fn open(disk: Arc<dyn Disk>, path: &Path, size: u64) -> DiskResult<Self> {
        let file = disk.open(path, OpenMode::Existing).during("open", path)?;
        // Truncate only if necessary. It also releases the reserved space, which a full disk would not grant again.
        if size < file.size().during("read", path)? {
            file.truncate(size).during("truncate", path)?;
        }
        file.fsync().during_fsync(path)?;
        disk.fsync_parent(path)?;
        let mut journal = Self { disk, path: path.to_owned(), file, size, next_reservation: 0 };
        journal.reserve();
        Ok(journal)
    }

    /// Appends one frame and flushes it. A failure for lack of space changes nothing and may be retried. Any other
    /// failure is final.
    pub fn append(&mut self, operations: &[JournalOperation]) -> io::Result<()> {
        let frame = format::frame(&operations);
        self.file.write_all_at(&mut [IoSlice::new(&frame)], self.size).during("write", &self.path)?;
        self.size += frame.len() as u64;
        self.reserve();
        // Hide the error's kind, so that a failed fsync is never retried as if the disk were merely full.
        self.file.fsync().during_fsync(&self.path).map_err(io::Error::other)
    }

    /// Replaces the file with one that holds only `operations`. Returns false, and changes nothing, if the disk is too
    /// full.
    pub fn rewrite(&mut self, operations: &[JournalOperation]) -> DiskResult<bool> {
        let frames = encode_file(operations);
        match self.disk.replace(&self.path, &frames) {
            Err(error) if error.is_full() && !error.is_failed_fsync() => return Ok(false),
            replaced => replaced?,
        }
        self.file = self.disk.open(&self.path, OpenMode::Existing).during("open", &self.path)?;
        self.size = frames.len() as u64;
        self.next_reservation = 0;
        self.reserve();
        Ok(true)
    }

    /// Reserves space past the end of the file. This is only a precaution, so after a failure the next write tries
    /// again.
    fn reserve(&mut self) {
        if self.size >= self.next_reservation && self.file.reserve(self.size + RESERVE_BYTES).is_ok() {
            self.next_reservation = self.size + RESERVE_BYTES / 8;
        }
    }
}

/// Encodes a whole journal. An empty frame follows the real one, so that damage to the real one can never be mistaken
/// for a torn write.
pub fn encode_file(operations: &[JournalOperation]) -> Vec<u8> {
    [HEADER, &format::frame(&operations), &format::frame(&Vec::<JournalOperation>::new())].concat()
}
