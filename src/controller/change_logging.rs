//! The log lines that tell an operator what a committed batch has changed.

use floodmark_config::{OverrideScope, Overrides};
use floodmark_metadata::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, is_internal_topic};

/// The most partitions of each kind, elected or leaderless, that are logged by name for one batch.
const MAX_NAMED_PARTITIONS: usize = 10;

/// Logs the brokers that have come or gone, the partitions with a new leader or none, and new settings that have no
/// effect.
pub fn log_committed_changes(before: &MetadataImage, after: &MetadataImage, changes: &[MetadataChange]) {
    for broker in after.brokers() {
        let was_active = broker.id_and_epoch().is_active(before);
        match (was_active, broker.state) {
            (false, BrokerState::Active) | (true, BrokerState::Stopped | BrokerState::Unregistered) => {
                tracing::info!("broker {} {}", broker.id, broker.state.describe_transition())
            }
            (true, BrokerState::Silent | BrokerState::Fenced) => {
                tracing::warn!("broker {} {}, and is fenced", broker.id, broker.state.describe_transition())
            }
            _ => {}
        }
    }
    log_new_leaders(before, after, changes);
    let mut leaderless = Vec::new();
    for change in changes {
        match change {
            MetadataChange::Put(MetadataRecord::Topic(topic)) if !is_internal_topic(&topic.name) => {
                let old = before.topic(topic.id).map(|old| &old.overrides);
                warn_of_settings_without_effect(
                    &format!("topic {}", topic.name),
                    OverrideScope::Topic,
                    old,
                    &topic.overrides,
                );
            }
            MetadataChange::Put(MetadataRecord::FormatLevel(level)) if before.cluster_id.is_some() => {
                tracing::info!("the format level is now {level}")
            }
            MetadataChange::Put(MetadataRecord::Settings(new)) => {
                warn_of_settings_without_effect(
                    "the cluster",
                    OverrideScope::Cluster,
                    Some(&before.settings.overrides),
                    &new.overrides,
                );
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) if new.leader.is_none() => {
                if let Some(topic) = after.topic(id.topic) {
                    leaderless.push((&topic.name, id.index, new));
                }
            }
            _ => {}
        }
    }
    // With no broker active, the whole cluster is starting or stopping, and leaderless partitions are expected.
    if after.active_brokers().next().is_some() {
        for (topic, index, partition) in leaderless.iter().take(MAX_NAMED_PARTITIONS) {
            tracing::warn!("{topic}-{index} has no leader, and waits {}", partition.describe_wait_for_leader());
        }
        if let Some(more @ 1..) = leaderless.len().checked_sub(MAX_NAMED_PARTITIONS) {
            tracing::warn!(
                "{more} more partitions have no leader; `floodmark topics describe` says whom they wait for"
            );
        }
    }
}

/// Logs the partitions whose leadership has moved to another broker. A new partition's first leader is left out.
fn log_new_leaders(before: &MetadataImage, after: &MetadataImage, changes: &[MetadataChange]) {
    let mut elections = 0;
    for change in changes {
        if let MetadataChange::Put(MetadataRecord::Partition(id, new)) = change
            && let Some(leader) = new.leader
            && before.partition(*id).is_some_and(|old| old.leader != new.leader)
            && let Some(topic) = after.topic(id.topic)
        {
            elections += 1;
            if elections <= MAX_NAMED_PARTITIONS {
                tracing::info!("broker {leader} leads {}-{}, in epoch {}", topic.name, id.index, new.leader_epoch);
            }
        }
    }
    if elections > MAX_NAMED_PARTITIONS {
        tracing::info!("{} more partitions have a new leader", elections - MAX_NAMED_PARTITIONS);
    }
}

fn warn_of_settings_without_effect(owner: &str, scope: OverrideScope, old: Option<&Overrides>, new: &Overrides) {
    let is_new = |name: &&String| old.is_none_or(|old| old.get(*name) != new.get(*name));
    let names: Vec<&str> =
        new.keys().filter(is_new).filter(|name| scope.is_without_effect(name)).map(String::as_str).collect();
    if !names.is_empty() {
        tracing::warn!("{owner} sets {}, which Floodmark stores but does not act on", names.join(", ").escape_debug());
    }
}
