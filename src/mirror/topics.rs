//! How each chosen topic stands in the two clusters, and making the target's ready for copies.

use std::collections::BTreeMap;

use floodmark_client::{Client, ClientError, ConfigResource, LogBoundary, NewTopic, TopicInfo};
use floodmark_config::Mirroring;
use floodmark_config::table::MIRROR_SOURCE;
use floodmark_wire::TopicId;

use crate::MirrorError::{Conflict, Source, Target};
use crate::position::PartitionPair;
use crate::settings::DescribedSettings;
use crate::{Mirror, NamePattern, Result};

pub enum TopicPairing {
    /// The target has no such topic.
    Missing(TopicWithSettings),
    /// The target's has never been a copy.
    Unclaimed(TopicPair),
    Mirrored(TopicPair),
    Promoted,
    Stopped(String),
}

/// A topic in one cluster.
pub struct TopicWithSettings {
    pub info: TopicInfo,
    pub settings: DescribedSettings,
}

pub struct TopicPair {
    pub source: TopicWithSettings,
    pub target: TopicWithSettings,
}

/// One cluster's chosen topics.
#[derive(Default)]
pub struct SelectedTopics {
    cluster_id: Option<String>,
    pub topics: BTreeMap<String, TopicWithSettings>,
    /// Those whose settings are refused.
    pub unreadable: BTreeMap<String, ClientError>,
}

pub async fn fetch_selected_topics(
    cluster: &Client,
    pattern: &NamePattern,
) -> std::result::Result<SelectedTopics, ClientError> {
    let seen = cluster.fetch_metadata(None, false).await?;
    let chosen =
        Vec::from_iter(seen.topics.into_iter().filter(|each| !each.is_internal && pattern.matches(&each.name)));
    let mut described =
        cluster.try_describe_topic_settings(&Vec::from_iter(chosen.iter().map(|each| &*each.name)), &[]).await?;
    let mut sight = SelectedTopics { cluster_id: seen.id, ..SelectedTopics::default() };
    for (settings, info) in chosen.into_iter().filter_map(|info| Some((described.remove(&info.name)?, info))) {
        match settings {
            Err(refusal) if !refusal.is_retriable() => drop(sight.unreadable.insert(info.name, refusal)),
            settings => {
                let side = TopicWithSettings {
                    info: cluster.reject_stale_metadata(info)?,
                    settings: DescribedSettings::new(settings?),
                };
                sight.topics.insert(side.info.name.clone(), side);
            }
        }
    }
    Ok(sight)
}

pub async fn set_mirror_source(target: &Client, topic: &str, mirroring: Mirroring) -> Result<()> {
    let change = [(MIRROR_SOURCE.setting.name, Some(&*mirroring.to_string()))];
    target.alter_settings(ConfigResource::Topic(topic), &change).await.map_err(Target)
}

impl Mirror {
    /// Every chosen topic of the source, and the chosen copies whose source has gone.
    pub(crate) async fn pair_topics(&self) -> Result<BTreeMap<String, TopicPairing>> {
        // The target first, or a copy that another mirror has just made would seem to have no source.
        let ours = fetch_selected_topics(&self.target, &self.topics).await.map_err(Target)?;
        let theirs = fetch_selected_topics(&self.source, &self.topics).await.map_err(Source)?;
        let (mut all, mut targets) = (BTreeMap::new(), ours.topics);
        for (name, source) in theirs.topics {
            let standing = match targets.remove(&name) {
                _ if theirs.cluster_id.is_some() && theirs.cluster_id == ours.cluster_id => {
                    TopicPairing::Stopped("the source and the target are the same cluster".to_owned())
                }
                Some(target) => TopicPair { source, target }.classify(),
                None => TopicPairing::Missing(source),
            };
            all.insert(name, standing);
        }
        targets.retain(|_, target| matches!(target.settings.mirroring(), Mirroring::From(_)));
        let gone = || TopicPairing::Stopped("the source has no such topic any more, and its copy is kept".to_owned());
        all.extend(targets.into_keys().map(|name| (name, gone())));
        for (hidden, side) in [(ours.unreadable, "target"), (theirs.unreadable, "source")] {
            let stop = |refusal| TopicPairing::Stopped(format!("the {side} does not give its settings: {refusal}"));
            all.extend(hidden.into_iter().map(|(name, refusal)| (name, stop(refusal))));
        }
        Ok(all)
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

    /// One that an operator has made to place its replicas, or a consumer by asking for it, can become the copy.
    pub(crate) async fn require_empty(&self, TopicWithSettings { info, .. }: &TopicWithSettings) -> Result<()> {
        for &index in info.partitions.keys() {
            let led = info.partition_at_leader(index).map_err(Target)?;
            if self.target.fetch_boundary_offset(&led, LogBoundary::HighWatermark).await.map_err(Target)? > 0 {
                return Err(Conflict(format!("the target already holds other data in {}", led.topic_partition)));
            }
        }
        Ok(())
    }

    /// Gives the copy its source's settings and partition count. Returns whether it has had to grow.
    pub(crate) async fn update_target_topic(&self, TopicPair { source, target }: &TopicPair) -> Result<bool> {
        let (name, count) = (&source.info.name, source.info.partitions.len());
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
        let (Self { source, target }, stop) = (&self, TopicPairing::Stopped);
        let (wanted, count) = (source.info.partitions.len(), target.info.partitions.len());
        match target.settings.mirroring() {
            Mirroring::Promoted => TopicPairing::Promoted,
            Mirroring::From(id) if id != source.info.id => stop(format!(
                "the target's is a copy of topic {id}, and the source's is {}: it was re-created, or is in another cluster",
                source.info.id
            )),
            _ if source.settings.mirroring() == Mirroring::From(target.info.id) => {
                stop("the source's is itself a copy of the target's".to_owned())
            }
            _ if count > wanted => stop(format!("it has {count} partitions at the target, and {wanted} at the source")),
            Mirroring::From(_) => TopicPairing::Mirrored(self),
            Mirroring::Never => TopicPairing::Unclaimed(self),
        }
    }

    pub fn topic_ids(&self) -> [TopicId; 2] {
        [self.source.info.id, self.target.info.id]
    }

    /// The partitions that both have.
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
