//! Who leads a partition when brokers come and go.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::table::MIN_INSYNC_REPLICAS;
use floodmark_wire::{ApiError, EpochEnd, LeaderEpoch, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::{BrokerLife, Decision, Draft};
use crate::{Broker, Image, Loss, Partition, Record, Topic};

/// Brings every partition into line with the brokers' records, or as many as fit into the draft.
pub fn sweep(draft: &mut Draft<'_>) {
    let image = draft.image().clone();
    if image.brokers().all(|broker| broker.is_swept) {
        return;
    }
    for topic in image.topics() {
        for (index, old) in image.partitions_of(topic.id, 0) {
            if draft.is_full() {
                return;
            }
            let new = settle(&image, topic, old);
            if new != **old {
                draft.update_partition(PartitionId::new(topic.id, index), old, new);
            }
        }
    }
    for broker in image.brokers().filter(|broker| !broker.is_swept) {
        draft.put(Record::Broker(Arc::new(Broker { loss: None, is_swept: true, ..Broker::clone(broker) })));
    }
}

fn settle(image: &Image, topic: &Topic, old: &Partition) -> Partition {
    let is_active = |id: &NodeId| image.active_broker(*id).is_some();
    let loss = |id: &NodeId| image.broker(*id).and_then(|broker| broker.loss);
    let mut new = old.clone();
    new.set_in_sync_replicas(old.in_sync_replicas.iter().copied().filter(is_active).collect());

    // Elected first, a replica that lost its tail would make the intact ones cut acknowledged records to match.
    new.last_known_replicas.extend(new.eligible_replicas.extract_if(.., |id| loss(id).is_some()));
    new.last_known_replicas.retain(|id| loss(id) != Some(Loss::Everything));

    let first_among =
        |candidates: &[NodeId]| old.replicas.iter().copied().filter(is_active).find(|id| candidates.contains(id));
    new.leader = old.leader.filter(is_active).or_else(|| first_among(&new.in_sync_replicas));
    if new.leader.is_none() {
        new.leader = first_among(&new.eligible_replicas);
        new.set_in_sync_replicas(new.leader.into_iter().collect());
    }

    // Eligibility rests on the high watermark standing still under the old minimum, so it cannot outlive that.
    let min_isr = effective_min_isr(image, topic, &old.replicas);
    if new.leader.is_some() && min_isr != new.min_isr {
        new.min_isr = min_isr;
        new.eligible_replicas.clear();
        new.last_known_replicas.clear();
    }
    new
}

/// The topic's own setting, or else the strictest of its replicas' brokers; and never more than there are replicas.
pub(super) fn effective_min_isr(image: &Image, topic: &Topic, replicas: &[NodeId]) -> u32 {
    let of_topic = topic.overrides.get(MIN_INSYNC_REPLICAS.setting.name).and_then(|value| value.parse().ok());
    let of_brokers = || replicas.iter().filter_map(|&id| Some(image.broker(id)?.default_min_isr)).max();
    of_topic.or_else(of_brokers).unwrap_or(1).min(replicas.len() as u32)
}

impl Partition {
    pub fn is_under_min_isr(&self) -> bool {
        self.in_sync_replicas.len() < self.min_isr as usize
    }

    pub(super) fn set_in_sync_replicas(&mut self, members: Vec<NodeId>) {
        let former = std::mem::replace(&mut self.in_sync_replicas, members);
        self.eligible_replicas.extend(former);
        let is_frozen = self.is_under_min_isr();
        for outsiders in [&mut self.eligible_replicas, &mut self.last_known_replicas] {
            outsiders.retain(|id| is_frozen && !self.in_sync_replicas.contains(id));
        }
    }
}

/// Whether nobody is known to hold every committed record, so that the replicas' logs must decide who leads.
/// That is how a cluster returns after all of its nodes were killed.
pub fn awaits_log_comparison(partition: &Partition) -> bool {
    partition.leader.is_none()
        && partition.eligible_replicas.is_empty()
        && (!partition.last_known_replicas.is_empty() || partition.replicas.len() == 1)
}

/// The reports that a controller has heard. They are not stored: brokers repeat them until there is a leader.
#[derive(Default)]
pub struct LogReports(BTreeMap<PartitionId, Vec<Report>>);

struct Report {
    broker: BrokerLife,
    leader_epoch: LeaderEpoch,
    end: EpochEnd,
}

/// Where a broker's logs end, for the partitions that await a comparison in the given leader epochs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportLogs {
    pub broker: BrokerLife,
    pub logs: Vec<(PartitionId, LeaderEpoch, EpochEnd)>,
}

impl Decision for ReportLogs {
    type Reply = ();

    fn decide(self, draft: &mut Draft<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        for (id, leader_epoch, end) in self.logs {
            let Some(old) = image.partition(id).filter(|partition| awaits_log_comparison(partition)) else { continue };
            let reports = draft.reports.0.entry(id).or_default();
            reports.retain(|report| report.broker != self.broker);
            reports.push(Report { broker: self.broker, leader_epoch, end });
            reports.retain(|report| report.leader_epoch == old.leader_epoch && report.broker.is_active(&image));
            if let Some(leader) = most_complete(&image, old, reports) {
                draft.reports.0.remove(&id);
                let mut new = Partition {
                    leader: Some(leader),
                    lossy_epoch: Some(old.leader_epoch.next()),
                    ..Partition::clone(old)
                };
                new.set_in_sync_replicas(vec![leader]);
                draft.update_partition(id, old, new);
            }
        }
        Ok(())
    }
}

/// The replica with the best log, once every last-known replica and every live one has reported.
fn most_complete(image: &Image, partition: &Partition, reports: &[Report]) -> Option<NodeId> {
    let must_report = |id: &NodeId| partition.last_known_replicas.contains(id) || image.active_broker(*id).is_some();
    let end_of = |id| reports.iter().find(|report| report.broker.id == id).map(|report| (report.end, id));
    let ends: Vec<_> = partition.replicas.iter().copied().filter(must_report).map(end_of).collect::<Option<_>>()?;
    // Another replica's later epoch proves nothing: it may be a dead branch, beside records that were committed since.
    let last_known = ends.iter().filter(|(_, id)| partition.last_known_replicas.contains(id));
    let trusted_epoch = last_known.map(|(end, _)| end.epoch).max();
    let candidates = ends.into_iter().filter(|(end, _)| trusted_epoch.is_none_or(|epoch| end.epoch == epoch));
    candidates.rev().max_by_key(|&(end, _)| end).map(|(_, id)| id)
}
