//! Setting and lifting Kafka's replication throttles.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, ConfigResource};
use floodmark_config::table::{FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, RATE_SETTINGS};

use crate::cli::snapshot::ClusterSnapshot;

const THROTTLED_REPLICAS_SETTINGS: [&str; 2] =
    [LEADER_THROTTLED_REPLICAS.setting.name, FOLLOWER_THROTTLED_REPLICAS.setting.name];
const ALL_REPLICAS: &str = "*";

/// The rate is the cluster's, so that it also holds for a broker that is down just now.
pub async fn set(client: &Client, topics: &BTreeSet<&str>, rate: u64) -> Result<()> {
    let (rates, lists) = (
        fetch_cluster_rates(client).await?,
        fetch_throttled_topics(client, &Vec::from_iter(topics.iter().copied())).await?,
    );
    let is_free = rates.is_empty() && lists.is_empty();
    ensure!(
        is_free || were_set_by_this_tool(&rates) && lists.iter().all(|(_, is_whole)| *is_whole),
        "--throttle would replace throttle settings of the cluster or of a topic; leave it out, or delete those"
    );
    set_cluster_rates(client, Some(&rate.to_string())).await?;
    for topic in topics {
        alter_with_retries(
            client,
            ConfigResource::Topic(topic),
            &THROTTLED_REPLICAS_SETTINGS.map(|name| (name, Some(ALL_REPLICAS))),
        )
        .await?;
    }
    Ok(())
}

/// Undoes [`set`], unless something is still moving.
pub async fn remove_if_nothing_moves(client: &Client) -> Result<()> {
    if !were_set_by_this_tool(&fetch_cluster_rates(client).await?) {
        return Ok(());
    }
    let survey = ClusterSnapshot::fetch(client).await?;
    if !survey.is_nothing_moving() {
        return Ok(());
    }
    for (topic, _) in
        fetch_throttled_topics(client, &survey.topic_names()).await?.iter().filter(|(_, is_whole)| *is_whole)
    {
        alter_with_retries(client, ConfigResource::Topic(topic), &THROTTLED_REPLICAS_SETTINGS.map(|name| (name, None)))
            .await?;
    }
    set_cluster_rates(client, None).await
}

/// The topics that [`set`] or Kafka's tool has throttled. One that an operator has throttled for good is not.
pub async fn find_topics_throttled_for_reassignment(client: &Client, survey: &ClusterSnapshot) -> Result<Vec<String>> {
    let (is_ours, lists) = (
        were_set_by_this_tool(&fetch_cluster_rates(client).await?),
        fetch_throttled_topics(client, &survey.topic_names()).await?,
    );
    Ok(lists.into_iter().filter(|(_, is_whole)| is_ours || !is_whole).map(|(topic, _)| topic).collect())
}

/// Nothing else sets all three for the cluster, and to the same value.
fn were_set_by_this_tool(rates: &[String]) -> bool {
    rates.len() == RATE_SETTINGS.len() && rates.iter().all(|rate| *rate == rates[0])
}

async fn fetch_cluster_rates(client: &Client) -> Result<Vec<String>> {
    let all = client.backoff().retry(|| client.describe_settings(ConfigResource::Cluster)).await?;
    let rates = all.into_iter().filter(|each| RATE_SETTINGS.iter().any(|rate| rate.setting.name == each.name));
    Ok(rates.filter_map(|each| each.value).collect())
}

/// Those of `topics` that have a list, each with whether both name every replica.
async fn fetch_throttled_topics(client: &Client, topics: &[&str]) -> Result<Vec<(String, bool)>> {
    let all = client.backoff().retry(|| client.describe_topic_settings(topics, &THROTTLED_REPLICAS_SETTINGS)).await?;
    let throttled = all
        .into_iter()
        .filter(|(_, lists)| lists.iter().any(|list| list.value.as_ref().is_some_and(|value| !value.is_empty())));
    Ok(throttled
        .map(|(topic, lists)| (topic, lists.iter().all(|list| list.value.as_deref() == Some(ALL_REPLICAS))))
        .collect())
}

async fn set_cluster_rates(client: &Client, rate: Option<&str>) -> Result<()> {
    alter_with_retries(
        client,
        ConfigResource::Cluster,
        &Vec::from_iter(RATE_SETTINGS.iter().map(|each| (each.setting.name, rate))),
    )
    .await
}

async fn alter_with_retries(
    client: &Client,
    owner: ConfigResource<'_>,
    changes: &[(&str, Option<&str>)],
) -> Result<()> {
    client.backoff().retry(|| client.alter_settings(owner, changes)).await.context("cannot change the throttle")
}
