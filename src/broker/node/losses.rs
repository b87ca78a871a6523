//! What a broker that starts may lack of the data of its last life.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_metadata::decide::MAX_PARTITIONS_PER_DECISION;
use floodmark_metadata::{Image, Loss, Losses};
use floodmark_storage::{Ending, LogName, Recovered, Shortfall};
use floodmark_wire::{DirectoryId, NodeId};

use super::older_copies::OlderCopies;

/// The replicas of broker `id` for which no log was found. Each was never written to, or was in a directory that is
/// gone, and nothing says which.
pub fn missing_logs(recovered: &Recovered, image: &Image, id: NodeId) -> Vec<LogName> {
    let found = BTreeSet::from_iter(recovered.logs.iter().map(|(log, _)| log.name().id));
    let missing = image.partitions().filter(|(at, partition)| partition.replicas.contains(&id) && !found.contains(at));
    missing.filter_map(|(id, _)| Some(LogName { id, topic: image.topic(id.topic)?.name.clone() })).collect()
}

/// `previous` are the directories of the last life, and `present` those of this one, of which `older_copies` have gone back.
pub fn losses(
    recovered: &Recovered,
    missing: &[LogName],
    previous: &[DirectoryId],
    present: &[DirectoryId],
    older_copies: &OlderCopies,
) -> Losses {
    let mut of_all_logs = match recovered.last_life.map(|life| life.ending) {
        Some(Ending::Clean) => None,
        Some(Ending::Killed) => Some(Loss::Unlikely),
        Some(Ending::Rebooted) => Some(Loss::Unsynced),
        None => Some(Loss::Unknown),
    };
    let loss_of = |shortfall: &Shortfall| if *shortfall == Shortfall::Torn { Loss::Unknown } else { Loss::Certain };
    let mut of_found = BTreeMap::from_iter(recovered.shortfalls.iter().map(|(&id, short)| (id, loss_of(short))));
    let in_older_copies = recovered.logs.iter().filter(|(log, _)| older_copies.holds(log));
    of_found.extend(in_older_copies.map(|(log, _)| (log.name().id, Loss::Certain)));
    let mut some = Vec::from_iter(of_found);
    let of_missing = match older_copies.is_empty() && previous.iter().all(|directory| present.contains(directory)) {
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
