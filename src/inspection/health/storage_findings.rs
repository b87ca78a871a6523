//! Describes the problems with a broker's stored data for an operator, each with what to do about it.

use std::sync::Arc;
use std::time::Duration;

use floodmark_metadata::{MetadataImage, Partition};
use floodmark_replication::{DamagedLog, QuarantinedFileReport, StorageReport};
use floodmark_storage::{LogName, StrayLog, StrayReason};
use floodmark_wire::NodeId;

use crate::{HealthProblem, Inspector};

/// The background flush runs every five seconds, so an unflushed write this old shows that the disk is not keeping up.
const MAX_UNFLUSHED_AGE: Duration = Duration::from_secs(15);
/// Findings beyond this many of one kind are only counted.
const MAX_FINDINGS_PER_KIND: usize = 50;

impl Inspector {
    /// The problems with this node's stored data.
    pub(crate) async fn storage_problems(self: &Arc<Self>) -> Vec<HealthProblem> {
        let Some((broker, report)) = self.node_id().zip(self.storage_report().await) else { return Vec::new() };
        // This is no blocking job, because it must get through when a stuck disk holds all of those up.
        let findings = findings_from_report(broker, &report, &self.image());
        findings.into_iter().map(|finding| HealthProblem { node: Some(broker), ..finding }).collect()
    }

    /// Returns `None` on a node without the broker role. If the disks do not respond in time, the report lacks the
    /// sizes of the quarantined files and folders.
    pub(crate) async fn storage_report(self: &Arc<Self>) -> Option<StorageReport> {
        let replicas = self.broker.get()?.replicas.clone();
        let report = replicas.storage_report();
        if report.quarantined_files.is_empty() && report.strays.is_empty() {
            return Some(report);
        }
        let mut measured = report.clone();
        let measure = move |_: &Self| {
            replicas.measure_quarantined_data(&mut measured);
            measured
        };
        Some(self.run_disk_job(measure).await.unwrap_or(report))
    }
}

fn findings_from_report(broker: NodeId, report: &StorageReport, image: &MetadataImage) -> Vec<HealthProblem> {
    let quarantined = report.quarantined_files.iter().map(|file| quarantined_file_finding(broker, file));
    let strays = report.strays.iter().map(|(stray, bytes)| stray_folder_finding(broker, stray, *bytes));
    let mut findings = limit_findings(broker, report.damaged.iter().map(|log| damaged_log_finding(broker, log, image)));
    findings.extend(limit_findings(broker, lost_records_findings(broker, image)));
    findings.extend(limit_findings(broker, strays.chain(quarantined)));
    if let Some((name, age)) = report.longest_unflushed.as_ref().filter(|(_, age)| *age > MAX_UNFLUSHED_AGE) {
        let seconds = age.as_secs();
        let message =
            format!("The disk of broker {broker} is slow or stuck: a write to {name} is unflushed after {seconds} s.");
        findings.push(new_finding("sync_overdue", Some(name), message));
    }
    findings
}

/// Keeps the first [`MAX_FINDINGS_PER_KIND`] findings, and replaces the rest with one that counts them.
pub(super) fn limit_findings(broker: NodeId, mut findings: impl Iterator<Item = HealthProblem>) -> Vec<HealthProblem> {
    let mut first = Vec::from_iter(findings.by_ref().take(MAX_FINDINGS_PER_KIND));
    if let Some(next) = findings.next() {
        let message = format!("Broker {broker} has {} more findings of this kind.", 1 + findings.count());
        first.push(HealthProblem { message, partitions: Vec::new(), ..next });
    }
    first
}

fn damaged_log_finding(
    broker: NodeId,
    DamagedLog { name, range }: &DamagedLog,
    image: &MetadataImage,
) -> HealthProblem {
    let has_other_replicas = image.partition(name.id).is_some_and(|partition| partition.replicas.len() > 1);
    let what = match range {
        Some(range) if range.offsets.end - range.offsets.start > 1 => {
            let first = range.offsets.start;
            let last = range.offsets.end + -1;
            format!("cannot read offsets {first} to {last} of {name}, in or after {:?}", range.file)
        }
        Some(range) => format!("cannot read {name} at offset {}, in {:?}", range.offsets.start, range.file),
        None => format!("has found its log of {name} damaged; the broker's log output says where"),
    };
    let remedy = if has_other_replicas {
        "It fetches the records again once a complete replica is in sync. Start any replica that is down, and do \
         not replace a disk or delete a quarantined file meanwhile. If no replica is complete, stop this broker and \
         put the segment back, from a backup or another replica, or give up the records through retention or \
         DeleteRecords."
    } else {
        "There is no other replica. Stop the broker, put the segment back from a backup, and start it. Without a \
         backup those records are lost, and retention or DeleteRecords clears the damage where the topic allows \
         them."
    };
    new_finding("log_damaged", Some(name), format!("Broker {broker} {what}. {remedy}"))
}

/// A finding for each partition that only an operator can give a leader. Only the partition's first live replica
/// reports it, so that it appears once in the cluster.
fn lost_records_findings(broker: NodeId, image: &MetadataImage) -> impl Iterator<Item = HealthProblem> {
    let is_first_live_replica = move |partition: &Partition| {
        partition.replicas.iter().find(|&&id| image.live_replica(partition, id).is_some()) == Some(&broker)
    };
    let is_lost = |partition: &Partition| {
        partition.leader.is_none() && partition.replicas.iter().all(|&id| !partition.is_clean_election_candidate(id))
    };
    let lost = image.partitions().filter(move |(_, partition)| is_lost(partition) && is_first_live_replica(partition));
    lost.filter_map(|(id, _)| {
        let name = LogName { id, topic: image.topic(id.topic)?.name.clone() };
        let message = format!(
            "Every replica that held all of {name} has since started without some acknowledged records. If the \
             files are still missing, put them back if you can. Then, with every replica running, `floodmark elect \
             {} --partition {} --unclean` elects the longest log. That loses nothing if one log is whole again.",
            name.topic, id.index
        );
        Some(new_finding("records_lost", Some(&name), message))
    })
}

fn quarantined_file_finding(
    broker: NodeId,
    QuarantinedFileReport { log, path, bytes }: &QuarantinedFileReport,
) -> HealthProblem {
    let message = format!(
        "Broker {broker} has quarantined {bytes} bytes of {log} in {path:?}. It removes the file once the log is \
         sure to have those records again. After an unclean election or a restore it cannot be sure, and the file \
         stays until you delete it."
    );
    new_finding("data_kept_aside", Some(log), message)
}

fn stray_folder_finding(broker: NodeId, stray: &StrayLog, bytes: u64) -> HealthProblem {
    let what = stray.former_name.as_deref().unwrap_or("a log").escape_debug();
    let reason = stray.reason.map(|reason| format!(", because {}", reason.explain())).unwrap_or_default();
    let advice = match stray.reason {
        Some(StrayReason::MissingFolders) => {
            "Unless the broker has fetched those partitions anew, putting the folders back restores these records."
        }
        _ => "`floodmark dump` reads its segments.",
    };
    let message = format!(
        "Broker {broker} has quarantined {bytes} bytes of {what} in {:?}{reason}. {advice} If you do not want them, \
         delete the folder.",
        stray.path
    );
    new_finding("data_kept_aside", None, message)
}

fn new_finding(kind: &str, log: Option<&LogName>, message: String) -> HealthProblem {
    let partitions = log.map(|log| (log.topic.to_string(), log.id.index)).into_iter().collect();
    HealthProblem { partitions, ..HealthProblem::new(kind, None, message) }
}
