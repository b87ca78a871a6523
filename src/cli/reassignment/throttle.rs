//! Setting and removing Kafka's replication throttles for the duration of a plan.
//!
//! This tool sets the three rates as cluster-wide defaults, and sets the throttled replicas of each affected topic to
//! `*`. It makes the rate for moves between log directories one byte per second higher than the other two. No operator
//! would choose that, so it is how a later run recognizes the throttle as its own.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, ConfigResource};
use floodmark_config::table::{
    FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_RATE, LEADER_THROTTLED_REPLICAS,
    LOG_DIR_MOVE_RATE, RATE_SETTINGS,
};

use crate::cli::snapshot::ClusterSnapshot;

const THROTTLED_REPLICAS_SETTINGS: [&str; 2] =
    [LEADER_THROTTLED_REPLICAS.setting.name, FOLLOWER_THROTTLED_REPLICAS.setting.name];
const ALL_REPLICAS: &str = "*";

/// The throttle rates that are set cluster-wide, by the name of their setting.
type ClusterRates = BTreeMap<String, String>;

/// Throttles the replication of `topics` to `rate` bytes per second. The rate is set cluster-wide, so that it also
/// applies to a broker that is down at the moment. Fails rather than replace a throttle that someone else has set.
pub async fn set(client: &Client, topics: &BTreeSet<&str>, rate: u64) -> Result<()> {
    let rates = fetch_cluster_rates(client).await?;
    let throttled = fetch_throttled_topics(client, &Vec::from_iter(topics.iter().copied())).await?;
    let is_unthrottled = rates.is_empty() && throttled.is_empty();
    let is_own_throttle =
        were_set_by_this_tool(&rates) && throttled.iter().all(|(_, covers_all_replicas)| *covers_all_replicas);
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
    if !were_set_by_this_tool(&fetch_cluster_rates(client).await?) {
        return Ok(());
    }
    let snapshot = ClusterSnapshot::fetch(client).await?;
    if !snapshot.is_nothing_moving() {
        return Ok(());
    }
    let deletions = THROTTLED_REPLICAS_SETTINGS.map(|name| (name, None));
    for (topic, covers_all_replicas) in fetch_throttled_topics(client, &snapshot.topic_names()).await? {
        if covers_all_replicas {
            alter_with_retries(client, ConfigResource::Topic(&topic), &deletions).await?;
        }
    }
    // The rates go last, so that a run after an interruption still recognizes the throttle.
    set_cluster_rates(client, None).await
}

/// Returns the topics that were throttled by [`set`], or by Kafka's reassignment tool, which lists single replicas. A
/// topic with `*` and someone else's rates was throttled permanently by an operator, and is left out.
pub async fn find_topics_throttled_for_reassignment(
    client: &Client,
    snapshot: &ClusterSnapshot,
) -> Result<Vec<String>> {
    let rates_are_ours = were_set_by_this_tool(&fetch_cluster_rates(client).await?);
    let throttled = fetch_throttled_topics(client, &snapshot.topic_names()).await?;
    Ok(throttled
        .into_iter()
        .filter(|(_, covers_all_replicas)| rates_are_ours || !covers_all_replicas)
        .map(|(topic, _)| topic)
        .collect())
}

/// The cluster-wide settings by which [`set`] throttles to `rate`.
fn rates_of_this_tool(rate: u64) -> ClusterRates {
    let rate = rate.min(i64::MAX as u64 - 1);
    let rates = [(&LEADER_THROTTLED_RATE, rate), (&FOLLOWER_THROTTLED_RATE, rate), (&LOG_DIR_MOVE_RATE, rate + 1)];
    rates.into_iter().map(|(overridable, rate)| (overridable.setting.name.to_owned(), rate.to_string())).collect()
}

fn were_set_by_this_tool(rates: &ClusterRates) -> bool {
    let leader_rate = rates.get(LEADER_THROTTLED_RATE.setting.name).and_then(|rate| rate.parse().ok());
    leader_rate.is_some_and(|rate| *rates == rates_of_this_tool(rate))
}

async fn fetch_cluster_rates(client: &Client) -> Result<ClusterRates> {
    let settings = client.backoff().retry(|| client.describe_settings(ConfigResource::Cluster)).await?;
    let rates =
        settings.into_iter().filter(|setting| RATE_SETTINGS.iter().any(|rate| rate.setting.name == setting.name));
    Ok(rates.filter_map(|setting| Some((setting.name, setting.value?))).collect())
}

/// Returns the members of `topics` that have a list of throttled replicas, each with whether both of its lists are `*`.
async fn fetch_throttled_topics(client: &Client, topics: &[&str]) -> Result<Vec<(String, bool)>> {
    let settings =
        client.backoff().retry(|| client.describe_topic_settings(topics, &THROTTLED_REPLICAS_SETTINGS)).await?;
    let throttled = settings
        .into_iter()
        .filter(|(_, lists)| lists.iter().any(|list| list.value.as_ref().is_some_and(|value| !value.is_empty())));
    Ok(throttled
        .map(|(topic, lists)| (topic, lists.iter().all(|list| list.value.as_deref() == Some(ALL_REPLICAS))))
        .collect())
}

/// Sets the cluster-wide rates, or with `None` deletes them.
async fn set_cluster_rates(client: &Client, rate: Option<u64>) -> Result<()> {
    let rates = rate.map(rates_of_this_tool).unwrap_or_default();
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
