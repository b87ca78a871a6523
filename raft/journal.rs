//! The file that holds the vote and the log: a header, and checksummed frames, each synced before the next is written.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskError, DiskResult, File, IoContext, OpenMode};
use serde::{Deserialize, Serialize};

use crate::format::{self, LogId, RaftEntry, Vote};
use crate::{JOURNAL_FILE, QuorumId, SNAPSHOT_FILE, VoterId, bit_repair};

pub const MAX_FILE_BYTES: u64 = 4 * format::MAX_BYTES as u64;

/// Without it, a file that is zeroed or of a later layout would pass for a torn write, and be cut.
const HEADER: &[u8] = b"FMQJ\0\0\0\x01";

/// Kept free past the end of the file, so that on a full disk leaders can still be elected and topics deleted.
const RESERVE_BYTES: u64 = 2 << 20;

/// A frame holds a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JournalOperation {
    Vote(Vote),
    Append(RaftEntry),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Removes the entries up to and including this one.
    Purge(LogId),
    /// The number of this write. It only ever rises, so a journal that has gone back has a lower one than it had.
    Serial(u64),
    /// The voter whose journal this is.
    Owner(VoterId),
    /// The quorum whose log this is.
    Quorum(QuorumId),
}

/// What the steps add up to.
#[derive(Default)]
pub struct JournalContent {
    pub vote: Option<Vote>,
    pub last_purged: Option<LogId>,
    pub entries: BTreeMap<u64, RaftEntry>,
    pub serial: u64,
    /// `None` in a journal of data format 1, whose owner has the id of its data directory.
    pub owner: Option<VoterId>,
    pub quorum_id: QuorumId,
}

impl JournalContent {
    /// Also returns how many of the bytes are whole frames.
    pub fn parse(bytes: &[u8], path: &Path) -> DiskResult<(Self, u64)> {
        if let Some((&[b'F', b'M', b'Q', b'J', 0, 0, 0, version @ 2..=255], _)) = bytes.split_first_chunk() {
            return Err(DiskError::damaged(path, format!("it has format {version}, and this release reads 1")));
        }
        let damaged = |at| DiskError::damaged(path, format!("it is damaged at byte {at}"));
        let (mut content, mut rest) = (Self::default(), bytes.strip_prefix(HEADER).ok_or_else(|| damaged(0))?);
        while let Some((frame, after)) = format::unframe(rest) {
            format::decode::<Vec<JournalOperation>>(frame)
                .during("decode", path)?
                .into_iter()
                .for_each(|step| content.apply(step));
            rest = after;
        }
        // Only the last frame can be torn. Damage before that would take back a vote or an entry that others count on.
        let size = (bytes.len() - rest.len()) as u64;
        if (1..rest.len()).any(|skip| format::unframe(&rest[skip..]).is_some()) {
            return Err(damaged(size));
        }
        Ok((content, size))
    }

    /// All that can be read from a damaged file: the frames before the first in which more than one bit is wrong.
    pub fn salvage(bytes: &[u8]) -> Self {
        let mut content = Self::default();
        let mut rest = bytes.get(HEADER.len()..).unwrap_or_default();
        while let Some((frame, after)) = bit_repair::unframe(rest)
            && let Ok(steps) = format::decode::<Vec<JournalOperation>>(&frame)
        {
            steps.into_iter().for_each(|step| content.apply(step));
            rest = after;
        }
        content
    }

    pub fn apply(&mut self, step: JournalOperation) {
        match step {
            JournalOperation::Vote(vote) => self.vote = Some(vote),
            JournalOperation::Append(entry) => drop(self.entries.insert(entry.id.index, entry)),
            JournalOperation::Truncate(index) => drop(self.entries.split_off(&index)),
            JournalOperation::Purge(id) => {
                self.entries = self.entries.split_off(&id.index.saturating_add(1));
                self.last_purged = Some(id);
            }
            JournalOperation::Serial(serial) => self.serial = serial,
            JournalOperation::Owner(voter) => self.owner = Some(voter),
            JournalOperation::Quorum(id) => self.quorum_id = id,
        }
    }

