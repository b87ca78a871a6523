//! Works out which log a folder in a data directory holds.
//!
//! The folder's `partition.metadata` has no checksum. The checkpoints and the commit points also identify each log, and
//! they take precedence.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{PartitionId, TopicId};

use super::commit_points::{CommitPoint, name_checksum};
use super::{LogStore, StoreDirectory, StrayReason};
use crate::LogName;
use crate::checkpoint::Checkpoints;
use crate::folder::{TOPIC_ID_FILE, parse_topic_id, render_topic_id};

/// The bits that one character of a topic id encodes. An id that differs from a known one in at most this many bits is
/// taken to be a damaged copy of it, since two random ids differ in about 64.
const BITS_PER_CHARACTER: u32 = 6;

/// What an entry of a data directory turns out to be.
pub(super) enum FolderIdentity {
    Log(LogName),
    /// A partition folder that could not be identified, and has been quarantined.
    Stray,
    /// Anything that holds no records.
    NoLog,
}

/// The logs that a directory is known to have held.
pub(super) struct KnownLogs {
    /// The checksum of each log's topic name.
    name_checksums: BTreeMap<PartitionId, u32>,
    /// Each log's topic id, by the checksum of its topic name and its partition.
    topic_ids: BTreeMap<(u32, i32), TopicId>,
}

impl KnownLogs {
    pub fn new(checkpoints: &Checkpoints, commit_points: &[CommitPoint]) -> Self {
        let checkpointed = checkpoints.keys().map(|name| (name.id, name_checksum(&name.topic)));
        let committed = commit_points.iter().map(|point| (point.id, point.name_checksum));
        let all = Vec::from_iter(checkpointed.chain(committed));
        Self {
            topic_ids: all.iter().map(|&(id, checksum)| ((checksum, id.index), id.topic)).collect(),
            name_checksums: all.into_iter().collect(),
        }
    }

    pub fn contains(&self, id: PartitionId) -> bool {
        self.name_checksums.contains_key(&id)
    }

    /// Whether a known log has the folder `<topic>-<index>`.
    pub fn has_folder(&self, topic: &str, index: i32) -> bool {
        self.topic_ids.contains_key(&(name_checksum(topic), index))
    }

    /// Decides the topic id of the folder `<topic>-<index>`, whose `partition.metadata` says `claimed`.
    pub fn resolve_topic_id(&self, topic: &str, index: i32, claimed: Option<TopicId>) -> Result<TopicId, StrayReason> {
        let checksum = name_checksum(topic);
        let by_name = self.topic_ids.get(&(checksum, index)).copied();
        let Some(claimed) = claimed else { return by_name.ok_or(StrayReason::UnreadableTopicId) };
        match (self.name_checksums.get(&PartitionId::new(claimed, index)), by_name) {
            (Some(&known), _) if known == checksum => Ok(claimed),
            // Somebody has copied or renamed a log's folder.
            (Some(_), _) => Err(StrayReason::SecondCopy),
            (None, Some(known)) if (known.0 ^ claimed.0).count_ones() <= BITS_PER_CHARACTER => Ok(known),
            // If this were taken for the known log, another topic's records would be served, or deleted along with it.
            (None, Some(_)) => Err(StrayReason::UnreadableTopicId),
            (None, None) => Ok(claimed),
        }
    }
}

/// Splits a folder name of the form `<topic>-<partition>`.
pub fn parse_log_directory(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index: i32 = digits.parse().ok()?;
    (!topic.is_empty() && index.to_string() == digits).then_some((topic, index))
}

impl LogStore {
    /// Identifies one entry of a data directory. A partition folder that cannot be identified is quarantined as a
    /// stray.
    pub(super) fn identify_log(
        &self,
        directory: &StoreDirectory,
        entry: &str,
        known: &KnownLogs,
    ) -> DiskResult<FolderIdentity> {
        let Some((topic, index)) = parse_log_directory(entry) else { return Ok(FolderIdentity::NoLog) };
        let disk = &self.resources.disk;
        let folder = directory.path.join(entry);
        let file = folder.join(TOPIC_ID_FILE);
        let content = match disk.read(&file, 1 << 16) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(FolderIdentity::NoLog),
            content => content?,
        };
        let claimed = content.and_then(|content| parse_topic_id(&content));
        let reason = match known.resolve_topic_id(topic, index, claimed) {
            Ok(id) => {
                if claimed != Some(id) {
                    tracing::warn!("{} was missing or damaged, and is being rewritten", file.display());
                    match disk.replace(&file, render_topic_id(id).as_bytes()) {
                        // A full disk is tolerated, since the next startup will arrive at the same id.
                        Err(error) if error.is_full() && !error.is_failed_fsync() => {}
                        replaced => replaced?,
                    }
                }
                return Ok(FolderIdentity::Log(LogName { id: PartitionId::new(id, index), topic: topic.into() }));
            }
            Err(reason) => reason,
        };

        // A power failure before a log's first flush can leave its files empty. Such a folder holds nothing to keep.
        let names = disk.list(&folder).during("list", &folder)?;
        let is_blank = |name: &String| name == TOPIC_ID_FILE || self.file_size(&folder.join(name)) == Some(0);
        if claimed.is_none() && names.iter().all(is_blank) {
            disk.remove_dir_all(&folder).during("remove", &folder)?;
            return Ok(FolderIdentity::NoLog);
        }
        self.quarantine_folder(directory, &folder, claimed.map(|id| PartitionId::new(id, index)), reason)?;
        Ok(FolderIdentity::Stray)
    }
}
