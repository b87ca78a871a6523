//! Setting and lifting Kafka's replication throttles.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, SettingsOf};
use floodmark_config::table::{FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, RATE_SETTINGS};

use crate::cli::survey::Survey;

const LISTS: [&str; 2] = [LEADER_THROTTLED_REPLICAS.setting.name, FOLLOWER_THROTTLED_REPLICAS.setting.name];
const ALL: &str = "*";

/// The rate is the cluster's, so that it also holds for a broker that is down just now.
pub async fn set(client: &Client, topics: &BTreeSet<&str>, rate: u64) -> Result<()> {
    let (rates, lists) = (rates(client).await?, lists(client, &Vec::from_iter(topics.iter().copied())).await?);
    let is_free = rates.is_empty() && lists.is_empty();
    ensure!(
        is_free || are_ours(&rates) && lists.iter().all(|(_, is_whole)| *is_whole),
        "--throttle would replace throttle settings of the cluster or of a topic; leave it out, or delete those"
    );
    set_rates(client, Some(&rate.to_string())).await?;
    for topic in topics {
        alter(client, SettingsOf::Topic(topic), &LISTS.map(|name| (name, Some(ALL)))).await?;
    }
    Ok(())
}

/// Undoes [`set`], unless something is still moving.
pub async fn lift_if_idle(client: &Client) -> Result<()> {
    if !are_ours(&rates(client).await?) {
        return Ok(());
    }
    let survey = Survey::take(client).await?;
    if !survey.is_idle() {
        return Ok(());
    }
    for (topic, _) in lists(client, &survey.topics()).await?.iter().filter(|(_, is_whole)| *is_whole) {
        alter(client, SettingsOf::Topic(topic), &LISTS.map(|name| (name, None))).await?;
    }
    set_rates(client, None).await
}

/// The topics that [`set`] or Kafka's tool has throttled. One that an operator has throttled for good is not.
pub async fn throttled_for_a_move(client: &Client, survey: &Survey) -> Result<Vec<String>> {
    let (is_ours, lists) = (are_ours(&rates(client).await?), lists(client, &survey.topics()).await?);
    Ok(lists.into_iter().filter(|(_, is_whole)| is_ours || !is_whole).map(|(topic, _)| topic).collect())
}

/// Nothing else sets all three for the cluster, and to the same value.
fn are_ours(rates: &[String]) -> bool {
    rates.len() == RATE_SETTINGS.len() && rates.iter().all(|rate| *rate == rates[0])
}

async fn rates(client: &Client) -> Result<Vec<String>> {
    let all = client.backoff().retry(|| client.settings(SettingsOf::Cluster)).await?;
    let rates = all.into_iter().filter(|each| RATE_SETTINGS.iter().any(|rate| rate.setting.name == each.name));
    Ok(rates.filter_map(|each| each.value).collect())
}

/// Those of `topics` that have a list, each with whether both name every replica.
async fn lists(client: &Client, topics: &[&str]) -> Result<Vec<(String, bool)>> {
    let all = client.backoff().retry(|| client.settings_of_topics(topics, &LISTS)).await?;
    let throttled = all
        .into_iter()
        .filter(|(_, lists)| lists.iter().any(|list| list.value.as_ref().is_some_and(|value| !value.is_empty())));
    Ok(throttled.map(|(topic, lists)| (topic, lists.iter().all(|list| list.value.as_deref() == Some(ALL)))).collect())
}

async fn set_rates(client: &Client, rate: Option<&str>) -> Result<()> {
    alter(client, SettingsOf::Cluster, &Vec::from_iter(RATE_SETTINGS.iter().map(|each| (each.setting.name, rate))))
        .await
}

async fn alter(client: &Client, owner: SettingsOf<'_>, changes: &[(&str, Option<&str>)]) -> Result<()> {
    client.backoff().retry(|| client.alter_settings(owner, changes)).await.context("cannot change the throttle")
}
