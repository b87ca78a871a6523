//! Works out what an administrative decision has changed, from the records that it has put and removed. So a retry or a
//! dry run, which changes nothing, leaves no event.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_config::{OverrideScope, Overrides};
use floodmark_security::{AccessEntry, AccessKey};
use floodmark_wire::{NodeId, PartitionId, TopicId};

use super::{AdminAction, AdminChange, ValueChange};
use crate::{BrokerState, MetadataChange, MetadataImage, MetadataRecord, OverridesOwner, Partition, Topic};

const HIDDEN: &str = "(hidden)";

/// Compares the metadata before and after one decision.
struct ChangeFinder<'a> {
    before: &'a MetadataImage,
    after: &'a MetadataImage,
    found: Vec<AdminChange>,
    /// The values that many records contribute to one change, by its action and its topic if it has one.
    grouped: BTreeMap<(AdminAction, Option<TopicId>), Vec<ValueChange>>,
}

pub(crate) fn find_admin_changes(
    before: &MetadataImage,
    after: &MetadataImage,
    changes: &[MetadataChange],
) -> Vec<AdminChange> {
    let mut finder = ChangeFinder { before, after, found: Vec::new(), grouped: BTreeMap::new() };
    for change in changes {
        finder.examine(change);
    }
    let ChangeFinder { mut found, grouped, .. } = finder;
    for ((action, topic), values) in grouped {
        let topic = topic.and_then(|id| after.topic(id)).map(|topic| topic.name.clone());
        found.push(AdminChange { topic, values, ..AdminChange::new(action) });
    }
    found
}

