//! Following moves to their end.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use floodmark_client::Client;
use jiff::SignedDuration;
use tokio::time::sleep;

use super::PartitionMove;
use crate::cli::output::{format_list, format_size};
use crate::cli::snapshot::{ClusterSnapshot, OngoingLogDirMove};

const INITIAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Between lines, where there is no terminal to rewrite one on.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct ReassignmentProgress {
    unfinished_partitions: usize,
    copied_bytes: u64,
    total_bytes: u64,
}

/// Fails if a partition ends up somewhere else, as it does when its move is cancelled.
pub async fn wait_for_moves(client: &Client, plan: &[PartitionMove]) -> Result<()> {
    let (mut start, mut last_line, mut pause) = (None, None::<Instant>, INITIAL_POLL_INTERVAL);
    loop {
        let survey = ClusterSnapshot::fetch(client).await?;
        let progress = ReassignmentProgress::measure(plan, &survey);
        let (began, copied_before) = *start.get_or_insert((Instant::now(), progress.copied_bytes));
        let line = progress.describe(plan.len(), progress.copied_bytes.saturating_sub(copied_before), began.elapsed())
            + &describe_obstacle(&survey);
        if io::stderr().is_terminal() {
            let _ =
                write!(io::stderr(), "\r{line}\x1b[K{}", if progress.unfinished_partitions == 0 { "\n" } else { "" });
        } else if progress.unfinished_partitions == 0 || last_line.is_none_or(|at| at.elapsed() >= LINE_INTERVAL) {
            crate::cli::print_stderr(format_args!("{line}"));
            last_line = Some(Instant::now());
        }
        if progress.unfinished_partitions == 0 {
            let astray = plan.iter().find_map(|each| {
                Some((each, survey.target_replicas(&each.topic_partition).filter(|now| *now != each.to)?))
            });
            let Some((each, now)) = astray else { return Ok(()) };
            bail!(
                "{} is on {}, and not on {}: its move was cancelled or replaced",
                each.topic_partition,
                format_list(now),
                format_list(&each.to)
            );
        }
        sleep(pause).await;
        pause = MAX_POLL_INTERVAL.min(2 * pause);
    }
}

fn describe_obstacle(survey: &ClusterSnapshot) -> String {
    let awaited = survey.reassignments.values().flat_map(|each| &each.adding_replicas).find(|&&id| survey.is_down(id));
    match (awaited, survey.reassignments.keys().find(|place| survey.is_leaderless(place))) {
        (Some(id), _) => format!("; waiting for broker {id}, which is down"),
        (None, Some(place)) => format!("; {place} has no leader to copy from"),
        (None, None) => String::new(),
    }
}

impl ReassignmentProgress {
    fn measure(plan: &[PartitionMove], survey: &ClusterSnapshot) -> Self {
        let mut progress = Self { unfinished_partitions: 0, copied_bytes: 0, total_bytes: 0 };
        let is_planned =
            |found: &&OngoingLogDirMove| plan.iter().any(|each| each.topic_partition == found.topic_partition);
        for OngoingLogDirMove { topic_partition: place, copied_bytes: copied, .. } in
            survey.log_dir_moves.iter().filter(is_planned)
        {
            progress.unfinished_partitions += usize::from(!survey.reassignments.contains_key(place));
            progress.add_replica(*copied, survey.partition_size(place));
        }
        for each in plan {
            let is_moving = survey.reassignments.contains_key(&each.topic_partition);
            let (whole, sizes) =
                (survey.partition_size(&each.topic_partition), survey.replica_sizes.get(&each.topic_partition));
            progress.unfinished_partitions += usize::from(is_moving);
            for id in each.adding_replicas() {
                progress.add_replica(
                    if is_moving { sizes.and_then(|sizes| sizes.get(&id).copied()).unwrap_or(0) } else { whole },
                    whole,
                );
            }
        }
        progress
    }

    fn add_replica(&mut self, copied: u64, whole: u64) {
        self.copied_bytes += copied.min(whole);
        self.total_bytes += whole;
    }

    fn describe(&self, partitions: usize, copied_lately: u64, elapsed: Duration) -> String {
        let (done, rate) =
            (partitions.saturating_sub(self.unfinished_partitions), copied_lately as f64 / elapsed.as_secs_f64());
        let so_far = format!(
            "{done} of {partitions} partitions moved, {} of {} copied",
            format_size(self.copied_bytes),
            format_size(self.total_bytes)
        );
        if self.unfinished_partitions == 0 || copied_lately == 0 {
            return so_far;
        }
        let left = SignedDuration::from_secs(((self.total_bytes - self.copied_bytes) as f64 / rate).ceil() as i64);
        format!("{so_far}, {}/s, {left:#} left", format_size(rate as u64))
    }
}
