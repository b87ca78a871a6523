//! Which log a folder of a data directory holds.
//!
//! Its `partition.metadata` has no checksum. So the checkpoints and the commit points, which name each log too, have
//! the last word.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use floodmark_host::{DiskResult, IoContext};
use floodmark_wire::{PartitionId, TopicId};

use super::commit_points::{CommitPoint, name_checksum};
use super::{LogStore, StoreDirectory, StrayReason};
use crate::checkpoint::Checkpoints;
use crate::log::TOPIC_ID_FILE;
use crate::{Log, LogName};

/// One character of an id's text stands for this many bits. Two random ids differ in about 64.
const BITS_PER_CHARACTER: u32 = 6;

/// What an entry of a data directory turns out to be.
pub(super) enum FolderIdentity {
    Log(LogName),
    /// A partition's folder that nothing explains. It has been set aside.
    Stray,
    /// Anything that holds no records.
    NoLog,
}

/// The logs that a directory is known to have held.
pub(super) struct KnownLogs {
    name_checksums: BTreeMap<PartitionId, u32>,
    /// By the checksum of the topic's name, and the partition.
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

    /// The id of the topic in the folder for `topic` and `index`, whose file says `claimed`.
    fn resolve_topic_id(&self, topic: &str, index: i32, claimed: Option<TopicId>) -> Result<TopicId, StrayReason> {
        let checksum = name_checksum(topic);
        let by_name = self.topic_ids.get(&(checksum, index)).copied();
        let Some(claimed) = claimed else { return by_name.ok_or(StrayReason::UnreadableTopicId) };
        match (self.name_checksums.get(&PartitionId::new(claimed, index)), by_name) {
            (Some(&known), _) if known == checksum => Ok(claimed),
            // Somebody has copied or renamed a log's folder.
            (Some(_), _) => Err(StrayReason::SecondCopy),
            (None, Some(known)) if (known.0 ^ claimed.0).count_ones() <= BITS_PER_CHARACTER => Ok(known),
            // Taken for the known log, another topic's records would be served, or deleted with that one.
            (None, Some(_)) => Err(StrayReason::UnreadableTopicId),
            (None, None) => Ok(claimed),
        }
    }
}

/// The topic and the partition that a directory's name stands for.
pub fn parse_log_directory(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index: i32 = digits.parse().ok()?;
    (!topic.is_empty() && index.to_string() == digits).then_some((topic, index))
}

impl LogStore {
    /// Which log an entry of a data directory is, if any. A folder that cannot be told is kept as a stray.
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
        let claimed = content.and_then(|content| Log::parse_topic_id(&content));
        let reason = match known.resolve_topic_id(topic, index, claimed) {
            Ok(id) => {
                if claimed != Some(id) {
                    tracing::warn!("{} was missing or damaged, and is written anew", file.display());
                    match disk.replace(&file, Log::render_topic_id(id).as_bytes()) {
                        // The next start comes to the same id.
                        Err(error) if error.is_full() && !error.is_failed_fsync() => {}
                        replaced => replaced?,
                    }
                }
                return Ok(FolderIdentity::Log(LogName { id: PartitionId::new(id, index), topic: topic.into() }));
            }
            Err(reason) => reason,
        };

        // A power cut before a log's first sync leaves its files, and nothing in them.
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
