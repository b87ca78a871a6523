//! What a broker that starts may lack of the data of its last life.

use std::collections::BTreeSet;

use floodmark_metadata::decide::MAX_PARTITIONS_PER_DECISION;
use floodmark_metadata::{Image, Loss, Losses};
use floodmark_storage::{Ending, LogName, Recovered, Shortfall};
use floodmark_wire::{BrokerEpoch, DirectoryId, NodeId};

/// The replicas of broker `id` for which no log was found. Each was never written to, or was in a directory that is
/// gone, and nothing says which.
pub fn missing_logs(recovered: &Recovered, image: &Image, id: NodeId) -> Vec<LogName> {
    let found = BTreeSet::from_iter(recovered.logs.iter().map(|(log, _)| log.name().id));
    let missing = image.partitions().filter(|(at, partition)| partition.replicas.contains(&id) && !found.contains(at));
    missing.filter_map(|(id, _)| Some(LogName { id, topic: image.topic(id.topic)?.name.clone() })).collect()
}

/// `previous` are the directories of the last life, and `present` those of this one.
pub fn losses(recovered: &Recovered, missing: &[LogName], previous: &[DirectoryId], present: &[DirectoryId]) -> Losses {
    let mut of_all_logs = match recovered.last_life.map(|life| life.ending) {
        Some(Ending::Clean) => None,
        Some(Ending::Killed) => Some(Loss::Unlikely),
        Some(Ending::Rebooted) => Some(Loss::Unsynced),
        None => Some(Loss::Unknown),
    };
    let mut some: Vec<_> = (recovered.shortfalls.iter())
        .map(|(&id, shortfall)| (id, if *shortfall == Shortfall::Torn { Loss::Unknown } else { Loss::Certain }))
        .collect();
    let of_missing = match previous.iter().all(|directory| present.contains(directory)) {
        true => recovered.may_lack_logs.then_some(Loss::Unknown),
        false => Some(Loss::Certain),
    };
    let unexplained = missing.iter().filter(|name| !recovered.shortfalls.contains_key(&name.id));
    some.extend(unexplained.filter_map(|name| Some((name.id, of_missing?))));
    // One record names only so many. The rest are taken to be no better than the worst of them.
    some.sort_by_key(|&(_, loss)| std::cmp::Reverse(loss));
    of_all_logs = of_all_logs.max(some.get(MAX_PARTITIONS_PER_DECISION).map(|&(_, loss)| loss));
    Losses { of_all_logs, of_some_logs: some.into_iter().take(MAX_PARTITIONS_PER_DECISION).collect() }
}

/// Whether the directories are a copy from before the broker's last registration. Both the marker of their last life and
/// their note of the metadata must say so, since one file alone may have been put back.
pub fn has_missed_a_life(recovered: &Recovered, noted_version: Option<u64>, registered: Option<BrokerEpoch>) -> bool {
    let (Some(life), Some(noted_version), Some(registered)) = (recovered.last_life, noted_version, registered) else {
        return false;
    };
    // A broker's epoch is the version at which it registered.
    life.epoch < registered && noted_version < registered.0 as u64
}

/// Only now is it known which of them were simply deleted.
pub fn report_lost_logs(recovered: &Recovered, image: &Image) {
    for (&id, shortfall) in recovered.shortfalls.iter().filter(|(id, _)| image.partition(**id).is_some()) {
        if let (Shortfall::Lost { expected, found }, Some(topic)) = (shortfall, image.topic(id.topic)) {
            let name = LogName { id, topic: topic.name.clone() };
            tracing::error!(
                "{name} held records up to offset {expected}, and now ends at {found}; it cannot be elected until it has them again"
            );
        }
    }
}
