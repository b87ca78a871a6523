//! What an operator would want to hear of a committed batch.

use floodmark_config::{Overrides, Scope, Support};
use floodmark_metadata::{BrokerState, Change, Image, Record, is_internal_topic};

/// One batch names this many of the partitions that it leaves without a leader.
const MAX_NAMED_PARTITIONS: usize = 10;

pub fn announce(before: &Image, after: &Image, changes: &[Change]) {
    for broker in after.brokers() {
        match (broker.life().is_active(before), broker.state) {
            (false, BrokerState::Active) | (true, BrokerState::Stopped | BrokerState::Unregistered) => {
                tracing::info!("broker {} {}", broker.id, broker.state.news())
            }
            (true, BrokerState::Silent | BrokerState::Fenced) => {
                tracing::warn!("broker {} {}, and is fenced", broker.id, broker.state.news())
            }
            _ => {}
        }
    }
    let mut waiting = Vec::new();
    for change in changes {
        match change {
            Change::Put(Record::Topic(topic)) if !is_internal_topic(&topic.name) => {
                let old = before.topic(topic.id).map(|old| &old.overrides);
                note_settings_without_effect(&format!("topic {}", topic.name), Scope::Topic, old, &topic.overrides);
            }
            Change::Put(Record::FormatLevel(level)) if before.cluster_id.is_some() => {
                tracing::info!("the format level is now {level}")
            }
            Change::Put(Record::Settings(new)) => {
                note_settings_without_effect(
                    "the cluster",
                    Scope::Cluster,
                    Some(&before.settings.overrides),
                    &new.overrides,
                );
            }
            Change::Put(Record::Partition(id, new)) if new.leader.is_none() => {
                waiting.extend(after.topic(id.topic).map(|topic| (&topic.name, id.index, new)));
            }
            _ => {}
        }
    }
    // With no broker active, the whole cluster is starting or stopping.
    if after.active_brokers().next().is_some() {
        for (topic, index, partition) in waiting.iter().take(MAX_NAMED_PARTITIONS) {
            tracing::warn!("{topic}-{index} has no leader, and waits {}", partition.describe_wait());
        }
        if let Some(more @ 1..) = waiting.len().checked_sub(MAX_NAMED_PARTITIONS) {
            tracing::warn!(
                "{more} more partitions have no leader; `floodmark topics describe` says whom they wait for"
            );
        }
    }
}

fn note_settings_without_effect(owner: &str, scope: Scope, old: Option<&Overrides>, new: &Overrides) {
    let is_new = |name: &&String| old.is_none_or(|old| old.get(*name) != new.get(*name));
    let is_without_effect =
        |name: &&String| scope.find(name).is_ok_and(|found| found.setting.support == Support::NoEffect);
    let names: Vec<&str> = new.keys().filter(is_new).filter(is_without_effect).map(String::as_str).collect();
    if !names.is_empty() {
        tracing::warn!("{owner} sets {}, which Floodmark stores but does not act on", names.join(", "));
    }
}
