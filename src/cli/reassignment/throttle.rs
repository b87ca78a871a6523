//! Setting and removing Kafka's replication throttles for the duration of a plan.
//!
//! This tool sets the three rates as cluster-wide defaults, and sets the throttled replicas of each affected topic to
//! `*`. A later run recognizes the throttle as its own by the rates: see [`rates_for_reassignment`].

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, ConfigResource, SettingDescription};
use floodmark_config::table::RATE_SETTINGS;
use floodmark_config::{
    ALL_REPLICAS, Overrides, THROTTLED_REPLICAS_SETTINGS, are_rates_for_reassignment, is_throttled_for_reassignment,
    rates_for_reassignment, throttles_all_replicas,
};

use crate::cli::snapshot::ClusterSnapshot;

/// Throttles the replication of `topics` to `rate` bytes per second. The rate is set cluster-wide, so that it also
/// applies to a broker that is down at the moment. Fails rather than replace a throttle that someone else has set.
pub async fn set(client: &Client, topics: &BTreeSet<&str>, rate: u64) -> Result<()> {
    let rates = fetch_cluster_rates(client).await?;
    let throttled = fetch_throttled_topics(client, &Vec::from_iter(topics.iter().copied())).await?;
    let is_unthrottled = rates.is_empty() && throttled.is_empty();
    let is_own_throttle = are_rates_for_reassignment(&rates)
        && throttled.iter().all(|(_, lists)| throttles_all_replicas(lists) == Some(true));
    ensure!(
        is_unthrottled || is_own_throttle,
        "--throttle would replace throttle settings of the cluster or of a topic; leave it out, or delete those"
    );
    set_cluster_rates(client, Some(rate)).await?;
    let changes = THROTTLED_REPLICAS_SETTINGS.map(|name| (name, Some(ALL_REPLICAS)));
    for topic in topics {
        alter_with_retries(client, ConfigResource::Topic(topic), &changes).await?;
    }
    Ok(())
}

/// Undoes [`set`], unless a replica is still moving. Leaves other people's throttles alone.
pub async fn remove_if_nothing_moves(client: &Client) -> Result<()> {
    if !are_rates_for_reassignment(&fetch_cluster_rates(client).await?) {
        return Ok(());
    }
    let snapshot = ClusterSnapshot::fetch(client).await?;
    if !snapshot.is_nothing_moving() {
        return Ok(());
    }
    let deletions = THROTTLED_REPLICAS_SETTINGS.map(|name| (name, None));
    for (topic, lists) in fetch_throttled_topics(client, &snapshot.topic_names()).await? {
        if throttles_all_replicas(&lists) == Some(true) {
            alter_with_retries(client, ConfigResource::Topic(&topic), &deletions).await?;
        }
    }
    // The rates go last, so that a run after an interruption still recognizes the throttle.
    set_cluster_rates(client, None).await
}

/// Returns the topics that were throttled by [`set`], or by Kafka's reassignment tool.
pub async fn find_topics_throttled_for_reassignment(
    client: &Client,
    snapshot: &ClusterSnapshot,
) -> Result<Vec<String>> {
    let rates_are_ours = are_rates_for_reassignment(&fetch_cluster_rates(client).await?);
    let throttled = fetch_throttled_topics(client, &snapshot.topic_names()).await?;
    Ok(throttled
        .into_iter()
        .filter(|(_, lists)| is_throttled_for_reassignment(lists, rates_are_ours))
        .map(|(topic, _)| topic)
        .collect())
}

async fn fetch_cluster_rates(client: &Client) -> Result<Overrides> {
    let mut settings = client.backoff().retry(|| client.describe_settings(ConfigResource::Cluster)).await?;
    settings.retain(|setting| RATE_SETTINGS.iter().any(|rate| rate.setting.name == setting.name));
    Ok(to_overrides(settings))
}

/// Returns the members of `topics` that have a list of throttled replicas, each with both of its lists.
async fn fetch_throttled_topics(client: &Client, topics: &[&str]) -> Result<Vec<(String, Overrides)>> {
    let settings =
        client.backoff().retry(|| client.describe_topic_settings(topics, &THROTTLED_REPLICAS_SETTINGS)).await?;
    let lists = settings.into_iter().map(|(topic, lists)| (topic, to_overrides(lists)));
    Ok(lists.filter(|(_, lists)| throttles_all_replicas(lists).is_some()).collect())
}

fn to_overrides(settings: Vec<SettingDescription>) -> Overrides {
    settings.into_iter().filter_map(|setting| Some((setting.name, setting.value?))).collect()
}

/// Sets the cluster-wide rates, or with `None` deletes them.
async fn set_cluster_rates(client: &Client, rate: Option<u64>) -> Result<()> {
    let rates = rate.map(rates_for_reassignment).unwrap_or_default();
    let names = RATE_SETTINGS.iter().map(|overridable| overridable.setting.name);
    let changes = Vec::from_iter(names.map(|name| (name, rates.get(name).map(String::as_str))));
    alter_with_retries(client, ConfigResource::Cluster, &changes).await
}

async fn alter_with_retries(
    client: &Client,
    resource: ConfigResource<'_>,
    changes: &[(&str, Option<&str>)],
) -> Result<()> {
    client.backoff().retry(|| client.alter_settings(resource, changes)).await.context("cannot change the throttle")
}
