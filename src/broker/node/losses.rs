//! What a broker that starts may lack of the data of its last life.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_metadata::decide::MAX_PARTITIONS_PER_DECISION;
use floodmark_metadata::{MetadataImage, PossibleLoss, PossibleLosses};
use floodmark_storage::{LogName, RecoveredLogs, RecoveryLoss, ShutdownKind};
use floodmark_wire::{DirectoryId, NodeId};

use super::older_copies::OlderCopies;

/// The replicas of broker `id` for which no log was found. Each was never written to, or was in a directory that is
/// gone, and nothing says which.
pub fn missing_logs(recovered: &RecoveredLogs, image: &MetadataImage, id: NodeId) -> Vec<LogName> {
    let found = BTreeSet::from_iter(recovered.logs.iter().map(|(log, _)| log.name().id));
    let missing = image.partitions().filter(|(at, partition)| partition.replicas.contains(&id) && !found.contains(at));
    missing.filter_map(|(id, _)| Some(LogName { id, topic: image.topic(id.topic)?.name.clone() })).collect()
}

/// `previous` are the directories of the last life, and `present` those of this one, of which `older_copies` have gone back.
pub fn assess_losses(
    recovered: &RecoveredLogs,
    missing: &[LogName],
    previous: &[DirectoryId],
    present: &[DirectoryId],
    older_copies: &OlderCopies,
) -> PossibleLosses {
    let mut of_all_logs = match recovered.last_shutdown.map(|life| life.kind) {
        Some(ShutdownKind::Clean) => None,
        Some(ShutdownKind::Killed) => Some(PossibleLoss::Unlikely),
        Some(ShutdownKind::Rebooted) => Some(PossibleLoss::Unflushed),
        None => Some(PossibleLoss::Unknown),
    };
    let loss_of = |shortfall: &RecoveryLoss| {
        if *shortfall == RecoveryLoss::Torn { PossibleLoss::Unknown } else { PossibleLoss::Certain }
    };
    let mut of_found = BTreeMap::from_iter(recovered.losses.iter().map(|(&id, short)| (id, loss_of(short))));
    let in_older_copies = recovered.logs.iter().filter(|(log, _)| older_copies.contains_log(log));
    of_found.extend(in_older_copies.map(|(log, _)| (log.name().id, PossibleLoss::Certain)));
    let mut some = Vec::from_iter(of_found);
    let of_missing = match older_copies.is_empty() && previous.iter().all(|directory| present.contains(directory)) {
        true => recovered.may_lack_logs.then_some(PossibleLoss::Unknown),
        false => Some(PossibleLoss::Certain),
    };
    let unexplained = missing.iter().filter(|name| !recovered.losses.contains_key(&name.id));
    some.extend(unexplained.filter_map(|name| Some((name.id, of_missing?))));
    // One record names only so many. The rest are taken to be no better than the worst of them.
    some.sort_by_key(|&(_, loss)| std::cmp::Reverse(loss));
    of_all_logs = of_all_logs.max(some.get(MAX_PARTITIONS_PER_DECISION).map(|&(_, loss)| loss));
    PossibleLosses { all_logs: of_all_logs, by_partition: some.into_iter().take(MAX_PARTITIONS_PER_DECISION).collect() }
}

/// Only now is it known which of them were simply deleted.
pub fn report_lost_logs(recovered: &RecoveredLogs, image: &MetadataImage) {
    for (&id, shortfall) in recovered.losses.iter().filter(|(id, _)| image.partition(**id).is_some()) {
        if let (RecoveryLoss::Lost { expected, found }, Some(topic)) = (shortfall, image.topic(id.topic)) {
            let name = LogName { id, topic: topic.name.clone() };
            tracing::error!(
                "{name} held records up to offset {expected}, and now ends at {found}; it cannot be elected until it has them again"
            );
        }
    }
}
