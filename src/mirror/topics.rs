//! Pairing each selected topic at the source with its copy at the target, and creating and updating the copies.

use std::collections::BTreeMap;

use floodmark_client::{Client, ClientError, ConfigResource, LogBoundary, NewTopic, TopicInfo};
use floodmark_config::Mirroring;
use floodmark_config::table::MIRROR_SOURCE;
use floodmark_wire::TopicId;

use crate::MirrorError::{Conflict, Source, Target};
use crate::position::PartitionPair;
use crate::settings::DescribedSettings;
use crate::{Mirror, NamePattern, Result};

/// How a topic at the source relates to the topic of the same name at the target.
pub enum TopicPairing {
    /// The target has no such topic.
    Missing(TopicWithSettings),
    /// The target's topic exists, but has never been a copy.
    Unclaimed(TopicPair),
    /// The target's topic is a copy of the source's.
    Mirrored(TopicPair),
    /// The target's topic was a copy, and has been opened to producers.
    Promoted,
    /// The topic cannot be mirrored, for this reason.
    Stopped(String),
}

/// A topic in one of the two clusters.
pub struct TopicWithSettings {
    pub info: TopicInfo,
    pub settings: DescribedSettings,
}

/// The topics that have the same name at the source and at the target.
pub struct TopicPair {
    pub source: TopicWithSettings,
    pub target: TopicWithSettings,
}

/// The topics of one cluster that match the mirror's pattern.
#[derive(Default)]
pub struct SelectedTopics {
    cluster_id: Option<String>,
    pub topics: BTreeMap<String, TopicWithSettings>,
    /// The topics whose settings the cluster refuses to describe, each with its error.
    pub unreadable: BTreeMap<String, ClientError>,
}

/// Fetches the metadata and settings of the topics that match `pattern`, except internal topics.
pub async fn fetch_selected_topics(
    client: &Client,
    pattern: &NamePattern,
) -> std::result::Result<SelectedTopics, ClientError> {
    let metadata = client.fetch_metadata(None, false).await?;
    let matching =
        Vec::from_iter(metadata.topics.into_iter().filter(|topic| !topic.is_internal && pattern.matches(&topic.name)));
    let names = Vec::from_iter(matching.iter().map(|topic| &*topic.name));
    let mut described = client.try_describe_topic_settings(&names, &[]).await?;
    let mut selected = SelectedTopics { cluster_id: metadata.id, ..SelectedTopics::default() };
    for info in matching {
        // The topic may have been deleted between the two requests.
        let Some(settings) = described.remove(&info.name) else { continue };
        match settings {
            Err(error) if !error.is_retriable() => {
                selected.unreadable.insert(info.name, error);
            }
            settings => {
                let info = client.reject_stale_metadata(info)?;
                let settings = DescribedSettings::new(settings?);
                selected.topics.insert(info.name.clone(), TopicWithSettings { info, settings });
            }
        }
    }
    Ok(selected)
}

/// Sets `floodmark.mirror.source` on the target's topic, to claim it as a copy or to promote it.
pub async fn set_mirror_source(target: &Client, topic: &str, mirroring: Mirroring) -> Result<()> {
    let change = [(MIRROR_SOURCE.setting.name, Some(&*mirroring.to_string()))];
    target.alter_settings(ConfigResource::Topic(topic), &change).await.map_err(Target)
}

impl Mirror {
    /// Classifies every selected topic of the source, and every selected copy whose source topic no longer exists.
    pub(crate) async fn pair_topics(&self) -> Result<BTreeMap<String, TopicPairing>> {
        // Read the target first. Otherwise a copy that another mirror has just created for a new topic would seem to
        // have no source.
        let at_target = fetch_selected_topics(&self.target, &self.topics).await.map_err(Target)?;
        let at_source = fetch_selected_topics(&self.source, &self.topics).await.map_err(Source)?;
        let is_same_cluster = at_source.cluster_id.is_some() && at_source.cluster_id == at_target.cluster_id;
        let mut targets = at_target.topics;
        let mut pairings = BTreeMap::new();
        for (name, source) in at_source.topics {
            let pairing = match targets.remove(&name) {
                _ if is_same_cluster => {
                    TopicPairing::Stopped("the source and the target are the same cluster".to_owned())
                }
                Some(target) => TopicPair { source, target }.classify(),
                None => TopicPairing::Missing(source),
            };
            pairings.insert(name, pairing);
        }
        // The remaining topics exist only at the target.
        targets.retain(|_, target| matches!(target.settings.mirroring(), Mirroring::From(_)));
        let gone = || TopicPairing::Stopped("the source has no such topic any more, and its copy is kept".to_owned());
        pairings.extend(targets.into_keys().map(|name| (name, gone())));
        for (unreadable, side) in [(at_target.unreadable, "target"), (at_source.unreadable, "source")] {
            let stop = |error| TopicPairing::Stopped(format!("cannot read its settings at the {side}: {error}"));
            pairings.extend(unreadable.into_iter().map(|(name, error)| (name, stop(error))));
        }
        Ok(pairings)
    }

