//! Folders of logs that the broker cannot explain. They are kept, reported, and taken back if the explanation returns.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_config::{Properties, TopicConfig};
use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{Offset, PartitionId};

use super::{LogStore, StoreDirectory};
use crate::{ExpectedLogState, Log, LogName};

const SUFFIX: &str = ".stray";
/// Says inside the folder what it was, and why it was set aside.
const STRAY_INFO_FILE: &str = "stray.properties";
/// Symbolic links can make a tree endless.
const MAX_MEASURED_FOLDERS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct StrayLog {
    pub path: PathBuf,
    /// The name that the folder had. A folder that format 1 set aside has neither this nor a reason.
    pub former_name: Option<String>,
    pub reason: Option<StrayReason>,
    id: Option<PartitionId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrayReason {
    /// The metadata neither has its topic nor says that it was deleted.
    UnknownTopic,
    /// The metadata, last restored at this version, has the topic and does not put the partition on this broker.
    NotAssigned {
        restored_at: u64,
    },
    SecondCopy,
    UnreadableTopicId,
    /// A copy that was on its way between two directories, and whose original has lost records.
    UnfinishedMove,
}

impl StrayReason {
    fn render(self) -> String {
        match self {
            Self::UnknownTopic => "unknown-topic".to_owned(),
            Self::NotAssigned { restored_at } => format!("not-assigned-{restored_at}"),
            Self::SecondCopy => "second-copy".to_owned(),
            Self::UnreadableTopicId => "unreadable-topic-id".to_owned(),
            Self::UnfinishedMove => "unfinished-move".to_owned(),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(version) = text.strip_prefix("not-assigned-") {
            return Some(Self::NotAssigned { restored_at: version.parse().ok()? });
        }
        let plain = [Self::UnknownTopic, Self::SecondCopy, Self::UnreadableTopicId, Self::UnfinishedMove];
        plain.into_iter().find(|reason| reason.render() == text)
    }

    /// Completes "it is kept because …".
    pub fn explain(self) -> &'static str {
        match self {
            Self::UnknownTopic => "the metadata has no record of its topic, nor of the topic's deletion",
            Self::NotAssigned { .. } => "the metadata neither puts it on this broker nor shows that it was moved away",
            Self::SecondCopy => "it is a second copy of a log, or the only one in a folder that was renamed",
            Self::UnreadableTopicId => "nothing says which topic it belongs to",
            Self::UnfinishedMove => "it is part of a copy of a log that has since lost records",
        }
    }
}

impl StrayLog {
    /// Whether metadata that puts its partition on this broker again is the metadata that the log was written under.
    /// A mere reassignment is not: the partition may have gone on without these records, which would then be cut.
    fn can_be_restored_as(&self, id: PartitionId, restored_at: u64) -> bool {
        self.id == Some(id)
            && match self.reason {
                Some(StrayReason::UnknownTopic) => true,
                Some(StrayReason::NotAssigned { restored_at: then }) => then != restored_at,
                _ => false,
            }
    }
}

impl LogStore {
    /// Takes a log out of use and keeps its files. It leaves the log empty.
    pub fn quarantine_log(&self, log: &mut Log, reason: StrayReason) -> DiskResult<()> {
        let directory = self.directory_of(log);
        log.detach_from_files();
        if directory.has_failed() {
            return Ok(());
        }
        directory.unregister_log(&log.name);
        self.quarantine_folder(directory, &log.directory, Some(log.name.id), reason)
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
        tracing::warn!("{} is kept in {}, because {}", folder.display(), path.display(), reason.explain());
        directory.state.lock().strays.push(StrayLog { path, former_name: Some(former_name), reason: Some(reason), id });
        Ok(())
    }

    fn rename_as_stray(
        &self,
        directory: &StoreDirectory,
        folder: &Path,
        former_name: &str,
        id: Option<PartitionId>,
        reason: StrayReason,
    ) -> DiskResult<PathBuf> {
        let disk = &self.resources.disk;
        let mut note = Properties::default();
        note.set("folder", former_name, STRAY_INFO_FILE);
        note.set("reason", &reason.render(), STRAY_INFO_FILE);
        if let Some(id) = id {
            note.set("topic.id", &id.topic.to_string(), STRAY_INFO_FILE);
            note.set("partition", &id.index.to_string(), STRAY_INFO_FILE);
        }
        match disk.replace(&folder.join(STRAY_INFO_FILE), note.to_file_text().as_bytes()) {
            // Without its note the folder is still kept and reported.
            Err(error) if error.is_full() && !error.is_failed_fsync() => {}
            noted => noted?,
        }
        let taken = disk.list(&directory.path).during("list", &directory.path)?;
        let free = (0..).map(|number| format!("{number}{SUFFIX}")).find(|name| taken.binary_search(name).is_err());
        let path = directory.path.join(free.unwrap_or_default());
        disk.rename(folder, &path).during("rename", folder)?;
        disk.fsync_parent(&path)?;
        Ok(path)
    }

    /// Takes note of an entry of a data directory, if it is a stray.
    pub(super) fn load_stray(&self, directory: &StoreDirectory, entry: &str) -> DiskResult<()> {
        if entry.strip_suffix(SUFFIX).is_none_or(|number| number.parse::<u64>().is_err()) {
            return Ok(());
        }
        let path = directory.path.join(entry);
        let content = match self.resources.disk.read(&path.join(STRAY_INFO_FILE), 1 << 16) {
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => return Ok(()),
            content => content?.unwrap_or_default(),
        };
        let note = Properties::parse(&content, STRAY_INFO_FILE).unwrap_or_default();
        let id = || Some(PartitionId::new(note.get("topic.id")?.parse().ok()?, note.get("partition")?.parse().ok()?));
        let reason = note.get("reason").and_then(StrayReason::parse);
        let stray = StrayLog { path, former_name: note.get("folder").map(str::to_owned), reason, id: id() };
        directory.state.lock().strays.push(stray);
        Ok(())
    }

    pub fn strays(&self) -> Vec<StrayLog> {
        self.online_directories().flat_map(|directory| directory.state.lock().strays.clone()).collect()
    }

    /// The size of the files in a folder and its subfolders, or `None` if there is no such folder. Blocks.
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

    /// `None` if there is no such file, or it cannot be opened. Blocks.
    pub fn file_size(&self, path: &Path) -> Option<u64> {
        self.resources.disk.open(path, floodmark_host::OpenMode::Existing).ok()?.size().ok()
    }

    /// Whether [`Self::take_back`] would find anything, under metadata that was last restored at `restored_at`.
    pub fn has_restorable_stray(&self, id: PartitionId, restored_at: u64) -> bool {
        self.online_directories().any(|directory| {
            directory.state.lock().strays.iter().any(|stray| stray.can_be_restored_as(id, restored_at))
        })
    }

    /// Makes a stray the log of its partition again, if there is one. Blocks.
    pub fn restore_stray(
        &self,
        name: LogName,
        restored_at: u64,
        config: Arc<TopicConfig>,
        now_ms: i64,
    ) -> DiskResult<Option<Log>> {
        let found = self.online_directories().find_map(|directory| {
            let strays = &mut directory.state.lock().strays;
            let at = strays.iter().rposition(|stray| stray.can_be_restored_as(name.id, restored_at))?;
            Some((directory, strays.remove(at)))
        });
        let Some((directory, stray)) = found else { return Ok(None) };
        let disk = &self.resources.disk;
        let mut log = Log::new(&self.resources, &directory.path, name, config);
        match disk.rename(&stray.path, &log.directory).during("rename", &stray.path) {
            // An operator has removed it.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            renamed => renamed?,
        }
        disk.fsync_parent(&log.directory)?;
        disk.remove_if_exists(&log.directory.join(STRAY_INFO_FILE))?;
        log.recover(ExpectedLogState::from(Offset(0)), now_ms)?;
        directory.state.lock().log_count += 1;
        tracing::info!("{} is back in use, from {}", log.name, stray.path.display());
        Ok(Some(log))
    }
}
