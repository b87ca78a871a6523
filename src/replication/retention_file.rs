//! The file in each log directory that notes the settings by which the broker deletes records.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_config::table::{
    CLEANUP_POLICY, DELETE_RETENTION_MS, MIN_COMPACTION_LAG_MS, RETENTION_BYTES, RETENTION_MS,
};
use floodmark_config::{ConfigSources, ConfigValues, Overridable, Overrides};
use floodmark_host::{Disk, DiskResult};
use floodmark_metadata::{MetadataImage, MetadataPosition, OverridesOwner};
use floodmark_storage::checksummed;
use floodmark_wire::{NodeId, TopicId, native};
use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "retention-settings";
/// Above the limit of the metadata as a whole.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A larger value of each of these keeps more records, and -1 keeps all.
pub const RETENTION_LIMITS: [&Overridable; 4] =
    [&RETENTION_MS, &RETENTION_BYTES, &MIN_COMPACTION_LAG_MS, &DELETE_RETENTION_MS];

/// The overrides of [`LIMITS`] and of `cleanup.policy`. It is stored, so it never changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionSettings {
    cluster: Overrides,
    broker: Overrides,
    /// Only the topics that override any.
    topics: BTreeMap<TopicId, Overrides>,
}

/// It is stored, so it never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionFile {
    /// The metadata in which the broker first saw these settings.
    pub since: MetadataPosition,
    pub settings: RetentionSettings,
}

impl RetentionSettings {
    /// Returns whether anything has changed.
    pub fn update_defaults(&mut self, image: &MetadataImage, broker: NodeId) -> bool {
        let cluster = retention_overrides(&image.settings.overrides);
        let broker = retention_overrides(image.overrides(&OverridesOwner::Broker(broker)));
        let has_changed = cluster != self.cluster || broker != self.broker;
        self.cluster = cluster;
        self.broker = broker;
        has_changed
    }

    /// Returns whether anything has changed.
    pub fn update_topic(&mut self, image: &MetadataImage, id: TopicId) -> bool {
        let overrides = image.topic(id).map(|topic| retention_overrides(&topic.overrides));
        match overrides.filter(|overrides| !overrides.is_empty()) {
            Some(overrides) => self.topics.insert(id, overrides.clone()) != Some(overrides),
            None => self.topics.remove(&id).is_some(),
        }
    }

    pub fn topic_ids(&self) -> Vec<TopicId> {
        self.topics.keys().copied().collect()
    }

    /// The value that `setting` has for a topic, on a node whose file has `node`.
    pub fn value(&self, setting: &Overridable, topic: TopicId, node: &ConfigValues) -> String {
        let none = Overrides::new();
        let own = self.topics.get(&topic).unwrap_or(&none);
        let (value, _) =
            setting.resolve(ConfigSources { resource: own, broker: &self.broker, cluster: &self.cluster, node });
        value
    }
}

fn retention_overrides(overrides: &Overrides) -> Overrides {
    let is_noted = |name: &str| {
        let mut noted = RETENTION_LIMITS.into_iter().chain([&CLEANUP_POLICY]);
        noted.any(|each| each.setting.name == name || each.node_name == Some(name))
    };
    overrides.iter().filter(|(name, _)| is_noted(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl RetentionFile {
    /// Whether `image` was restored from a backup that is older than these settings.
    pub fn is_undone_by(&self, image: &MetadataImage) -> bool {
        image.is_restored_since(self.since) && !image.descends_from(self.since)
    }

    /// `None` if the file is missing or damaged. Blocks.
    pub fn load(disk: &(dyn Disk + 'static), directory: &Path) -> Option<Self> {
        let bytes = disk.read(&directory.join(FILE_NAME), MAX_FILE_BYTES).ok()??;
        native::decode(checksummed::verify(&bytes)?).ok()
    }

    /// Blocks.
    pub fn save(&self, disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
        disk.replace(&directory.join(FILE_NAME), &checksummed::append_checksum(&native::encode(self)))
    }
}
