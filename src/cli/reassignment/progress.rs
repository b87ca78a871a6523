//! Waiting for moves to finish, and showing their progress on standard error.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use floodmark_client::Client;
use jiff::SignedDuration;
use tokio::time::sleep;

use super::PartitionMove;
use crate::cli::output::{format_list, format_size, print_stderr};
use crate::cli::progress_line::ProgressLine;
use crate::cli::snapshot::{ClusterSnapshot, OngoingLogDirMove};

const INITIAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// How far a plan has been carried out.
struct ReassignmentProgress {
    unfinished_partitions: usize,
    copied_bytes: u64,
    total_bytes: u64,
}

/// Polls until no partition of the plan is moving. Fails if a partition ends up on other replicas than planned, as it
/// does when its move is cancelled.
pub async fn wait_for_moves(client: &Client, plan: &[PartitionMove]) -> Result<()> {
    // The time and the copied bytes at the first poll, from which the rate is computed.
    let mut first_sample = None;
    let mut progress_line = ProgressLine::new();
    let mut poll_interval = INITIAL_POLL_INTERVAL;
    loop {
        let snapshot = ClusterSnapshot::fetch(client).await?;
        let progress = ReassignmentProgress::measure(plan, &snapshot);
        let is_finished = progress.unfinished_partitions == 0;
        let (started_at, copied_at_start) = *first_sample.get_or_insert((Instant::now(), progress.copied_bytes));
        let copied_since_start = progress.copied_bytes.saturating_sub(copied_at_start);
        let line =
            progress.describe(plan.len(), copied_since_start, started_at.elapsed()) + &describe_obstacle(&snapshot);
        if is_finished {
            drop(progress_line);
            print_stderr(format_args!("{line}"));
            return require_planned_replicas(plan, &snapshot);
        }
        progress_line.update(format_args!("{line}"));
        sleep(poll_interval).await;
        poll_interval = MAX_POLL_INTERVAL.min(2 * poll_interval);
    }
}

/// Fails if a partition that still exists is not on the replicas that the plan gave it.
fn require_planned_replicas(plan: &[PartitionMove], snapshot: &ClusterSnapshot) -> Result<()> {
    for planned in plan {
        if let Some(actual) = snapshot.target_replicas(&planned.topic_partition)
            && actual != planned.to
        {
            bail!(
                "{} is on {}, and not on {}: its move was cancelled or replaced",
                planned.topic_partition,
                format_list(actual),
                format_list(&planned.to)
            );
        }
    }
    Ok(())
}

/// Returns a note for the progress line about what is blocking a reassignment, or an empty string.
fn describe_obstacle(snapshot: &ClusterSnapshot) -> String {
    let mut adding = snapshot.reassignments.values().flat_map(|ongoing| &ongoing.adding_replicas);
    if let Some(id) = adding.find(|&&id| snapshot.is_down(id)) {
        format!("; waiting for broker {id}, which is down")
    } else if let Some(topic_partition) =
        snapshot.reassignments.keys().find(|topic_partition| snapshot.is_leaderless(topic_partition))
    {
        format!("; {topic_partition} has no leader to copy from")
    } else {
        String::new()
    }
}

impl ReassignmentProgress {
    fn measure(plan: &[PartitionMove], snapshot: &ClusterSnapshot) -> Self {
        let mut progress = Self { unfinished_partitions: 0, copied_bytes: 0, total_bytes: 0 };
        let is_planned = |ongoing: &&OngoingLogDirMove| {
            plan.iter().any(|planned| planned.topic_partition == ongoing.topic_partition)
        };
        for OngoingLogDirMove { topic_partition, copied_bytes, .. } in snapshot.log_dir_moves.iter().filter(is_planned)
        {
            // A partition that is also being reassigned is counted in the next loop.
            if !snapshot.reassignments.contains_key(topic_partition) {
                progress.unfinished_partitions += 1;
            }
            progress.add_replica(*copied_bytes, snapshot.partition_size(topic_partition));
        }
        for planned in plan {
            let is_moving = snapshot.reassignments.contains_key(&planned.topic_partition);
            let size = snapshot.partition_size(&planned.topic_partition);
            let replica_sizes = snapshot.replica_sizes.get(&planned.topic_partition);
            if is_moving {
                progress.unfinished_partitions += 1;
            }
            for id in planned.adding_replicas() {
                let current_size = replica_sizes.and_then(|sizes| sizes.get(&id).copied()).unwrap_or(0);
                progress.add_replica(if is_moving { current_size } else { size }, size);
            }
        }
        progress
    }

    fn add_replica(&mut self, copied: u64, size: u64) {
        self.copied_bytes += copied.min(size);
        self.total_bytes += size;
    }

    fn describe(&self, partitions: usize, copied_since_start: u64, elapsed: Duration) -> String {
        let done = partitions.saturating_sub(self.unfinished_partitions);
        let summary = format!(
            "{done} of {partitions} partitions moved, {} of {} copied",
            format_size(self.copied_bytes),
            format_size(self.total_bytes)
        );
        if self.unfinished_partitions == 0 || copied_since_start == 0 {
            return summary;
        }
        let rate = copied_since_start as f64 / elapsed.as_secs_f64();
        let time_left = SignedDuration::from_secs(((self.total_bytes - self.copied_bytes) as f64 / rate).ceil() as i64);
        format!("{summary}, {}/s, {time_left:#} left", format_size(rate as u64))
    }
}
