//! Electing a leader by comparing logs, when no live replica is known to hold every committed record.
//!
//! Each broker reports where its log ends, and the controller elects the most complete one. That is how a cluster
//! returns after all of its nodes were killed, and how an unclean election finds its winner.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, EpochEnd, ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use super::elections::{elect_if_leaderless, elect_preferred};
use super::{BrokerIdAndEpoch, Decision, DraftBatch};
use crate::{MetadataImage, Partition, PartitionChangeCause};

/// The log reports that this controller has received. They are not stored: brokers repeat them until there is a leader.
#[derive(Default)]
pub struct LogReports(BTreeMap<PartitionId, Vec<BrokerLogReport>>);

struct BrokerLogReport {
    broker: BrokerIdAndEpoch,
    log: LogReport,
}

/// Where one replica's log ends, while its partition has no leader in `leader_epoch`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogReport {
    pub leader_epoch: LeaderEpoch,
    pub end: EpochEnd,
    pub high_watermark: Offset,
}

/// A broker's report of its logs for the partitions that have no leader. It may complete an election.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportLogs {
    pub broker: BrokerIdAndEpoch,
    pub logs: Vec<(PartitionId, LogReport)>,
}

impl Decision for ReportLogs {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let image = draft.image().clone();
        for (id, log) in self.logs {
            let Some(old) =
                image.partition(id).filter(|old| old.leader_epoch == log.leader_epoch && old.leader.is_none())
            else {
                continue;
            };
            let reports = draft.log_reports.0.entry(id).or_default();
            reports.retain(|report| report.broker != self.broker);
            reports.push(BrokerLogReport { broker: self.broker, log });
            elect_by_comparing_logs(draft, id, old, image.allows_unclean_election(id.topic, &old.replicas));
        }
        Ok(())
    }
}

/// The preferred or unclean elections that an operator asks for. The response has an outcome for each partition, or
/// `None` where some logs have yet to be reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ElectLeaders {
    pub is_unclean: bool,
    pub partitions: Vec<PartitionId>,
}

impl Decision for ElectLeaders {
    type Response = Vec<Option<Result<(), ApiError>>>;

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<Self::Response, ApiError> {
        let elect = |id| {
            let image = draft.image().clone();
            let Some(old) = image.partition(id) else { return Some(Err(ErrorCode::UnknownTopicOrPartition.into())) };
            if !self.is_unclean {
                Some(elect_preferred(draft, id, old))
            } else if old.leader.is_some() {
                Some(Err(ApiError::new(ErrorCode::ElectionNotNeeded, "The partition has a leader.")))
            } else if old.replicas.iter().all(|&id| image.live_replica(old, id).is_none()) {
                Some(Err(ApiError::new(ErrorCode::EligibleLeadersNotAvailable, "No replica is alive.")))
            } else {
                let is_elected = elect_by_comparing_logs(draft, id, old, true);
                is_elected.then_some(Ok(()))
            }
        };
        Ok(self.partitions.iter().copied().map(elect).collect())
    }
}

