//! Refuses a startup that would leave acknowledged records behind in a directory that is no longer in `log.dirs`.
//!
//! After a power loss, a log's newest records may be only in its directory's write-ahead log. An operator who moves the
//! log's folder elsewhere, and drops the directory from `log.dirs`, would lose them without knowing.

use std::path::Path;

use floodmark_host::{DiskError, DiskResult};

use super::LogStore;
use super::previous_incarnation::PreviousIncarnation;
use crate::last_shutdown::{RUNNING_FILE, ShutdownKind};

/// Fails if, since a power loss, a directory has been dropped and another has gained a partition's folder.
pub(super) fn refuse_dropped_directory(store: &LogStore, all_previous: &[PreviousIncarnation<'_>]) -> DiskResult<()> {
    for previous in all_previous {
        if previous.last_shutdown.is_some_and(|shutdown| shutdown.kind == ShutdownKind::Rebooted)
            && let Some(dropped) = find_dropped_directory(store, previous, all_previous)
            && let Some(folder) = previous.unknown_folders().next()
        {
            let path = &previous.directory.path;
            let problem = format!(
                "the broker did not stop cleanly, so the newest records of this partition may be only in {}, which is \
                 no longer in log.dirs",
                dropped.display()
            );
            let advice = format!(
                "start once with that directory in log.dirs, or if it is lost for good, remove {}",
                path.join(RUNNING_FILE).display()
            );
            return Err(DiskError::damaged(&path.join(folder), problem).with_advice(&advice));
        }
    }
    Ok(())
}

/// A directory that was in use beside that of `previous`, and is now neither at its old path nor at a new one.
fn find_dropped_directory<'a>(
    store: &LogStore,
    previous: &'a PreviousIncarnation<'_>,
    all_previous: &[PreviousIncarnation<'_>],
) -> Option<&'a Path> {
    let in_use = &previous.directories_in_use;
    let has_new_path = |other: &&PreviousIncarnation<'_>| {
        other.directories_in_use == *in_use && !in_use.contains(&other.directory.path)
    };
    let new_path_count = all_previous.iter().filter(has_new_path).count();
    let mut vacated = in_use.iter().filter(|path| store.directories.iter().all(|directory| directory.path != **path));
    vacated.nth(new_path_count).map(Path::new)
}
