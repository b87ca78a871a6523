//! The file in each log directory that records the settings by which the broker deletes records. `retention_guard.rs`
//! uses it after a metadata restore.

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
/// This is above the size limit of the whole metadata, so every real file fits.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The numeric retention settings. A larger value of each keeps more records, and -1 keeps all.
pub const RETENTION_LIMITS: [&Overridable; 4] =
    [&RETENTION_MS, &RETENTION_BYTES, &MIN_COMPACTION_LAG_MS, &DELETE_RETENTION_MS];

/// The overrides of [`RETENTION_LIMITS`] and of `cleanup.policy`. This type is stored, so its layout must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionSettings {
    cluster: Overrides,
    broker: Overrides,
    /// The overrides of each topic that has any of these settings.
    topics: BTreeMap<TopicId, Overrides>,
}

/// The contents of the file. This type is stored, so its layout must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionFile {
    /// The metadata in which the broker first saw these settings.
    pub since: MetadataPosition,
    pub settings: RetentionSettings,
}

impl RetentionSettings {
    /// Copies the cluster's and the broker's overrides from `image`. Returns whether anything has changed.
    pub fn update_defaults(&mut self, image: &MetadataImage, broker: NodeId) -> bool {
        let cluster = retention_overrides(&image.settings.overrides);
        let broker = retention_overrides(image.overrides(&OverridesOwner::Broker(broker)));
        let has_changed = cluster != self.cluster || broker != self.broker;
        self.cluster = cluster;
        self.broker = broker;
        has_changed
    }

    /// Copies one topic's overrides from `image`. Returns whether anything has changed.
    pub fn update_topic(&mut self, image: &MetadataImage, id: TopicId) -> bool {
        let overrides = image.topic(id).map(|topic| retention_overrides(&topic.overrides));
        match overrides.filter(|overrides| !overrides.is_empty()) {
            Some(overrides) => {
                let previous = self.topics.insert(id, overrides.clone());
                previous != Some(overrides)
            }
            None => self.topics.remove(&id).is_some(),
        }
    }

    pub fn topic_ids(&self) -> Vec<TopicId> {
        self.topics.keys().copied().collect()
    }

    /// The value that `setting` has for a topic. `node` holds the values in the broker's properties file.
    pub fn value(&self, setting: &Overridable, topic: TopicId, node: &ConfigValues) -> String {
        let no_overrides = Overrides::new();
        let topic_overrides = self.topics.get(&topic).unwrap_or(&no_overrides);
        let (value, _) = setting.resolve(ConfigSources {
            resource: topic_overrides,
            broker: &self.broker,
            cluster: &self.cluster,
            node,
        });
        value
    }
}

/// Keeps only the overrides that decide which records are deleted.
fn retention_overrides(overrides: &Overrides) -> Overrides {
    let is_retention_setting = |name: &str| {
        let mut settings = RETENTION_LIMITS.into_iter().chain([&CLEANUP_POLICY]);
        settings.any(|candidate| candidate.setting.name == name || candidate.node_name == Some(name))
    };
    overrides
        .iter()
        .filter(|(name, _)| is_retention_setting(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

impl RetentionFile {
    /// Whether `image` was restored from a backup that is older than these settings.
    pub fn is_undone_by(&self, image: &MetadataImage) -> bool {
        image.is_restored_since(self.since) && !image.descends_from(self.since)
    }

    /// Reads the file in `directory`. `None` if it is missing, unreadable or damaged, in which case the caller writes
    /// it again. Does blocking I/O.
    pub fn load(disk: &(dyn Disk + 'static), directory: &Path) -> Option<Self> {
        let bytes = disk.read(&directory.join(FILE_NAME), MAX_FILE_BYTES).ok()??;
        native::decode(checksummed::verify(&bytes)?).ok()
    }

    /// Replaces the file in `directory`. Does blocking I/O.
    pub fn save(&self, disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
        disk.replace(&directory.join(FILE_NAME), &checksummed::append_checksum(&native::encode(self)))
    }
}
