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

/// One cluster's chosen topics.
#[derive(Default)]
pub struct Sight {
    cluster_id: Option<String>,
    pub sides: BTreeMap<String, Side>,
    /// Those whose settings are refused.
    pub hidden: BTreeMap<String, ClientError>,
}

pub async fn look_at(cluster: &Client, pattern: &Pattern) -> std::result::Result<Sight, ClientError> {
    let seen = cluster.cluster(None, false).await?;
    let chosen =
        Vec::from_iter(seen.topics.into_iter().filter(|each| !each.is_internal && pattern.matches(&each.name)));
    let mut described = cluster.settings_of_each(&Vec::from_iter(chosen.iter().map(|each| &*each.name)), &[]).await?;
    let mut sight = Sight { cluster_id: seen.id, ..Sight::default() };
    for (settings, info) in chosen.into_iter().filter_map(|info| Some((described.remove(&info.name)?, info))) {
        match settings {
            Err(refusal) if !refusal.is_retriable() => drop(sight.hidden.insert(info.name, refusal)),
            settings => {
                let side = Side { info: cluster.unless_stale(info)?, settings: Settings::new(settings?) };
                sight.sides.insert(side.info.name.clone(), side);
            }
        }
    }
    Ok(sight)
}

pub async fn mark(target: &Client, topic: &str, mirroring: Mirroring) -> Result<()> {
    let change = [(MIRROR_SOURCE.setting.name, Some(&*mirroring.to_string()))];
    target.alter_settings(SettingsOf::Topic(topic), &change).await.map_err(Target)
}

impl Mirror {
    /// Every chosen topic of the source, and the chosen copies whose source has gone.
    pub(crate) async fn survey(&self) -> Result<BTreeMap<String, Standing>> {
        // The target first, or a copy that another mirror has just made would seem to have no source.
        let ours = look_at(&self.target, &self.topics).await.map_err(Target)?;
        let theirs = look_at(&self.source, &self.topics).await.map_err(Source)?;
        let (mut all, mut targets) = (BTreeMap::new(), ours.sides);
        for (name, source) in theirs.sides {
            let standing = match targets.remove(&name) {
                _ if theirs.cluster_id.is_some() && theirs.cluster_id == ours.cluster_id => {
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
        for (hidden, side) in [(ours.hidden, "target"), (theirs.hidden, "source")] {
            let stop = |refusal| Standing::Stopped(format!("the {side} does not give its settings: {refusal}"));
            all.extend(hidden.into_iter().map(|(name, refusal)| (name, stop(refusal))));
        }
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
            tombstone_life_ms: self.source.settings.tombstone_life_ms(),
        })
    }
}
