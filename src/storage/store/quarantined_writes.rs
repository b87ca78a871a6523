//! Keeps the write-ahead log's writes for folders that were missing after a power loss, and replays them at the first
//! startup that finds those folders again.

use std::io::ErrorKind;
use std::path::Path;

use floodmark_host::{Disk, DiskResult, IoContext};
use floodmark_wire::Offset;

use super::strays::is_stray_name;
use super::wal_replay::{ReplayOutcome, WalReplay};
use super::{StoreDirectory, StrayReason};
use crate::WalContents;
use crate::checkpoint::MAX_FILE_BYTES;
use crate::wal::{LogWrites, encode_file};

/// The file in a stray folder that holds the writes.
const WRITES_FILE: &str = "writes.wal";
/// An empty file in the stray folder, which stays until the broker has registered. Until then the directory's
/// checkpoints still list the missing logs, and none of them can have been fetched anew.
const UNREGISTERED_FILE: &str = "unregistered";

/// Keeps those of the writes that may be the only copy of acknowledged records.
pub(super) fn quarantine_writes(replay: &WalReplay<'_>, mut logs: Vec<&LogWrites>) -> DiskResult<()> {
    let previous = replay.previous;
    let deleted = previous.deleted_logs();
    logs.retain(|(name, _)| previous.expected_state(name).flushed_end > Offset(0) && !deleted.contains(&name.id));
    let Some((first_name, _)) = logs.first().filter(|_| previous.may_have_lost_page_cache()) else { return Ok(()) };
    let files = [(UNREGISTERED_FILE, &[][..]), (WRITES_FILE, &encode_file(&logs))];
    let path =
        replay.store.create_stray(previous.directory, "the write-ahead log", StrayReason::MissingFolders, &files)?;
    tracing::warn!(
        "the folders of {} logs, such as {first_name}, are missing or incomplete; their newest records are kept in {}, \
         and are restored if the folders are put back, unless this broker has used those logs without them",
        logs.len(),
        path.display()
    );
    Ok(())
}

/// Replays the writes that earlier startups have quarantined, for the logs whose folders are back.
pub(super) fn restore_quarantined_writes(replay: &WalReplay<'_>) -> DiskResult<()> {
    let mut strays = replay.previous.entries.iter().filter(|entry| is_stray_name(entry));
    strays.try_for_each(|entry| restore_from(replay, &replay.previous.directory.path.join(entry)))
}

fn restore_from(replay: &WalReplay<'_>, stray: &Path) -> DiskResult<()> {
    let disk = replay.disk();
    let path = stray.join(WRITES_FILE);
    let file = match disk.read(&path, MAX_FILE_BYTES) {
        Ok(Some(file)) => file,
        Ok(None) => return Ok(()),
        // The stray is still reported, and an unreadable one must not stop the broker.
        Err(error) if error.kind() == ErrorKind::NotADirectory || error.is_damage() => return Ok(()),
        Err(error) => return Err(error),
    };
    let mut contents = WalContents::default();
    contents.add_file(&file);
    let has_registered = disk.read(&stray.join(UNREGISTERED_FILE), 1 << 16)?.is_none();
    let mut remaining = Vec::new();
    for log @ (name, _) in contents.logs.values() {
        // The folder of a log that was fetched anew has nothing to do with these writes.
        let is_fetched_anew = has_registered && replay.all_previous.iter().any(|previous| previous.has_used(name.id));
        if !is_fetched_anew && replay.replay_where_placed(log, |_| true)? == ReplayOutcome::Replayed {
            tracing::info!("the newest records of {name} were restored from {}", path.display());
        } else {
            remaining.push(log);
        }
    }
    if remaining.len() == contents.logs.len() {
        return Ok(());
    }
    if remaining.is_empty() && !contents.is_damaged {
        return disk.remove_dir_all(stray).during("remove", stray);
    }
    match disk.replace(&path, &encode_file(&remaining)) {
        // The writes that stay in the file are not replayed again once their logs are in use.
        Err(error) if error.is_full() && !error.is_failed_fsync() => Ok(()),
        replaced => replaced,
    }
}

/// Call this once the directory's checkpoints and commit points have been replaced, and before any log is written to.
pub(super) fn mark_registered(disk: &(dyn Disk + 'static), directory: &StoreDirectory) -> DiskResult<()> {
    let strays = directory.state.lock().strays.clone();
    for stray in strays {
        let path = stray.path.join(UNREGISTERED_FILE);
        if disk.file_id(&path).is_ok() {
            disk.remove_if_exists(&path)?;
            disk.fsync_parent(&path)?;
        }
    }
    Ok(())
}
