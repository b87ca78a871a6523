//! Opening copies to producers.

use std::time::Duration;

use floodmark_client::Client;
use floodmark_config::Mirroring;
use floodmark_config::table::MIRROR_SOURCE;
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::sleep;

use crate::MirrorError::{Conflict, Target};
use crate::groups::CopiedGroupOffsets;
use crate::settings::DescribedSettings;
use crate::topics::{SelectedTopics, fetch_selected_topics, set_mirror_source};
use crate::{Mirror, MirrorState, MirrorStatus, NamePattern, Result, TopicStatus};

/// A copy can be level for a moment while producers are still writing.
const QUIET_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PromotionRefusal {
    Behind(Vec<TopicStatus>),
    /// The source of this topic is still being written to.
    SourceStillWritten(String),
}

impl Mirror {
    /// Promotes all of the chosen topics, or none if any is behind. Returns their names.
    pub async fn promote(&self) -> Result<std::result::Result<Vec<String>, PromotionRefusal>> {
        let first = self.status().await?;
        if let Err(refusal) = require_caught_up(&first, &first) {
            return Ok(Err(refusal));
        }
        sleep(QUIET_TIME).await;
        self.retry(async || self.copy_all_group_offsets(&first.source_ends, &CopiedGroupOffsets::default()).await)
            .await?;
        let last = self.status().await?;
        if let Err(refusal) = require_caught_up(&first, &last) {
            return Ok(Err(refusal));
        }
        for each in last.topics.iter().filter(|each| each.state == MirrorState::Mirrored) {
            self.retry(async || set_mirror_source(&self.target, &each.topic, Mirroring::Promoted).await).await?;
        }
        let names = Vec::from_iter(last.topics.into_iter().map(|each| each.topic));
        wait_until_brokers_see_promotion(&self.target, &names).await.map(|()| Ok(names))
    }
}

fn require_caught_up(first: &MirrorStatus, last: &MirrorStatus) -> std::result::Result<(), PromotionRefusal> {
    let behind = Vec::from_iter(last.topics.iter().filter(|each| !each.has_caught_up()).cloned());
    match last.source_ends.iter().find(|(place, end)| first.source_ends.get(place) != Some(end)) {
        Some((place, _)) => Err(PromotionRefusal::SourceStillWritten(place.topic.clone())),
        None if behind.is_empty() => Ok(()),
        None => Err(PromotionRefusal::Behind(behind)),
    }
}

/// For when the source is gone. Returns the names of the chosen topics that are or were copies.
pub async fn promote_by_force(target: &Client, topics: &NamePattern) -> Result<Vec<String>> {
    let SelectedTopics { topics: mut chosen, unreadable: mut hidden, .. } =
        target.backoff().retry(|| fetch_selected_topics(target, topics)).await.map_err(Target)?;
    if let Some((name, refusal)) = hidden.pop_first() {
        return Err(Conflict(format!("the target does not give the settings of {name}: {refusal}")));
    }
    chosen.retain(|_, side| side.settings.mirroring() != Mirroring::Never);
    for name in chosen.keys() {
        set_mirror_source(target, name, Mirroring::Promoted).await?;
    }
    let names = Vec::from_iter(chosen.into_keys());
    wait_until_brokers_see_promotion(target, &names).await.map(|()| names)
}

/// A producer does not retry the refusal of a leader that has yet to hear.
async fn wait_until_brokers_see_promotion(target: &Client, topics: &[String]) -> Result<()> {
    let (topics, key) = (Vec::from_iter(topics.iter().map(String::as_str)), MIRROR_SOURCE.setting.name);
    let attempt = || async {
        for broker in target.fetch_metadata(Some(&[]), false).await?.brokers.into_values() {
            let described =
                target.with_bootstrap_broker(broker.clone()).describe_topic_settings(&topics, &[key]).await?;
            if described.into_values().any(|each| DescribedSettings::new(each).mirroring() != Mirroring::Promoted) {
                let problem = format!("{broker} has yet to hear of the promotion");
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        Ok(())
    };
    target.backoff().retry(attempt).await.map_err(Target)
}
