//! How each chosen topic stands in the two clusters, and making the target's ready for copies.

use std::collections::BTreeMap;

use floodmark_client::{Client, ClientError, Edge, NewTopic, SettingsOf, TopicInfo};
use floodmark_config::Mirroring;
use floodmark_config::table::MIRROR_SOURCE;
use floodmark_wire::TopicId;

use crate::Trouble::{Conflict, Source, Target};
use crate::seam::Pair;
use crate::settings::Settings;
use crate::{Mirror, Pattern, Result};

pub enum Standing {
    /// The target has no such topic.
    Missing(Side),
    /// The target's has never been a copy.
    Unclaimed(Twins),
    Mirrored(Twins),
    Promoted,
    Stopped(String),
}

/// A topic in one cluster.
pub struct Side {
    pub info: TopicInfo,
    pub settings: Settings,
}

pub struct Twins {
    pub source: Side,
    pub target: Side,
}

/// The cluster's id, and those of its topics that `pattern` chooses.
pub async fn look_at(
    cluster: &Client,
    pattern: &Pattern,
) -> std::result::Result<(Option<String>, BTreeMap<String, Side>), ClientError> {
    let (seen, mut sides) = (cluster.cluster(None, false).await?, BTreeMap::new());
    let chosen =
        Vec::from_iter(seen.topics.into_iter().filter(|each| !each.is_internal && pattern.matches(&each.name)));
    let mut described = cluster.settings_of_topics(&Vec::from_iter(chosen.iter().map(|each| &*each.name)), &[]).await?;
    for info in chosen {
        let Some(settings) = described.remove(&info.name).map(Settings::new) else { continue };
        sides.insert(info.name.clone(), Side { info: cluster.unless_stale(info)?, settings });
    }
    Ok((seen.id, sides))
}

pub async fn mark(target: &Client, topic: &str, mirroring: Mirroring) -> Result<()> {
    let change = [(MIRROR_SOURCE.setting.name, Some(&*mirroring.to_string()))];
    target.alter_settings(SettingsOf::Topic(topic), &change).await.map_err(Target)
}

impl Mirror {
    /// Every chosen topic of the source, and the chosen copies whose source has gone.
    pub(crate) async fn survey(&self) -> Result<BTreeMap<String, Standing>> {
        // The target first, or a copy that another mirror has just made would seem to have no source.
        let (target_id, mut targets) = look_at(&self.target, &self.topics).await.map_err(Target)?;
        let (source_id, sources) = look_at(&self.source, &self.topics).await.map_err(Source)?;
        let mut all = BTreeMap::new();
        for (name, source) in sources {
            let standing = match targets.remove(&name) {
                _ if source_id.is_some() && source_id == target_id => {
                    Standing::Stopped("the source and the target are the same cluster".to_owned())
                }
                Some(target) => Twins { source, target }.standing(),
                None => Standing::Missing(source),
            };
            all.insert(name, standing);
        }
        targets.retain(|_, target| matches!(target.settings.mirroring(), Mirroring::From(_)));
        let gone = || Standing::Stopped("the source has no such topic any more, and its copy is kept".to_owned());
        all.extend(targets.into_keys().map(|name| (name, gone())));
        Ok(all)
    }

    pub(crate) async fn create(&self, source: &Side, replication_factor: Option<i16>) -> Result<()> {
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
    pub(crate) async fn require_empty(&self, Side { info, .. }: &Side) -> Result<()> {
        for &index in info.partitions.keys() {
            let led = info.led(index).map_err(Target)?;
            if self.target.edge(&led, Edge::HighWatermark).await.map_err(Target)? > 0 {
                return Err(Conflict(format!("the target already holds other data in {}", led.place)));
            }
        }
        Ok(())
    }

    /// Gives the copy its source's settings and partition count. Returns whether it has had to grow.
    pub(crate) async fn align(&self, Twins { source, target }: &Twins) -> Result<bool> {
        let (name, count) = (&source.info.name, source.info.partitions.len());
        let changes = source.settings.changes_for(&target.settings);
        if !changes.is_empty() {
            let changes = Vec::from_iter(changes.iter().map(|(key, value)| (*key, value.as_deref())));
            self.target.alter_settings(SettingsOf::Topic(name), &changes).await.map_err(Target)?;
        }
        let must_grow = target.info.partitions.len() < count;
        if must_grow {
            self.target.create_partitions(name, count as i32).await.map_err(Target)?;
        }
        Ok(must_grow)
    }
}

impl Twins {
    fn standing(self) -> Standing {
        let (Self { source, target }, stop) = (&self, Standing::Stopped);
        let (wanted, count) = (source.info.partitions.len(), target.info.partitions.len());
        match target.settings.mirroring() {
            Mirroring::Promoted => Standing::Promoted,
            Mirroring::From(id) if id != source.info.id => stop(format!(
                "the target's is a copy of topic {id}, and the source's is {}: it was re-created, or is in another cluster",
                source.info.id
            )),
            _ if source.settings.mirroring() == Mirroring::From(target.info.id) => {
                stop("the source's is itself a copy of the target's".to_owned())
            }
            _ if count > wanted => stop(format!("it has {count} partitions at the target, and {wanted} at the source")),
            Mirroring::From(_) => Standing::Mirrored(self),
            Mirroring::Never => Standing::Unclaimed(self),
        }
    }

    pub fn ids(&self) -> [TopicId; 2] {
        [self.source.info.id, self.target.info.id]
    }

    /// The partitions that both have.
    pub fn indexes(&self) -> impl Iterator<Item = i32> {
        self.target.info.partitions.keys().copied()
    }

    pub fn pair(&self, index: i32) -> Result<Pair> {
        Ok(Pair {
            source: self.source.info.led(index).map_err(Source)?,
            target: self.target.info.led(index).map_err(Target)?,
            is_compacted: self.source.settings.is_compacted(),
        })
    }
}