    pub(crate) async fn create_target_topic(
        &self,
        source: &TopicWithSettings,
        replication_factor: Option<i16>,
    ) -> Result<()> {
        let topic = NewTopic {
            name: source.info.name.clone(),
            partitions: Some(source.info.partitions.len() as i32),
            replication_factor,
            settings: vec![(MIRROR_SOURCE.setting.name.to_owned(), source.info.id.to_string())],
            ..NewTopic::default()
        };
        self.target.create_topic(&topic).await.map_err(Target)
    }

    /// Fails with a conflict unless the target's topic has never had a record. An empty topic can become the copy: an
    /// operator may have created it to place its replicas, or a consumer may have auto-created it.
    pub(crate) async fn require_empty(&self, TopicWithSettings { info, .. }: &TopicWithSettings) -> Result<()> {
        for &index in info.partitions.keys() {
            let partition = info.partition_at_leader(index).map_err(Target)?;
            if self.target.fetch_boundary_offset(&partition, LogBoundary::HighWatermark).await.map_err(Target)? > 0 {
                return Err(Conflict(format!("the target already holds other data in {}", partition.topic_partition)));
            }
        }
        Ok(())
    }

    /// Gives the copy its source's settings and partition count. Returns whether partitions were added.
    pub(crate) async fn update_target_topic(&self, TopicPair { source, target }: &TopicPair) -> Result<bool> {
        let name = &source.info.name;
        let count = source.info.partitions.len();
        let changes = source.settings.changes_for(&target.settings);
        if !changes.is_empty() {
            let changes = Vec::from_iter(changes.iter().map(|(key, value)| (*key, value.as_deref())));
            self.target.alter_settings(ConfigResource::Topic(name), &changes).await.map_err(Target)?;
        }
        let must_grow = target.info.partitions.len() < count;
        if must_grow {
            self.target.create_partitions(name, count as i32).await.map_err(Target)?;
        }
        Ok(must_grow)
    }
}

impl TopicPair {
    fn classify(self) -> TopicPairing {
        let Self { source, target } = &self;
        let source_count = source.info.partitions.len();
        let target_count = target.info.partitions.len();
        match target.settings.mirroring() {
            Mirroring::Promoted => TopicPairing::Promoted,
            Mirroring::From(id) if id != source.info.id => TopicPairing::Stopped(format!(
                "the target's topic is a copy of topic {id}, but the source's topic has the id {}: \
                 it was re-created, or is in another cluster",
                source.info.id
            )),
            _ if source.settings.mirroring() == Mirroring::From(target.info.id) => {
                TopicPairing::Stopped("the source's topic is itself a copy of the target's".to_owned())
            }
            _ if target_count > source_count => TopicPairing::Stopped(format!(
                "it has {target_count} partitions at the target, and {source_count} at the source"
            )),
            Mirroring::From(_) => TopicPairing::Mirrored(self),
            Mirroring::Never => TopicPairing::Unclaimed(self),
        }
    }

    /// The topic's id at the source and at the target.
    pub fn topic_ids(&self) -> [TopicId; 2] {
        [self.source.info.id, self.target.info.id]
    }

    /// The partitions that exist in both clusters. A mirrored topic never has more partitions at the target than at the
    /// source.
    pub fn partition_indexes(&self) -> impl Iterator<Item = i32> {
        self.target.info.partitions.keys().copied()
    }

    pub fn partition_pair(&self, index: i32) -> Result<PartitionPair> {
        Ok(PartitionPair {
            source: self.source.info.partition_at_leader(index).map_err(Source)?,
            target: self.target.info.partition_at_leader(index).map_err(Target)?,
            is_compacted: self.source.settings.is_compacted(),
            delete_retention_ms: self.source.settings.delete_retention_ms(),
        })
    }
}
