//! How a broker's last life ended, from the marker that it left in a data directory.
//!
//! Markers are removed before any log is touched. So a start that ends before its registration leaves none, and
//! whatever its recovery cut cannot go unreported.

use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::BrokerEpoch;

/// Holds the broker's epoch. It is written after everything else is synced.
const CLEAN_STOP_FILE: &str = "clean-stop";
/// Holds the broker's epoch and the [`page_cache_id`]. It is written after the registration.
const RUNNING_FILE: &str = "running";
/// Names the other directories that have failed with their markers in place.
const OUTAGES_FILE: &str = "outages";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastShutdown {
    pub epoch: BrokerEpoch,
    pub kind: ShutdownKind,
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownKind {
    Clean,
    /// The process died with no failed sync, and the directory has kept its page cache since.
    Killed,
    /// The machine has restarted, the directory has been mounted again, or the system cannot say.
    Rebooted,
}

impl LastShutdown {
    pub(crate) fn read_and_remove_markers(
        disk: &(dyn Disk + 'static),
        directory: &Path,
        boot_id: Option<&str>,
    ) -> DiskResult<Option<Self>> {
        let take = |name| -> DiskResult<Option<String>> {
            let path = directory.join(name);
            let Some(content) = disk.read(&path, 1 << 16)? else { return Ok(None) };
            disk.remove_if_exists(&path)?;
            disk.fsync_parent(&path)?;
            Ok(Some(String::from_utf8_lossy(&content).into_owned()))
        };
        let (running, clean) = (take(RUNNING_FILE)?, take(CLEAN_STOP_FILE)?);
        let life = |epoch: &str, ending| Some(Self { epoch: BrokerEpoch(epoch.trim().parse().ok()?), kind: ending });
        let clean = clean.and_then(|epoch| life(&epoch, ShutdownKind::Clean));
        let unclean = running.as_ref().and_then(|running| {
            let (epoch, cache) = running.split_once(' ')?;
            let has_kept_cache = page_cache_id(disk, directory, boot_id).is_some_and(|id| id == cache.trim());
            life(epoch, if has_kept_cache { ShutdownKind::Killed } else { ShutdownKind::Rebooted })
        });
        // Of two markers of one life, the clean stop is the later. One of an earlier life has been put back.
        Ok(unclean.into_iter().chain(clean).max_by_key(|life| life.epoch))
    }
}

/// Changes whenever the directory's page cache may have been lost. The boot id alone would not: a file system can fail
/// and be mounted again, and in a container the boot id is the host's.
fn page_cache_id(disk: &dyn Disk, directory: &Path, boot_id: Option<&str>) -> Option<String> {
    Some(format!("{} {}", boot_id?, disk.mount_id(directory)?))
}

/// The epoch of the broker's last life, if a marker in `directory` says it. The marker stays.
pub fn last_broker_epoch(disk: &(dyn Disk + 'static), directory: &Path) -> Option<BrokerEpoch> {
    [CLEAN_STOP_FILE, RUNNING_FILE].into_iter().find_map(|name| {
        let content = disk.read(&directory.join(name), 1 << 16).ok()??;
        String::from_utf8_lossy(&content).split_whitespace().next()?.parse().ok().map(BrokerEpoch)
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

pub(crate) fn record_failed_directories(
    disk: &(dyn Disk + 'static),
    witness: &Path,
    failed: &[&Path],
) -> DiskResult<()> {
    if failed.is_empty() {
        return disk.remove_if_exists(&witness.join(OUTAGES_FILE));
    }
    let lines = String::from_iter(failed.iter().map(|path| format!("{}\n", path.display())));
    disk.replace(&witness.join(OUTAGES_FILE), lines.as_bytes())
}

/// Whether the directory `witness` says that the marker in `directory` is not to be believed.
pub(crate) fn is_recorded_as_failed(disk: &(dyn Disk + 'static), witness: &Path, directory: &Path) -> bool {
    let lines = disk.read(&witness.join(OUTAGES_FILE), 1 << 20).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&lines).lines().any(|line| Path::new(line) == directory)
}

pub(crate) fn unmark_running(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    disk.remove_if_exists(&directory.join(RUNNING_FILE))
}

pub(crate) fn mark_clean_stop(disk: &(dyn Disk + 'static), directory: &Path, epoch: BrokerEpoch) -> DiskResult<()> {
    disk.replace(&directory.join(CLEAN_STOP_FILE), format!("{epoch}\n").as_bytes())?;
    unmark_running(disk, directory)
}
