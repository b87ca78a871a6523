//! Strays: log folders that the broker cannot account for. They are quarantined as `<n>.stray` and reported, never
//! deleted, and are restored if metadata that accounts for them comes back.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::{Properties, TopicConfig};
use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{Offset, PartitionId};

use super::{LogStore, StoreDirectory};
use crate::directory::create_folder;
use crate::{ExpectedLogState, Log, LogName, leave_wal, recover_log};

const SUFFIX: &str = ".stray";
/// A file inside the stray folder that says what the folder was, and why it was quarantined.
const STRAY_INFO_FILE: &str = "stray.properties";
/// The limit on the folders that [`LogStore::folder_size`] visits, since symbolic links can make a tree endless.
const MAX_MEASURED_FOLDERS: usize = 10_000;

/// A quarantined log folder.
#[derive(Clone, Debug)]
pub struct StrayLog {
    pub path: PathBuf,
    /// The name that the folder had. A folder that format 1 quarantined has neither this nor a reason.
    pub former_name: Option<String>,
    pub reason: Option<StrayReason>,
    id: Option<PartitionId>,
}

/// Why a log folder was quarantined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrayReason {
    /// The metadata neither has its topic nor says that it was deleted.
    UnknownTopic,
    /// The metadata has the topic, but does not put the partition on this broker. `restored_at` is the version at which
    /// that metadata was last restored from a backup.
    NotAssigned { restored_at: u64 },
    /// The same log is in another folder too, or this folder has been renamed.
    SecondCopy,
    /// The folder's topic id is missing or damaged, or is not that of the known log with this name.
    UnreadableTopicId,
    /// The folder is an unfinished copy from a directory move, and its original is gone, damaged or has lost records.
    UnfinishedMove,
    /// The folder holds no log, but the write-ahead log's records for logs whose own folders were missing.
    MissingFolders,
}

impl StrayReason {
    /// The reason as it is stored in `stray.properties`.
    fn render(self) -> String {
        match self {
            Self::UnknownTopic => "unknown-topic".to_owned(),
            Self::NotAssigned { restored_at } => format!("not-assigned-{restored_at}"),
            Self::SecondCopy => "second-copy".to_owned(),
            Self::UnreadableTopicId => "unreadable-topic-id".to_owned(),
            Self::UnfinishedMove => "unfinished-move".to_owned(),
            Self::MissingFolders => "missing-folders".to_owned(),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(version) = text.strip_prefix("not-assigned-") {
            return Some(Self::NotAssigned { restored_at: version.parse().ok()? });
        }
        let plain =
            [Self::UnknownTopic, Self::SecondCopy, Self::UnreadableTopicId, Self::UnfinishedMove, Self::MissingFolders];
        plain.into_iter().find(|reason| reason.render() == text)
    }

    /// The reason as a clause for operators, to follow the word "because".
    pub fn explain(self) -> &'static str {
        match self {
            Self::UnknownTopic => "the metadata has no record of its topic, nor of the topic's deletion",
            Self::NotAssigned { .. } => "the metadata neither puts it on this broker nor shows that it was moved away",
            Self::SecondCopy => "it is a second copy of a log, or the only one in a folder that was renamed",
            Self::UnreadableTopicId => "nothing says which topic it belongs to",
            Self::UnfinishedMove => "it is part of a copy of a log that has since lost records",
            Self::MissingFolders => "the folders of its partitions were missing or incomplete after a power loss",
        }
    }
}

impl StrayLog {
    /// Whether this stray may become the log of partition `id` again, now that metadata which was last restored at
    /// `restored_at` puts that partition on this broker.
    ///
    /// It may only if the metadata that it was written under has come back. A mere reassignment is not enough: the
    /// partition may have continued without these records, which would then be truncated.
    fn can_be_restored_as(&self, id: PartitionId, restored_at: u64) -> bool {
        self.id == Some(id)
            && match self.reason {
                Some(StrayReason::UnknownTopic) => true,
                Some(StrayReason::NotAssigned { restored_at: quarantined_under }) => quarantined_under != restored_at,
                _ => false,
            }
    }
}

