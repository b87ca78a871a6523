//! The list of a running broker's log directories, with which a startup notices that a folder has been separated from
//! its write-ahead log.
//!
//! After a power loss, a log's newest records may be only in its directory's write-ahead log. An operator who moves the
//! log's folder elsewhere, and starts without the old directory, would lose them without knowing.

use std::path::{Path, PathBuf};

use floodmark_host::{Disk, DiskError, DiskResult};
use floodmark_wire::BrokerEpoch;

use super::LogStore;
use super::previous_incarnation::PreviousIncarnation;
use crate::{LastShutdown, ShutdownKind, checksummed, epochs};

const FILE_NAME: &str = "log-dirs";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// One directory's copy of the list. A directory is recognized by its copy, and so may have any path at the next
/// startup.
pub(super) struct DirectoryList {
    epoch: BrokerEpoch,
    /// The index in `paths` of the directory that holds this copy.
    own_index: usize,
    paths: Vec<PathBuf>,
}

/// What a startup has found in place of a directory's copy of the list.
pub(super) enum StoredList {
    Intact(DirectoryList),
    Damaged,
    Missing,
}

impl StoredList {
    pub fn load(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Self> {
        let Some(file) = disk.read(&directory.join(FILE_NAME), MAX_FILE_BYTES)? else { return Ok(Self::Missing) };
        Ok(DirectoryList::decode(&file).map_or(Self::Damaged, Self::Intact))
    }

    fn if_intact(&self) -> Option<&DirectoryList> {
        if let Self::Intact(list) = self { Some(list) } else { None }
    }
}

impl DirectoryList {
    fn decode(file: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(checksummed::verify(file)?).ok()?.lines();
        let (epoch, own_index) = lines.next()?.split_once(' ')?;
        let paths = lines.map(PathBuf::from).collect();
        Some(Self { epoch: BrokerEpoch(epoch.parse().ok()?), own_index: own_index.parse().ok()?, paths })
    }

    fn encode(&self) -> Vec<u8> {
        let mut text = format!("{} {}\n", self.epoch, self.own_index);
        text.extend(self.paths.iter().map(|path| format!("{}\n", path.display())));
        checksummed::append_checksum(text.as_bytes())
    }
}

impl LogStore {
    /// Writes the list to every online directory, if there are several.
    pub(super) fn save_directory_lists(&self, epoch: BrokerEpoch) -> DiskResult<()> {
        let paths = Vec::from_iter(self.online_directories().map(|directory| directory.path.clone()));
        if paths.len() == 1 {
            return self.remove_directory_lists();
        }
        for (own_index, path) in paths.iter().enumerate() {
            let list = DirectoryList { epoch, own_index, paths: paths.clone() };
            match self.resources.disk.replace(&path.join(FILE_NAME), &list.encode()) {
                // A directory without its copy would seem to be missing.
                Err(error) if error.is_full() && !error.is_failed_fsync() => return self.remove_directory_lists(),
                saved => saved.or_else(|error| self.handle_directory_error(path, error))?,
            }
        }
        Ok(())
    }

    pub(super) fn remove_directory_lists(&self) -> DiskResult<()> {
        self.for_each_online_directory(|disk, path| disk.remove_if_exists(&path.join(FILE_NAME)))
    }

    /// Fails if, since a power loss, one directory may have gone missing and another has gained a partition's folder.
    pub(super) fn refuse_folders_without_their_wal(&self, all_previous: &[PreviousIncarnation<'_>]) -> DiskResult<()> {
        let has_damaged_list = all_previous.iter().any(|previous| {
            matches!(previous.directory_list, StoredList::Damaged) && previous.may_have_lost_page_cache()
        });
        let find_moved_folder = || all_previous.iter().find_map(|previous| self.find_moved_folder(previous));
        if has_damaged_list && let Some(folder) = find_moved_folder() {
            return Err(damaged_list_error(&folder));
        }
        if let Some(missing) = self.find_missing_directory(all_previous)
            && let Some(folder) = find_moved_folder()
        {
            return Err(missing_directory_error(&folder, missing));
        }
        Ok(())
    }

    /// The former path of a directory that was in use when the page cache was lost, and is now neither here nor known
    /// to have failed.
    fn find_missing_directory<'a>(&self, all_previous: &'a [PreviousIncarnation<'_>]) -> Option<&'a Path> {
        let lists = || all_previous.iter().filter_map(|previous| previous.directory_list.if_intact());
        let newest = lists().max_by_key(|list| list.epoch)?;
        // A directory that had failed keeps its list, however the broker went on and stopped without it.
        let is_superseded = |shutdown: LastShutdown| {
            shutdown.epoch > newest.epoch || (shutdown.epoch == newest.epoch && shutdown.kind != ShutdownKind::Rebooted)
        };
        if all_previous.iter().filter_map(|previous| previous.last_shutdown).any(is_superseded) {
            return None;
        }
        let is_present = |index| lists().any(|list| list.epoch == newest.epoch && list.own_index == index);
        let failed = self.failed_paths();
        let mut listed = newest.paths.iter().map(PathBuf::as_path).enumerate();
        listed.find(|&(index, path)| !is_present(index) && !failed.contains(&path)).map(|(_, path)| path)
    }

    /// A partition folder that has come from another directory. A log that was created here just before the power loss
    /// may be unknown too, but it has had no background flush, and so has no file of leader epochs.
    fn find_moved_folder(&self, previous: &PreviousIncarnation<'_>) -> Option<PathBuf> {
        let mut folders = previous.unknown_folders().map(|name| previous.directory.path.join(name));
        folders.find(|folder| self.resources.disk.file_id(&folder.join(epochs::FILE_NAME)).is_ok())
    }
}

fn damaged_list_error(moved_folder: &Path) -> DiskError {
    let problem = format!(
        "the broker did not stop cleanly, so the newest records of this partition may be only in the log directory that \
         it was moved from, which may be missing: the file {FILE_NAME} is damaged"
    );
    let advice = format!("put every former log directory in log.dirs, and remove the file {FILE_NAME} from each");
    DiskError::damaged(moved_folder, problem).with_advice(&advice)
}

fn missing_directory_error(moved_folder: &Path, missing_directory: &Path) -> DiskError {
    let problem = format!(
        "the broker did not stop cleanly, so the newest records of this partition may be only in the log directory that \
         was at {}, which is missing now",
        missing_directory.display()
    );
    let advice = format!(
        "start once with that directory mounted and in log.dirs, or if it is lost for good, remove the file \
         {FILE_NAME} from the other log directories"
    );
    DiskError::damaged(moved_folder, problem).with_advice(&advice)
}
