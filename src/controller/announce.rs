//! What an operator would want to hear of a committed batch.

use floodmark_config::{Support, check_topic_setting};
use floodmark_metadata::{BrokerState, Change, Image, Record, Topic, is_internal_topic};

pub fn announce(before: &Image, after: &Image, changes: &[Change]) {
    for broker in after.brokers() {
        match (broker.life().is_active(before), broker.state) {
            (false, BrokerState::Active) => tracing::info!("broker {} is active", broker.id),
            (true, BrokerState::Stopped) => tracing::info!("broker {} is stopping", broker.id),
            (true, BrokerState::Fenced) => tracing::warn!("broker {} has gone silent, and is fenced", broker.id),
            _ => {}
        }
    }
    let mut leaderless = 0;
    for change in changes {
        match change {
            Change::Put(Record::Topic(topic)) if before.topic(topic.id).is_none() => {
                note_settings_without_effect(topic)
            }
            Change::Put(Record::Partition(id, new)) if new.leader.is_none() => {
                leaderless += usize::from(before.partition(*id).is_some_and(|old| old.leader.is_some()));
            }
            _ => {}
        }
    }
    // With no broker active, the whole cluster is starting or stopping.
    if leaderless > 0 && after.active_brokers().next().is_some() {
        tracing::warn!("{leaderless} partition(s) have no leader until a replica with all their records is back");
    }
}

fn note_settings_without_effect(topic: &Topic) {
    let settings = topic.overrides.iter().filter_map(|(name, value)| check_topic_setting(name, value).ok());
    let names: Vec<_> =
        settings.filter(|(setting, _)| setting.support == Support::NoEffect).map(|(setting, _)| setting.name).collect();
    if !names.is_empty() && !is_internal_topic(&topic.name) {
        tracing::warn!("topic {} sets {}, which Floodmark stores but does not act on", topic.name, names.join(", "));
    }
}
