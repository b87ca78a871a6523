//! Collects one producer's delivery reports, and finds the longest stall in them.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use super::producers::PARTITIONS;

/// The delivery reports of one producer since it was last started.
#[derive(Default)]
pub struct Acknowledgements {
    /// Each partition's acknowledgements, in the order in which they arrived.
    by_partition: [Vec<Acknowledgement>; PARTITIONS],
    pub failed_deliveries: u64,
    first_failure: Option<String>,
    /// Whether the producer has stopped and has reported on every record.
    pub are_complete: bool,
}

struct Acknowledgement {
    sent_at: SystemTime,
    arrived_at: SystemTime,
}

impl Acknowledgements {
    /// Parses and adds one line of a producer's output. [`super::producers`] describes the format.
    pub fn add_report_line(&mut self, line: &str) -> Result<()> {
        let time =
            |microseconds: &str| microseconds.parse().map(|us| SystemTime::UNIX_EPOCH + Duration::from_micros(us));
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["acknowledged", partition, sent, arrived] => {
                let partition = self.by_partition.get_mut(partition.parse::<usize>()?).context("no such partition")?;
                partition.push(Acknowledgement { sent_at: time(sent)?, arrived_at: time(arrived)? });
            }
            ["failed", ref cause @ ..] => {
                self.failed_deliveries += 1;
                self.first_failure.get_or_insert_with(|| cause.join(" "));
            }
            ["stopped"] => self.are_complete = true,
            _ => bail!("the line is not a delivery report"),
        }
        Ok(())
    }

    /// Whether every partition has acknowledged a record that was sent after `time`.
    pub fn cover_all_partitions_after(&self, time: SystemTime) -> bool {
        self.by_partition.iter().all(|acks| acks.last().is_some_and(|last| last.sent_at > time))
    }

    /// The longest time between two acknowledgements on any one partition. Only the span from the partition's last
    /// acknowledgement before `start` to the acknowledgement of its first record sent after `end` counts. Returns
    /// `None` if some partition lacks either of those.
    pub fn longest_gap(&self, start: SystemTime, end: SystemTime) -> Option<Duration> {
        let mut longest = Duration::ZERO;
        for acks in &self.by_partition {
            let first = acks.iter().rposition(|ack| ack.arrived_at < start)?;
            let last = acks.iter().position(|ack| ack.sent_at > end)?;
            // A wall clock that steps back counts as no gap.
            let gap =
                |pair: &[Acknowledgement]| pair[1].arrived_at.duration_since(pair[0].arrived_at).unwrap_or_default();
            longest = acks.get(first..=last)?.windows(2).map(gap).fold(longest, Duration::max);
        }
        Some(longest)
    }

    pub fn describe_failures(&self) -> Option<String> {
        self.first_failure
            .as_ref()
            .map(|cause| format!("{} deliveries failed, the first with: {cause}", self.failed_deliveries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest gap, in microseconds, if partition 0 has these times of sending and acknowledgement and the other
    /// partitions never stall. The fault lasts from 100 to 200.
    fn longest_gap(first_partition: &[(u64, u64)]) -> Option<u128> {
        let mut acknowledgements = Acknowledgements::default();
        let smooth = (1..PARTITIONS).flat_map(|partition| (0..50).map(move |tick| (partition, (tick * 10, tick * 10))));
        for (partition, (sent, arrived)) in first_partition.iter().map(|&times| (0, times)).chain(smooth) {
            acknowledgements.add_report_line(&format!("acknowledged {partition} {sent} {arrived}")).unwrap();
        }
        let at = |microseconds| SystemTime::UNIX_EPOCH + Duration::from_micros(microseconds);
        acknowledgements.longest_gap(at(100), at(200)).map(|gap| gap.as_micros())
    }

    #[test]
    fn stalls_before_the_fault_or_after_the_recovery_do_not_count() {
        assert_eq!(longest_gap(&[(0, 1), (10, 95), (100, 160), (205, 210), (215, 900)]), Some(65));
    }

    #[test]
    fn a_late_acknowledgement_of_an_early_record_is_not_yet_the_recovery() {
        assert_eq!(longest_gap(&[(90, 95), (100, 210), (205, 700)]), Some(490));
    }

    #[test]
    fn there_is_no_figure_unless_every_partition_was_written_before_and_after() {
        assert_eq!(longest_gap(&[(90, 95), (100, 210)]), None);
        assert_eq!(longest_gap(&[(90, 150), (205, 210)]), None);
    }
}