    /// Whether this and the snapshot in `directory`, which reaches `snapshot_index`, are all that a voter has stored.
    pub fn check_against_snapshot(&self, snapshot_index: Option<u64>, directory: &Path) -> DiskResult<()> {
        let (file, problem) = match () {
            () if self.last_purged.map(|id| id.index) > snapshot_index => {
                (SNAPSHOT_FILE, "it is missing, or older than the start of the journal")
            }
            () if self.vote.is_none() && snapshot_index.is_some() => (JOURNAL_FILE, "it has lost its content"),
            () => return Ok(()),
        };
        Err(DiskError::damaged(&directory.join(file), problem))
    }

    pub fn last_id(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|entry| entry.id).or(self.last_purged)
    }

    /// The fewest steps that give this content.
    pub fn to_operations(&self) -> Vec<JournalOperation> {
        let mut steps = vec![JournalOperation::Serial(self.serial), JournalOperation::Quorum(self.quorum_id)];
        steps.extend(self.owner.map(JournalOperation::Owner));
        steps.extend(self.vote.map(JournalOperation::Vote));
        steps.extend(self.last_purged.map(JournalOperation::Purge));
        steps.extend(self.entries.values().cloned().map(JournalOperation::Append));
        steps
    }
}

pub struct Journal {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    file: Arc<dyn File>,
    size: u64,
    /// The size at which more space is set aside.
    next_reservation: u64,
}

impl Journal {
    /// Opens a journal whose first `size` bytes are whole frames, and truncates the torn write that may follow them.
    pub fn open(disk: Arc<dyn Disk>, path: &Path, size: u64) -> DiskResult<Self> {
        let file = disk.open(path, OpenMode::Existing).during("open", path)?;
        // Truncating also gives up the space that was set aside, which a full disk would not grant again.
        if size < file.size().during("read", path)? {
            file.truncate(size).during("truncate", path)?;
        }
        file.fsync().during("sync", path)?;
        disk.fsync_parent(path)?;
        let mut journal = Self { disk, path: path.to_owned(), file, size, next_reservation: 0 };
        journal.reserve();
        Ok(journal)
    }

    /// Nothing has changed after a failure for lack of room. Any other failure is final.
    pub fn append(&mut self, steps: &[JournalOperation]) -> io::Result<()> {
        let frame = format::frame(&steps);
        self.file.write_all_at(&mut [IoSlice::new(&frame)], self.size).during("write", &self.path)?;
        self.size += frame.len() as u64;
        self.reserve();
        self.file.fsync().during("sync", &self.path).map_err(io::Error::other)
    }

    /// Replaces the file with one that holds only `steps`. Returns false, and changes nothing, if there is no room.
    pub fn rewrite(&mut self, steps: &[JournalOperation]) -> DiskResult<bool> {
        let frames = encode_file(steps);
        match self.disk.replace(&self.path, &frames) {
            Err(error) if error.is_full() && !error.is_failed_fsync() => return Ok(false),
            replaced => replaced?,
        }
        self.file = self.disk.open(&self.path, OpenMode::Existing).during("open", &self.path)?;
        (self.size, self.next_reservation) = (frames.len() as u64, 0);
        self.reserve();
        Ok(true)
    }

    /// It is only a precaution, so a failure is left for the next write to try again.
    fn reserve(&mut self) {
        if self.size >= self.next_reservation && self.file.reserve(self.size + RESERVE_BYTES).is_ok() {
            self.next_reservation = self.size + RESERVE_BYTES / 8;
        }
    }
}

/// The empty frame keeps damage to the first from ever passing for a torn write.
pub fn encode_file(steps: &[JournalOperation]) -> Vec<u8> {
    [HEADER, &format::frame(&steps), &format::frame(&Vec::<JournalOperation>::new())].concat()
}