pub(super) fn is_stray_name(name: &str) -> bool {
    name.strip_suffix(SUFFIX).is_some_and(|number| number.parse::<u64>().is_ok())
}

impl LogStore {
    /// Takes a log out of use, and keeps its folder as a stray. This leaves `log` empty.
    pub fn quarantine_log(&self, log: &mut Log, reason: StrayReason) -> DiskResult<()> {
        let directory = self.directory_of(log);
        if !directory.has_failed() {
            leave_wal(log).or_else(|error| self.handle_directory_error(&directory.path, error))?;
        }
        log.detach_from_files();
        if directory.has_failed() {
            return Ok(());
        }
        directory.unregister_log(&log.name);
        self.quarantine_folder(directory, &log.folder.path, Some(log.name.id), reason)
    }

    pub(super) fn quarantine_folder(
        &self,
        directory: &StoreDirectory,
        folder: &Path,
        id: Option<PartitionId>,
        reason: StrayReason,
    ) -> DiskResult<()> {
        let former_name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let path = match self.rename_as_stray(directory, folder, &former_name, id, reason) {
            Ok(path) => path,
            Err(error) => return self.handle_directory_error(&directory.path, error),
        };
        tracing::warn!("{} was quarantined as {}, because {}", folder.display(), path.display(), reason.explain());
        directory.state.lock().strays.push(StrayLog { path, former_name: Some(former_name), reason: Some(reason), id });
        Ok(())
    }

    /// Writes `stray.properties` into the folder, and renames the folder to the first unused `<n>.stray`.
    fn rename_as_stray(
        &self,
        directory: &StoreDirectory,
        folder: &Path,
        former_name: &str,
        id: Option<PartitionId>,
        reason: StrayReason,
    ) -> DiskResult<PathBuf> {
        let disk = &self.resources.disk;
        self.write_stray_info(folder, former_name, id, reason)?;
        let path = self.unused_stray_path(directory)?;
        disk.rename(folder, &path).during("rename", folder)?;
        disk.fsync_parent(&path)?;
        Ok(path)
    }

    /// Creates a stray folder with the given `files`, each a name and its content. `former_name` says where they came
    /// from. [`Self::load_stray`] has yet to add it to the directory's list.
    pub(super) fn create_stray(
        &self,
        directory: &StoreDirectory,
        former_name: &str,
        reason: StrayReason,
        files: &[(&str, &[u8])],
    ) -> DiskResult<PathBuf> {
        let disk = &*self.resources.disk;
        let path = self.unused_stray_path(directory)?;
        create_folder(disk, &path)?;
        let filled = files.iter().try_for_each(|(name, content)| disk.replace(&path.join(name), content));
        if filled.is_err() {
            disk.remove_dir_all(&path).during("remove", &path)?;
        }
        filled?;
        self.write_stray_info(&path, former_name, None, reason)?;
        disk.fsync_parent(&path)?;
        Ok(path)
    }

    fn write_stray_info(
        &self,
        folder: &Path,
        former_name: &str,
        id: Option<PartitionId>,
        reason: StrayReason,
    ) -> DiskResult<()> {
        let mut info = Properties::default();
        info.set("folder", former_name, STRAY_INFO_FILE);
        info.set("reason", &reason.render(), STRAY_INFO_FILE);
        if let Some(id) = id {
            info.set("topic.id", &id.topic.to_string(), STRAY_INFO_FILE);
            info.set("partition", &id.index.to_string(), STRAY_INFO_FILE);
        }
        match self.resources.disk.replace(&folder.join(STRAY_INFO_FILE), info.to_file_text().as_bytes()) {
            // A full disk is tolerated. The folder is still quarantined and reported, only without its details.
            Err(error) if error.is_full() && !error.is_failed_fsync() => Ok(()),
            written => written,
        }
    }

    fn unused_stray_path(&self, directory: &StoreDirectory) -> DiskResult<PathBuf> {
        let existing_names = self.resources.disk.list(&directory.path).during("list", &directory.path)?;
        let unused_name =
            (0..).map(|number| format!("{number}{SUFFIX}")).find(|name| existing_names.binary_search(name).is_err());
        Ok(directory.path.join(unused_name.unwrap_or_default()))
    }