impl ChangeFinder<'_> {
    fn examine(&mut self, change: &MetadataChange) {
        let before = self.before;
        match change {
            MetadataChange::Put(MetadataRecord::Topic(topic)) => self.examine_topic(topic),
            MetadataChange::RemoveTopic(id) => {
                let Some(topic) = before.topic(*id) else { return };
                let values = topic_values(before, topic).map(|(name, value)| ValueChange::removed(name, value));
                self.found.push(AdminChange::of_topic(AdminAction::DeleteTopic, &topic.name).with_values(values));
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) => {
                if let Some(old) = before.partition(*id) {
                    self.examine_partition(*id, old, new);
                }
            }
            MetadataChange::Put(MetadataRecord::Settings(new)) => {
                let change = AdminChange::new(AdminAction::ChangeSettings);
                self.examine_settings(change, OverrideScope::Cluster, &before.settings.overrides, &new.overrides);
            }
            MetadataChange::Put(MetadataRecord::Overrides(owner, _)) | MetadataChange::RemoveOverrides(owner) => {
                let action = AdminAction::ChangeSettings;
                let change = match owner {
                    OverridesOwner::Broker(id) => AdminChange::of_node(action, *id),
                    OverridesOwner::Group(id) => AdminChange::of_group(action, id),
                    OverridesOwner::Subscription(name) => AdminChange::new(AdminAction::ChangeSubscription)
                        .with_values([ValueChange::new("name", None::<&str>, Some(name))]),
                };
                self.examine_settings(change, owner.scope(), before.overrides(owner), self.after.overrides(owner));
            }
            MetadataChange::Put(MetadataRecord::Access(entry)) => self.examine_access(entry.key(), Some(entry)),
            MetadataChange::RemoveAccess(key) => self.examine_access(key.clone(), None),
            MetadataChange::Put(MetadataRecord::Broker(broker)) if broker.state == BrokerState::Unregistered => {
                self.found.push(AdminChange::of_node(AdminAction::UnregisterBroker, broker.id));
            }
            MetadataChange::Put(MetadataRecord::FormatLevel(level)) => {
                let value = ValueChange::new("level", Some(before.format_level), Some(level));
                self.found.push(AdminChange::new(AdminAction::RaiseFormatLevel).with_values([value]));
            }
            MetadataChange::Put(_) | MetadataChange::RemoveEvent(_) => {}
        }
    }

    fn examine_topic(&mut self, new: &Topic) {
        let change = |action| AdminChange::of_topic(action, &new.name);
        let Some(old) = self.before.topic(new.id) else {
            let values = topic_values(self.after, new).map(|(name, value)| ValueChange::added(name, value));
            self.found.push(change(AdminAction::CreateTopic).with_values(values));
            return;
        };
        if old.partition_count != new.partition_count {
            let value = ValueChange::new("partitions", Some(old.partition_count), Some(new.partition_count));
            self.found.push(change(AdminAction::AddPartitions).with_values([value]));
        }
        self.examine_settings(
            change(AdminAction::ChangeSettings),
            OverrideScope::Topic,
            &old.overrides,
            &new.overrides,
        );
    }

    fn examine_partition(&mut self, id: PartitionId, old: &Partition, new: &Partition) {
        let (action, value) = if old.target_replicas() != new.target_replicas() {
            let goes_back = old.original_replicas() == new.target_replicas();
            let action = if goes_back { AdminAction::CancelReassignment } else { AdminAction::Reassign };
            let [from, to] = [old, new].map(|partition| Some(list_replicas(partition.target_replicas())));
            (action, ValueChange::of_partition(id.index, from, to))
        } else if old.leader != new.leader {
            (AdminAction::ElectLeaders, ValueChange::of_partition(id.index, old.leader, new.leader))
        } else {
            return;
        };
        self.grouped.entry((action, Some(id.topic))).or_default().push(value);
    }

    fn examine_settings(&mut self, change: AdminChange, scope: OverrideScope, old: &Overrides, new: &Overrides) {
        let names = BTreeSet::from_iter(old.keys().chain(new.keys()));
        let changed = names.into_iter().filter(|&name| old.get(name) != new.get(name));
        let change = change.with_values(changed.map(|name| {
            let [from, to] = [old, new].map(|overrides| Some(scope.shown_value(name, overrides.get(name)?)));
            ValueChange::new(name, from, to)
        }));
        self.found.extend(change.unless_without_values());
    }

    fn examine_access(&mut self, key: AccessKey, new: Option<&AccessEntry>) {
        let old = self.before.access.get(key.clone());
        if old.as_ref() == new {
            return;
        }
        let action = match key {
            AccessKey::Acl(_) => AdminAction::ChangeAcls,
            AccessKey::User(..) => AdminAction::ChangeUsers,
            AccessKey::Quota(..) => AdminAction::ChangeQuotas,
            AccessKey::Token(_) => AdminAction::ChangeDelegationTokens,
        };
        let value_of = |entry: &AccessEntry| match entry {
            AccessEntry::Acl(_) => "set".to_owned(),
            AccessEntry::User(..) => HIDDEN.to_owned(),
            AccessEntry::Quota(.., bits) => f64::from_bits(*bits).to_string(),
            AccessEntry::Token(token) => format!("owner {}, expiry timestamp {}", token.owner, token.expires_ms),
        };
        let value = ValueChange::new(key, old.as_ref().map(value_of), new.map(value_of));
        self.grouped.entry((action, None)).or_default().push(value);
    }
}

/// What it takes to create the topic again.
fn topic_values<'a>(image: &MetadataImage, topic: &'a Topic) -> impl Iterator<Item = (&'a str, String)> + use<'a> {
    let first = image.partition(PartitionId::new(topic.id, 0));
    let replication_factor = first.map_or(0, |partition| partition.target_replicas().len());
    let layout = [
        ("id", topic.id.to_string()),
        ("partitions", topic.partition_count.to_string()),
        ("replication factor", replication_factor.to_string()),
    ];
    let settings = topic.overrides.iter();
    let settings = settings.map(|(name, value)| (&**name, value.to_string()));
    layout.into_iter().chain(settings)
}

fn list_replicas(replicas: &[NodeId]) -> String {
    Vec::from_iter(replicas.iter().map(NodeId::to_string)).join(",")
}
