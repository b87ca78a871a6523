//! Tells how a broker last stopped, from the marker files that it left in a data directory.
//!
//! Startup removes the markers before it touches any log, and writes a new one only after it has registered with the
//! controller. A startup that dies in between therefore leaves no marker, so whatever its recovery truncated cannot go
//! unreported.

use std::path::Path;

use floodmark_host::{Disk, DiskResult, IoContext};
use floodmark_wire::BrokerEpoch;

/// Holds the broker's epoch. It is written after everything else is flushed.
const CLEAN_STOP_FILE: &str = "clean-stop";
/// Holds the broker's epoch and the [`page_cache_id`]. It is written after the registration.
const RUNNING_FILE: &str = "running";
/// Lists the node's other directories that have failed, and so may still hold markers that must not be trusted.
const OUTAGES_FILE: &str = "outages";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// How the broker's previous incarnation ended, and the broker epoch that it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastShutdown {
    pub epoch: BrokerEpoch,
    pub kind: ShutdownKind,
}

/// The ways in which a broker can stop, from the safest to the least safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownKind {
    /// Every log was flushed before the process ended.
    Clean,
    /// The process died with no failed fsync, and the directory has kept its page cache since.
    Killed,
    /// The machine has restarted, the directory has been mounted again, or the system cannot say.
    Rebooted,
}

impl LastShutdown {
    /// Reads the directory's markers. Returns `None` if there is no valid one.
    pub(crate) fn read(
        disk: &(dyn Disk + 'static),
        directory: &Path,
        boot_id: Option<&str>,
    ) -> DiskResult<Option<Self>> {
        let running = read_marker(disk, directory, RUNNING_FILE)?;
        let clean = read_marker(disk, directory, CLEAN_STOP_FILE)?;
        let parse = |epoch: &str, kind| Some(Self { epoch: BrokerEpoch(epoch.trim().parse().ok()?), kind });
        let clean = clean.and_then(|epoch| parse(&epoch, ShutdownKind::Clean));
        let unclean = running.as_ref().and_then(|running| {
            let (epoch, cache) = running.split_once(' ')?;
            let has_kept_cache = page_cache_id(disk, directory, boot_id).is_some_and(|id| id == cache.trim());
            parse(epoch, if has_kept_cache { ShutdownKind::Killed } else { ShutdownKind::Rebooted })
        });
        // If both markers have the same broker epoch, the clean stop came later, and `max_by_key` picks the last of
        // equals. A marker with a lower epoch is an old file that somebody has restored.
        Ok(unclean.into_iter().chain(clean).max_by_key(|shutdown| shutdown.epoch))
    }
}

fn read_marker(disk: &(dyn Disk + 'static), directory: &Path, name: &str) -> DiskResult<Option<String>> {
    let content = disk.read(&directory.join(name), MAX_FILE_BYTES)?;
    Ok(content.map(|content| String::from_utf8_lossy(&content).into_owned()))
}

/// Durably removes the directory's markers.
pub(crate) fn remove_markers(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    for name in [RUNNING_FILE, CLEAN_STOP_FILE] {
        if read_marker(disk, directory, name)?.is_some() {
            disk.remove_if_exists(&directory.join(name))?;
            disk.fsync_dir(directory).during_fsync(directory)?;
        }
    }
    Ok(())
}

/// An id that changes whenever the directory's page cache may have been lost. The boot id alone would not do: a file
/// system can fail and be mounted again, and in a container the boot id is the host's.
fn page_cache_id(disk: &dyn Disk, directory: &Path, boot_id: Option<&str>) -> Option<String> {
    Some(format!("{} {}", boot_id?, disk.mount_id(directory)?))
}

/// The broker epoch of the previous incarnation, if a marker in `directory` has it. This leaves the marker in place.
pub fn last_broker_epoch(disk: &(dyn Disk + 'static), directory: &Path) -> Option<BrokerEpoch> {
    [CLEAN_STOP_FILE, RUNNING_FILE].into_iter().find_map(|name| {
        read_marker(disk, directory, name).ok()??.split_whitespace().next()?.parse().ok().map(BrokerEpoch)
    })
}

pub(crate) fn mark_running(
    disk: &(dyn Disk + 'static),
    directory: &Path,
    epoch: BrokerEpoch,
    boot_id: Option<&str>,
) -> DiskResult<()> {
    let cache = page_cache_id(disk, directory, boot_id).unwrap_or_default();
    disk.replace(&directory.join(RUNNING_FILE), format!("{epoch} {cache}\n").as_bytes())
}

/// Saves the list of `failed` directories in `recording_directory`, which still works.
pub(crate) fn record_failed_directories(
    disk: &(dyn Disk + 'static),
    recording_directory: &Path,
    failed: &[&Path],
) -> DiskResult<()> {
    if failed.is_empty() {
        return disk.remove_if_exists(&recording_directory.join(OUTAGES_FILE));
    }
    let lines = String::from_iter(failed.iter().map(|path| format!("{}\n", path.display())));
    disk.replace(&recording_directory.join(OUTAGES_FILE), lines.as_bytes())
}

/// Whether `recording_directory` lists `directory` as failed, so that the markers in `directory` must not be trusted.
/// An unreadable list counts as empty.
pub(crate) fn is_recorded_as_failed(disk: &(dyn Disk + 'static), recording_directory: &Path, directory: &Path) -> bool {
    let lines = disk.read(&recording_directory.join(OUTAGES_FILE), MAX_FILE_BYTES).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&lines).lines().any(|line| Path::new(line) == directory)
}

pub(crate) fn unmark_running(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    disk.remove_if_exists(&directory.join(RUNNING_FILE))
}

pub(crate) fn mark_clean_stop(disk: &(dyn Disk + 'static), directory: &Path, epoch: BrokerEpoch) -> DiskResult<()> {
    disk.replace(&directory.join(CLEAN_STOP_FILE), format!("{epoch}\n").as_bytes())?;
    unmark_running(disk, directory)
}