/// Elects the replica with the most complete log, and returns whether it did. Every live replica must have reported,
/// and one of these must hold:
///
/// - An intact replica has reported, and enough others have had the chance to contradict it. Nothing is lost.
/// - Every last known replica has reported, so waiting could not give a better log.
/// - `allows_unclean` says not to wait.
///
/// If committed records may be missing from the winner, the new epoch is recorded in `lossy_epoch`.
fn elect_by_comparing_logs(draft: &mut DraftBatch<'_>, id: PartitionId, old: &Partition, allows_unclean: bool) -> bool {
    // An eligible replica that has just returned may be one batch of reconciliation away from leading.
    if draft.image.needs_reconciliation() {
        return false;
    }
    let Some(reports) = draft.log_reports.0.get(&id) else { return false };
    let Some(logs) = reports_of_live_replicas(&draft.image, old, reports) else { return false };
    let ends = Vec::from_iter(logs.iter().map(|&(log, id)| (log.end, id)));
    let Some((trusted_end, trusted)) = most_complete_log(old, &ends) else { return false };
    // The trusted log may have been replaced with an older copy. Another replica's high watermark past its end shows
    // that, unless the high watermark is from before the last recorded loss, and so may cover records that were given
    // up.
    let proves_trusted_is_short =
        |log: &LogReport| log.high_watermark > trusted_end.end_offset && old.lossy_epoch <= log.end.epoch;
    let better = logs.iter().filter(|(log, _)| proves_trusted_is_short(log)).max_by_key(|(log, _)| log.end);
    let is_known_short = better.is_some();
    let leader = better.map_or(trusted, |&(_, id)| id);

    let has_reported = |id: &NodeId| ends.iter().any(|(_, reporter)| reporter == id);
    // A replica cannot always tell that one of its files was shortened or put back from an older copy, so a second log
    // must have had the chance to show more. A surviving page cache is weaker evidence than a flush, so a partition
    // that is not durable needs a majority.
    let has_enough_reports = (old.is_durable && ends.len() >= 2) || 2 * ends.len() > old.replicas.len();
    let is_proved_complete = old.intact_replicas.iter().any(has_reported) && has_enough_reports && !is_known_short;
    let have_all_last_known_reported = old.eligible_replicas.is_empty()
        && !old.last_known_replicas.is_empty()
        && old.last_known_replicas.iter().all(has_reported);
    if !(is_proved_complete || have_all_last_known_reported || allows_unclean) {
        return false;
    }

    let mut new = Partition { leader: Some(leader), ..old.clone() };
    new.set_in_sync_replicas(vec![leader]);
    new.is_durable &= old.intact_replicas.contains(&leader);
    if !is_proved_complete && !have_all_last_known_reported {
        // Otherwise one of them could later be elected as if it were complete, and silently erase this leader's
        // records.
        new.clear_candidates_outside_isr();
    }
    let may_have_lost_records =
        !is_proved_complete && (!have_all_last_known_reported || old.intact_replicas.is_empty() || is_known_short);
    if may_have_lost_records {
        new.lossy_epoch = Some(old.leader_epoch.next());
    }
    elect_if_leaderless(draft.image(), id, &mut new);
    draft.log_reports.0.remove(&id);
    let cause = if new.lossy_epoch == old.lossy_epoch {
        PartitionChangeCause::LogsCompared
    } else {
        PartitionChangeCause::UncleanElection
    };
    draft.update_partition(id, old, new, cause);
    true
}

/// The current report of each live replica, in assignment order. `None` unless every live replica has reported.
fn reports_of_live_replicas(
    image: &MetadataImage,
    partition: &Partition,
    reports: &[BrokerLogReport],
) -> Option<Vec<(LogReport, NodeId)>> {
    let log_of = |broker: BrokerIdAndEpoch| {
        let is_current =
            |report: &&BrokerLogReport| report.broker == broker && report.log.leader_epoch == partition.leader_epoch;
        Some((reports.iter().find(is_current)?.log, broker.id))
    };
    partition
        .replicas
        .iter()
        .filter_map(|&id| image.live_replica(partition, id))
        .map(|broker| log_of(broker.id_and_epoch()))
        .collect()
}

/// Picks the longest log in the newest epoch of the intact replicas, or else of the last known ones. If neither kind
/// has reported, it picks the best of all. A tie goes to the replica that is first in the assignment.
fn most_complete_log(partition: &Partition, ends: &[(EpochEnd, NodeId)]) -> Option<(EpochEnd, NodeId)> {
    // Any other replica's later epoch proves nothing: that epoch's records may never have been committed, while others
    // were committed at the same offsets. In a log that recovery has truncated, the epoch may even be a flipped bit.
    let newest_among =
        |trusted: &[NodeId]| ends.iter().filter(|(_, id)| trusted.contains(id)).map(|(end, _)| end.epoch).max();
    // Every log continues an empty one, so an intact log that is empty rules out no other. Its files may be missing.
    let intact_epoch = newest_among(&partition.intact_replicas).filter(Option::is_some);
    let trusted_epoch = intact_epoch.or_else(|| newest_among(&partition.last_known_replicas));
    // A longer log is no better if a loss has been recorded since its last epoch: the extra part may have been given
    // up.
    let is_current =
        |end: &EpochEnd, id| partition.last_known_replicas.contains(id) || partition.lossy_epoch <= end.epoch;
    let candidates =
        ends.iter().filter(|(end, id)| trusted_epoch.is_none_or(|epoch| end.epoch == epoch && is_current(end, id)));
    candidates.rev().max_by_key(|&&(end, _)| end).copied()
}
