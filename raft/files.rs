//! Opens a voter's files, and makes it a new voter if they no longer hold everything that it has stored.
//!
//! A voter that has forgotten a vote or an entry could help to elect a leader that lacks committed entries. So it
//! quarantines its files and takes a new identity, which has no vote until a majority of the other voters has admitted
//! it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use floodmark_bugs::Bug;
use floodmark_host::{Disk, DiskError, DiskResult, Host, IoContext, OpenMode};

use crate::format::MapSnapshot;
use crate::journal::{self, Journal, JournalContent, JournalOperation};
use crate::serials::SerialMap;
use crate::{JOURNAL_FILE, QuorumOptions, SNAPSHOT_FILE, VoterId, bit_repair};

/// A voter's open journal, and what its files held at startup.
pub struct VoterFiles {
    pub voter: VoterId,
    pub journal: Journal,
    pub content: JournalContent,
    pub snapshot: MapSnapshot,
}

/// The content of a voter's files, which passed every check.
struct IntactFiles {
    voter: VoterId,
    content: JournalContent,
    /// The size of the journal without any torn write at its end.
    journal_bytes: u64,
    snapshot: MapSnapshot,
}

/// Opens the voter's files, or creates them. Damaged files are quarantined, unless there is no other voter to catch up
/// from. Blocks on the disk.
pub fn open(host: &Host, options: &QuorumOptions, serials: &SerialMap) -> DiskResult<VoterFiles> {
    let directory = &options.directory;
    match read(&*host.disk, options, serials) {
        Ok(Some(IntactFiles { voter, content, journal_bytes, snapshot })) => {
            keep_others_out(&*host.disk, directory);
            let journal = Journal::open(host.disk.clone(), &directory.join(JOURNAL_FILE), journal_bytes)?;
            Ok(VoterFiles { voter, journal, content, snapshot })
        }
        Ok(None) if serials.is_empty() || host.planted_bugs().has(Bug::VoterKeepsIdentity) => {
            create(host, directory, options.voter)
        }
        // The serials show that a voter has run here before, so its identity must not be reused.
        Ok(None) => create(host, directory, options.voter.with_new_identity(host.random())),
        Err(error) if !error.is_damage() => Err(error),
        Err(error) if options.is_only_initial_voter => Err(error.with_advice(
            "nothing was changed, and this node knows of no other voter. Check metadata.log.dir, which defaults to the \
             first of log.dirs, and its mount. If the files cannot be put back, run `floodmark quorum restore` with \
             this node's settings: it recovers what is left of them, or with --from it takes a backup",
        )),
        Err(error) => recreate_as_new_voter(host, options, &error.to_string()),
    }
}

/// Quarantines the voter's files because of `reason`, and creates those of a voter with a new identity. Blocks on the
/// disk.
pub fn recreate_as_new_voter(host: &Host, options: &QuorumOptions, reason: &str) -> DiskResult<VoterFiles> {
    let quarantined = quarantine_quorum_directory(&*host.disk, &options.directory)?;
    let quarantined =
        quarantined.map(|path| format!("; its former files are kept in {}", path.display())).unwrap_or_default();
    tracing::warn!("{reason}; this node has no vote until the quorum has admitted it again{quarantined}");
    create(host, &options.directory, options.voter.with_new_identity(host.random()))
}

/// Renames a quorum's folder to `<its name>.old.<n>`, unless it is missing or empty. Returns the new path.
pub fn quarantine_quorum_directory(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Option<PathBuf>> {
    let is_missing = |path: &Path| disk.list(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    if is_missing(directory) || disk.list(directory).is_ok_and(|names| names.is_empty()) {
        return Ok(None);
    }
    let mut candidates = (1..=u16::MAX).map(|number| directory.with_extension(format!("old.{number}")));
    let new_path =
        candidates.find(|path| is_missing(path)).ok_or(ErrorKind::AlreadyExists.into()).during("rename", directory)?;
    disk.rename(directory, &new_path).during("rename", directory)?;
    disk.fsync_parent(directory)?;
    Ok(Some(new_path))
}

/// Keeps other users out of the quorum's folder, since the metadata holds password hashes. Some file systems have no
/// permissions, so a failure is only logged.
pub(crate) fn keep_others_out(disk: &dyn Disk, directory: &Path) {
    if let Err(error) = disk.keep_others_out(directory).during("keep other users out of", directory) {
        tracing::warn!("{error}");
    }
}

fn create(host: &Host, directory: &Path, voter: VoterId) -> DiskResult<VoterFiles> {
    let path = directory.join(JOURNAL_FILE);
    let bytes = journal::encode_file(&[JournalOperation::Owner(voter)]);
    host.disk.create_dir_all(directory).during("create", directory)?;
    keep_others_out(&*host.disk, directory);
    host.disk.fsync_parent(directory)?;
    host.disk.replace(&path, &bytes)?;
    let journal = Journal::open(host.disk.clone(), &path, bytes.len() as u64)?;
    let content = JournalContent { owner: Some(voter), ..JournalContent::default() };
    Ok(VoterFiles { voter, journal, content, snapshot: MapSnapshot::default() })
}

/// Reads and checks the voter's files without changing them. Returns `None` if the voter has never stored anything.
fn read(disk: &(dyn Disk + 'static), options: &QuorumOptions, serials: &SerialMap) -> DiskResult<Option<IntactFiles>> {
    let directory = &options.directory;
    let path = directory.join(JOURNAL_FILE);
    match disk.open(&path, OpenMode::Existing) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) if matches!(error.kind(), ErrorKind::IsADirectory | ErrorKind::NotADirectory) => {
            return Err(DiskError::damaged(&path, error));
        }
        // After a failed fsync, the page cache can hold a frame that never reached the disk.
        opened => opened.and_then(|file| file.drop_cache()).during("read", &path)?,
    }
    let snapshot = MapSnapshot::read(disk, &directory.join(SNAPSHOT_FILE))?;
    let gone = || DiskError::damaged(&path, "this node has been in a cluster, and its quorum files are gone");
    let Some(bytes) = disk.read(&path, journal::MAX_FILE_BYTES)? else {
        return if options.has_been_in_cluster || snapshot.is_some() { Err(gone()) } else { Ok(None) };
    };
    let snapshot = snapshot.unwrap_or_default();
    let (content, journal_bytes) = JournalContent::parse(&bytes, &path)?;
    content.check_against_snapshot(snapshot.applied().index(), directory)?;
    if options.has_been_in_cluster && content.owner.is_none() && content.last_id().is_none() {
        return Err(gone());
    }
    let voter = content.owner.unwrap_or(options.voter);
    if voter.node != options.voter.node {
        return Err(DiskError::damaged(&path, format!("it is the journal of node {voter}")));
    }
    if serials.get(&voter).is_some_and(|&reached| content.serial < reached) {
        return Err(DiskError::damaged(
            &path,
            "it has rolled back: its end is damaged or missing, or it is an older copy",
        ));
    }
    // There is no serial to compare with, as in data format 1. But a last frame with just one wrong bit was not torn by
    // a crash, so it must not be truncated.
    if !serials.contains_key(&voter) && bytes.get(journal_bytes as usize..).and_then(bit_repair::unframe).is_some() {
        return Err(DiskError::damaged(&path, "a bit has flipped in its last frame"));
    }
    Ok(Some(IntactFiles { voter, content, journal_bytes, snapshot }))
}
