//! Promoting copies: ending the mirroring of a topic, so that the target accepts writes from producers.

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

/// How long the source's end offsets must stay unchanged before a promotion. A copy can be caught up for a moment while
/// producers are still writing.
const QUIET_TIME: Duration = Duration::from_secs(1);

/// Why no topic was promoted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PromotionRefusal {
    /// The copies of these topics have not caught up.
    Behind(Vec<TopicStatus>),
    /// The source of this topic is still being written to.
    SourceStillWritten(String),
}

impl Mirror {
    /// Promotes all selected topics and returns their names. Promotes none if any is behind, or is still being written
    /// to at the source.
    pub async fn promote(&self) -> Result<std::result::Result<Vec<String>, PromotionRefusal>> {
        let first = self.status().await?;
        if let Err(refusal) = require_caught_up(&first, &first) {
            return Ok(Err(refusal));
        }
        sleep(QUIET_TIME).await;
        // Copy the group offsets one last time, because no mirror does so for a promoted topic.
        self.retry(async || self.copy_all_group_offsets(&first.source_ends, &CopiedGroupOffsets::default()).await)
            .await?;
        let last = self.status().await?;
        if let Err(refusal) = require_caught_up(&first, &last) {
            return Ok(Err(refusal));
        }
        for topic in last.topics.iter().filter(|topic| topic.state == MirrorState::Mirrored) {
            self.retry(async || set_mirror_source(&self.target, &topic.topic, Mirroring::Promoted).await).await?;
        }
        let names = Vec::from_iter(last.topics.into_iter().map(|topic| topic.topic));
        wait_until_brokers_see_promotion(&self.target, &names).await?;
        Ok(Ok(names))
    }
}

/// Checks that no source partition's end has moved between the two statuses, and that every topic has caught up in
/// `last`.
fn require_caught_up(first: &MirrorStatus, last: &MirrorStatus) -> std::result::Result<(), PromotionRefusal> {
    let changed =
        last.source_ends.iter().find(|(topic_partition, end)| first.source_ends.get(topic_partition) != Some(end));
    if let Some((topic_partition, _)) = changed {
        return Err(PromotionRefusal::SourceStillWritten(topic_partition.topic.clone()));
    }
    let behind = Vec::from_iter(last.topics.iter().filter(|topic| !topic.has_caught_up()).cloned());
    if behind.is_empty() { Ok(()) } else { Err(PromotionRefusal::Behind(behind)) }
}

/// Promotes copies without contacting the source, which may be gone. Returns the names of the selected topics that are
/// or were copies.
pub async fn promote_by_force(target: &Client, topics: &NamePattern) -> Result<Vec<String>> {
    let SelectedTopics { topics: mut selected, mut unreadable, .. } =
        target.backoff().retry(|| fetch_selected_topics(target, topics)).await.map_err(Target)?;
    if let Some((name, refusal)) = unreadable.pop_first() {
        return Err(Conflict(format!("cannot read the settings of {name} at the target: {refusal}")));
    }
    selected.retain(|_, topic| topic.settings.mirroring() != Mirroring::Never);
    for name in selected.keys() {
        set_mirror_source(target, name, Mirroring::Promoted).await?;
    }
    let names = Vec::from_iter(selected.into_keys());
    wait_until_brokers_see_promotion(target, &names).await?;
    Ok(names)
}

/// Waits until every broker of the target has applied the promotion. A leader that has not would reject a producer with
/// an error that the producer does not retry.
async fn wait_until_brokers_see_promotion(target: &Client, topics: &[String]) -> Result<()> {
    let topics = Vec::from_iter(topics.iter().map(String::as_str));
    let key = MIRROR_SOURCE.setting.name;
    let attempt = || async {
        for broker in target.fetch_metadata(Some(&[]), false).await?.brokers.into_values() {
            let described =
                target.with_bootstrap_broker(broker.clone()).describe_topic_settings(&topics, &[key]).await?;
            if described
                .into_values()
                .any(|settings| DescribedSettings::new(settings).mirroring() != Mirroring::Promoted)
            {
                let problem = format!("{broker} has not applied the promotion yet");
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        Ok(())
    };
    target.backoff().retry(attempt).await.map_err(Target)
}
