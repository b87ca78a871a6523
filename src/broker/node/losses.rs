//! Works out, at startup, which data of its previous incarnation a broker may have lost. The broker reports this when
//! it registers, and the controller takes it into account in elections.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_metadata::decide::MAX_PARTITIONS_PER_DECISION;
use floodmark_metadata::{MetadataImage, PossibleLoss, PossibleLosses};
use floodmark_storage::{LogName, RecoveredLogs, RecoveryLoss, ShutdownKind};
use floodmark_wire::{DirectoryId, NodeId};

use super::older_copies::OlderCopies;

/// The replicas of broker `id` for which no log was found. Each was either never written to or in a directory that is
/// gone, and nothing says which.
pub fn missing_logs(recovered: &RecoveredLogs, image: &MetadataImage, id: NodeId) -> Vec<LogName> {
    let found = BTreeSet::from_iter(recovered.logs.iter().map(|(log, _)| log.name().id));
    let missing =
        image.partitions().filter(|(key, partition)| partition.replicas.contains(&id) && !found.contains(key));
    missing.filter_map(|(id, _)| Some(LogName { id, topic: image.topic(id.topic)?.name.clone() })).collect()
}

/// Rates how likely the broker is to have lost data, for all logs together and for single partitions. `previous` holds
/// the directory ids of the previous incarnation, and `present` those of this one.
pub fn assess_losses(
    recovered: &RecoveredLogs,
    missing: &[LogName],
    previous: &[DirectoryId],
    present: &[DirectoryId],
    older_copies: &OlderCopies,
) -> PossibleLosses {
    let mut all_logs = match recovered.last_shutdown.map(|shutdown| shutdown.kind) {
        Some(ShutdownKind::Clean) => None,
        Some(ShutdownKind::Killed) => Some(PossibleLoss::Unlikely),
        Some(ShutdownKind::Rebooted) => Some(PossibleLoss::Unflushed),
        None => Some(PossibleLoss::Unknown),
    };
    let loss_of = |loss: &RecoveryLoss| {
        if *loss == RecoveryLoss::Torn { PossibleLoss::Unknown } else { PossibleLoss::Certain }
    };
    let mut found_log_losses = BTreeMap::from_iter(recovered.losses.iter().map(|(&id, loss)| (id, loss_of(loss))));
    let in_older_copies = recovered.logs.iter().filter(|(log, _)| older_copies.contains_log(log));
    found_log_losses.extend(in_older_copies.map(|(log, _)| (log.name().id, PossibleLoss::Certain)));
    let has_same_directories = older_copies.is_empty() && previous.iter().all(|directory| present.contains(directory));
    let missing_log_loss = if has_same_directories {
        recovered.may_lack_logs.then_some(PossibleLoss::Unknown)
    } else {
        Some(PossibleLoss::Certain)
    };
    // The newest records of a moved log may be in the write-ahead log of a directory that is gone or damaged.
    if missing_log_loss.is_some() && all_logs >= Some(PossibleLoss::Unflushed) {
        for &id in &recovered.moved_logs {
            found_log_losses.entry(id).or_insert(PossibleLoss::Unknown);
        }
    }
    let mut by_partition = Vec::from_iter(found_log_losses);
    let unexplained = missing.iter().filter(|name| !recovered.losses.contains_key(&name.id));
    if let Some(loss) = missing_log_loss {
        by_partition.extend(unexplained.map(|name| (name.id, loss)));
    }
    // A registration can name only so many partitions, so the worst come first. The worst loss among those that do not
    // fit is then assumed for all logs.
    by_partition.sort_by_key(|&(_, loss)| std::cmp::Reverse(loss));
    all_logs = all_logs.max(by_partition.get(MAX_PARTITIONS_PER_DECISION).map(|&(_, loss)| loss));
    PossibleLosses { all_logs, by_partition: by_partition.into_iter().take(MAX_PARTITIONS_PER_DECISION).collect() }
}

/// Logs an error for each log that came back shorter than it was. Call it with current metadata, which shows which of
/// those partitions were simply deleted.
pub fn report_lost_logs(recovered: &RecoveredLogs, image: &MetadataImage) {
    for (&id, loss) in recovered.losses.iter().filter(|(id, _)| image.partition(**id).is_some()) {
        if let RecoveryLoss::Lost { expected, found } = loss
            && let Some(topic) = image.topic(id.topic)
        {
            let name = LogName { id, topic: topic.name.clone() };
            tracing::error!(
                "{name} held records up to offset {expected}, and now ends at {found}; it cannot be elected until it \
                 has them again"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use floodmark_storage::LastShutdown;
    use floodmark_wire::{BrokerEpoch, PartitionId, TopicId};

    use super::*;

    #[test]
    fn a_log_that_was_moved_out_of_a_removed_directory_after_a_power_loss_may_lack_records() {
        let id = PartitionId::new(TopicId(1), 0);
        let both = [DirectoryId(1), DirectoryId(2)];
        let losses = |kind, present: &[DirectoryId]| {
            let last_shutdown = Some(LastShutdown { epoch: BrokerEpoch(1), kind });
            let recovered = RecoveredLogs { last_shutdown, moved_logs: [id].into(), ..RecoveredLogs::default() };
            Vec::from_iter(assess_losses(&recovered, &[], &both, present, &OlderCopies::default()).by_partition)
        };
        assert_eq!(losses(ShutdownKind::Rebooted, &both[1..]), [(id, PossibleLoss::Unknown)]);
        assert_eq!(losses(ShutdownKind::Rebooted, &both), []);
        assert_eq!(losses(ShutdownKind::Clean, &both[1..]), []);
    }
}
