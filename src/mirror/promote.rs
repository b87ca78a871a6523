//! Opening copies to producers.

use std::time::Duration;

use floodmark_client::Client;
use floodmark_config::Mirroring;
use floodmark_config::table::MIRROR_SOURCE;
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::sleep;

use crate::Trouble::{Conflict, Target};
use crate::groups::Copied;
use crate::settings::Settings;
use crate::topics::{Sight, look_at, mark};
use crate::{Mirror, Pattern, Result, State, Status, TopicStatus};

/// A copy can be level for a moment while producers are still writing.
const QUIET_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotPromoted {
    Behind(Vec<TopicStatus>),
    /// The source of this topic is still being written to.
    Busy(String),
}

impl Mirror {
    /// Promotes all of the chosen topics, or none if any is behind. Returns their names.
    pub async fn promote(&self) -> Result<std::result::Result<Vec<String>, NotPromoted>> {
        let first = self.status().await?;
        if let Err(refusal) = require_level(&first, &first) {
            return Ok(Err(refusal));
        }
        sleep(QUIET_TIME).await;
        self.retry(async || self.copy_offsets(&first.ends, &Copied::default()).await).await?;
        let last = self.status().await?;
        if let Err(refusal) = require_level(&first, &last) {
            return Ok(Err(refusal));
        }
        for each in last.topics.iter().filter(|each| each.state == State::Mirrored) {
            self.retry(async || mark(&self.target, &each.topic, Mirroring::Promoted).await).await?;
        }
        let names = Vec::from_iter(last.topics.into_iter().map(|each| each.topic));
        until_known(&self.target, &names).await.map(|()| Ok(names))
    }
}

fn require_level(first: &Status, last: &Status) -> std::result::Result<(), NotPromoted> {
    let behind = Vec::from_iter(last.topics.iter().filter(|each| !each.has_caught_up()).cloned());
    match last.ends.iter().find(|(place, end)| first.ends.get(place) != Some(end)) {
        Some((place, _)) => Err(NotPromoted::Busy(place.topic.clone())),
        None if behind.is_empty() => Ok(()),
        None => Err(NotPromoted::Behind(behind)),
    }
}

/// For when the source is gone. Returns the names of the chosen topics that are or were copies.
pub async fn promote_by_force(target: &Client, topics: &Pattern) -> Result<Vec<String>> {
    let Sight { sides: mut chosen, mut hidden, .. } =
        target.backoff().retry(|| look_at(target, topics)).await.map_err(Target)?;
    if let Some((name, refusal)) = hidden.pop_first() {
        return Err(Conflict(format!("the target does not give the settings of {name}: {refusal}")));
    }
    chosen.retain(|_, side| side.settings.mirroring() != Mirroring::Never);
    for name in chosen.keys() {
        mark(target, name, Mirroring::Promoted).await?;
    }
    let names = Vec::from_iter(chosen.into_keys());
    until_known(target, &names).await.map(|()| names)
}

/// A producer does not retry the refusal of a leader that has yet to hear.
async fn until_known(target: &Client, topics: &[String]) -> Result<()> {
    let (topics, key) = (Vec::from_iter(topics.iter().map(String::as_str)), MIRROR_SOURCE.setting.name);
    let attempt = || async {
        for broker in target.cluster(Some(&[]), false).await?.brokers.into_values() {
            let described = target.asking(broker.clone()).settings_of_topics(&topics, &[key]).await?;
            if described.into_values().any(|each| Settings::new(each).mirroring() != Mirroring::Promoted) {
                let problem = format!("{broker} has yet to hear of the promotion");
                return Err(ApiError::new(ErrorCode::RequestTimedOut, problem).into());
            }
        }
        Ok(())
    };
    target.backoff().retry(attempt).await.map_err(Target)
}