    /// Adds `entry` to the directory's list of strays, if it is one.
    pub(super) fn load_stray(&self, directory: &StoreDirectory, entry: &str) -> DiskResult<()> {
        if !is_stray_name(entry) {
            return Ok(());
        }
        let path = directory.path.join(entry);
        let content = match self.resources.disk.read(&path.join(STRAY_INFO_FILE), 1 << 16) {
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => return Ok(()),
            content => content?.unwrap_or_default(),
        };
        // A stray whose details are unreadable is still reported.
        let info = Properties::parse(&content, STRAY_INFO_FILE).unwrap_or_default();
        let id = || Some(PartitionId::new(info.get("topic.id")?.parse().ok()?, info.get("partition")?.parse().ok()?));
        let reason = info.get("reason").and_then(StrayReason::parse);
        let stray = StrayLog { path, former_name: info.get("folder").map(str::to_owned), reason, id: id() };
        directory.state.lock().strays.push(stray);
        Ok(())
    }

    pub fn strays(&self) -> Vec<StrayLog> {
        self.online_directories().flat_map(|directory| directory.state.lock().strays.clone()).collect()
    }

    /// The total size of the files in a folder and its subfolders, or `None` if it cannot be listed. Blocks on the
    /// disk.
    pub fn folder_size(&self, path: &Path) -> Option<u64> {
        let list = |folder: &Path| {
            let names = self.resources.disk.list(folder).ok()?;
            Some(Vec::from_iter(names.iter().map(|name| folder.join(name))))
        };
        let mut entries = VecDeque::from(list(path)?);
        let mut size = 0;
        let mut folders = 0;
        while let Some(entry) = entries.pop_front() {
            match self.file_size(&entry) {
                Some(bytes) => size += bytes,
                None if folders < MAX_MEASURED_FOLDERS => {
                    folders += 1;
                    entries.extend(list(&entry).unwrap_or_default());
                }
                None => {}
            }
        }
        Some(size)
    }

    /// The size of a file, or `None` if it cannot be opened. Blocks on the disk.
    pub fn file_size(&self, path: &Path) -> Option<u64> {
        self.resources.disk.open(path, floodmark_host::OpenMode::Existing).ok()?.size().ok()
    }

    /// Whether [`Self::restore_stray`] would find a stray, under metadata that was last restored at `restored_at`.
    pub fn has_restorable_stray(&self, id: PartitionId, restored_at: u64) -> bool {
        self.online_directories().any(|directory| {
            directory.state.lock().strays.iter().any(|stray| stray.can_be_restored_as(id, restored_at))
        })
    }

    /// Makes a stray the log of partition `name` again, if there is one that qualifies. Blocks on the disk.
    pub fn restore_stray(
        &self,
        name: LogName,
        restored_at: u64,
        config: Arc<TopicConfig>,
        now_ms: i64,
    ) -> DiskResult<Option<Log>> {
        let found = self.online_directories().find_map(|directory| {
            let strays = &mut directory.state.lock().strays;
            let index = strays.iter().rposition(|stray| stray.can_be_restored_as(name.id, restored_at))?;
            Some((directory, strays.remove(index)))
        });
        let Some((directory, stray)) = found else { return Ok(None) };
        let disk = &self.resources.disk;
        let mut log = self.new_log(directory, name, config);
        match disk.rename(&stray.path, &log.folder.path).during("rename", &stray.path) {
            // An operator has removed the folder.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            renamed => renamed?,
        }
        disk.fsync_parent(&log.folder.path)?;
        disk.remove_if_exists(&log.folder.file(STRAY_INFO_FILE))?;
        recover_log(&mut log, ExpectedLogState::from(Offset(0)), now_ms)?;
        directory.state.lock().log_count += 1;
        tracing::info!("{} is back in use, from {}", log.name, stray.path.display());
        Ok(Some(log))
    }
}
