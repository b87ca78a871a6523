//! Backups of the map: reading one from a voter's files, saving and loading it, and creating a new quorum from it.

use std::io::{self, ErrorKind};
use std::path::Path;

use floodmark_host::{Disk, DiskError, DiskResult, IoContext};

use crate::format::{self, AppliedState, LogId, MapSnapshot, QuorumMembers, Vote};
use crate::journal::{self, JournalContent, JournalOperation};
use crate::snapshot_storage::read_store;
use crate::{
    AppliedStore, JOURNAL_FILE, KeyChange, MemoryStore, OpenStore, QuorumId, SNAPSHOT_FILE, STORE_FOLDER, VoterId,
    bit_repair,
};

/// The whole map at one version, independent of any quorum.
#[derive(Clone, Debug)]
pub struct Backup {
    pub version: u64,
    /// Every key with its value, sorted by key.
    pub records: Vec<KeyChange>,
    last_entry: Option<LogId>,
}

impl Backup {
    /// Reads everything that the voter in `directory` has stored, which may end with a batch that was never committed.
    /// The voter may be running.
    pub fn read_from_voter(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Self> {
        // Read the journal first. A running voter writes a snapshot before it purges the entries that it replaces, so
        // in this order nothing can be missed.
        let path = directory.join(JOURNAL_FILE);
        let missing_error =
            || DiskError::damaged(&path, "it is missing, so this is not a controller's metadata directory");
        let bytes = disk.read(&path, journal::MAX_FILE_BYTES)?.ok_or_else(missing_error)?;
        let (content, _) = JournalContent::parse(&bytes, &path)?;
        let snapshot = MapSnapshot::read(disk, &directory.join(SNAPSHOT_FILE))?.unwrap_or_default();
        content.check_against_snapshot(snapshot.applied().index(), directory)?;
        Self::replay(snapshot, content).during("read", &path)
    }

    /// Recovers the newest map that it can from the files of a stopped voter, even if some are damaged or missing.
    pub fn salvage(disk: &(dyn Disk + 'static), directory: &Path, open_store: &OpenStore) -> DiskResult<Self> {
        let names = disk.list(directory).during("list", directory)?;
        let read = |name: &str| match disk.read(&directory.join(name), journal::MAX_FILE_BYTES) {
            Err(error) if error.is_damage() => Ok(Vec::new()),
            bytes => bytes.map(Option::unwrap_or_default),
        };
        let content = JournalContent::salvage(&read(JOURNAL_FILE)?);
        let snapshot = bit_repair::unframe(&read(SNAPSHOT_FILE)?).and_then(|(frame, _)| format::decode(&frame).ok());
        let mut start: MapSnapshot = snapshot.unwrap_or_default();
        if names.iter().any(|name| name == STORE_FOLDER) {
            let folder = directory.join(STORE_FOLDER);
            let store = open_store(&folder).during("open", &folder)?;
            let stored = read_store(&*store);
            store.close().during("close", &folder)?;
            if let Some((owner, stored)) = stored
                && content.owner.is_none_or(|voter| voter == owner)
                && stored.applied().index() > start.applied().index()
            {
                start = stored;
            }
        }
        Self::replay(start, content).during("read", directory)
    }

    /// Applies the entries that follow `start`, up to the first that is missing.
    fn replay(start: MapSnapshot, mut journal: JournalContent) -> io::Result<Self> {
        let MapSnapshot::V1 { mut applied, records } = start;
        let mut map = MemoryStore::default();
        map.apply(&records)?;
        while let Some(entry) = journal.entries.remove(&applied.index().map_or(0, |index| index.saturating_add(1))) {
            if let Some(batch) = applied.advance(entry) {
                map.apply(&batch.changes)?;
            }
        }
        Ok(Self { version: applied.version, records: map.records()?, last_entry: applied.last_applied })
    }

    /// Reads a backup file.
    pub fn load(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Self> {
        let found = match MapSnapshot::read(disk, path) {
            Err(error) if error.is_damage() => return Err(error.with_advice("it is damaged, or no metadata backup")),
            found => found?,
        };
        let missing = || io::Error::new(ErrorKind::NotFound, "there is no such file");
        let MapSnapshot::V1 { applied, records } = found.ok_or_else(missing).during("read", path)?;
        Ok(Self { version: applied.version, records, last_entry: applied.last_applied })
    }

    /// Writes a backup file, in the format of the snapshot file.
    pub fn save(self, disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<()> {
        let applied = AppliedState { last_applied: self.last_entry, version: self.version, ..AppliedState::default() };
        disk.replace(path, &format::frame(&MapSnapshot::V1 { applied, records: self.records }))
    }

    /// Fills the new `directory` with the files of a quorum that holds this map, and has `voter` as its only member.
    ///
    /// `advance_counter` raises the term and the log index far enough that any voter of the old quorum finds itself
    /// behind. It is given the old value, and the most that the counter can rise in one second.
    pub fn create_quorum(
        self,
        disk: &(dyn Disk + 'static),
        directory: &Path,
        quorum_id: QuorumId,
        voter: VoterId,
        address: String,
        advance_counter: impl Fn(u64, u32) -> u64,
    ) -> DiskResult<()> {
        let (term, index) = self.last_entry.map_or((0, 0), |id| (id.term, id.index));
        let term = advance_counter(term, 1);
        let index = advance_counter(index, 1 << 16);
        let id = LogId { term, leader: voter, index };
        let members = QuorumMembers { voters: vec![[voter].into()], addresses: [(voter, address)].into() };
        let applied = AppliedState { last_applied: Some(id), members_since: Some(id), members, version: self.version };
        disk.create_dir_all(directory).during("create", directory)?;
        crate::files::keep_others_out(disk, directory);
        disk.replace(
            &directory.join(SNAPSHOT_FILE),
            &format::frame(&MapSnapshot::V1 { applied, records: self.records }),
        )?;
        let vote = Vote { term, candidate: voter, is_committed: false };
        let operations = [
            JournalOperation::Owner(voter),
            JournalOperation::Quorum(quorum_id),
            JournalOperation::Vote(vote),
            JournalOperation::Purge(id),
        ];
        disk.replace(&directory.join(JOURNAL_FILE), &journal::encode_file(&operations))
    }
}
