//! What became of one producer's records.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};

use super::producers::PARTITIONS;

#[derive(Default)]
pub struct Acknowledgements {
    /// In the order of their arrival.
    by_partition: [Vec<Acknowledgement>; PARTITIONS],
    pub failed_deliveries: u64,
    first_failure: Option<String>,
    /// Whether the producer has stopped, and accounted for every record.
    pub are_complete: bool,
}

struct Acknowledgement {
    sent_at: SystemTime,
    arrived_at: SystemTime,
}

impl Acknowledgements {
    /// Takes in one line of a producer's output.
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
            _ => bail!("this is not a report"),
        }
        Ok(())
    }

    /// Whether every partition has acknowledged a record that was sent after `time`.
    pub fn cover_all_partitions_after(&self, time: SystemTime) -> bool {
        self.by_partition.iter().all(|all| all.last().is_some_and(|last| last.sent_at > time))
    }

    /// The longest gap on any partition, from its last acknowledgement before `start` to that of its first record
    /// sent after `end`. `None` if a partition lacks either.
    pub fn longest_gap(&self, start: SystemTime, end: SystemTime) -> Option<Duration> {
        self.by_partition.iter().try_fold(Duration::ZERO, |longest, all| {
            let first = all.iter().rposition(|each| each.arrived_at < start)?;
            let last = all.iter().position(|each| each.sent_at > end)?;
            let gap =
                |pair: &[Acknowledgement]| pair[1].arrived_at.duration_since(pair[0].arrived_at).unwrap_or_default();
            Some(all.get(first..=last)?.windows(2).map(gap).fold(longest, Duration::max))
        })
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

    /// Partition 0 has the given times of sending and arrival; the others run smoothly. The fault spans 100 to 200.
    fn longest_gap(first_partition: &[(u64, u64)]) -> Option<u128> {
        let mut seen = Acknowledgements::default();
        let smooth = (1..PARTITIONS).flat_map(|partition| (0..50).map(move |tick| (partition, (tick * 10, tick * 10))));
        for (partition, (sent, arrived)) in first_partition.iter().map(|&times| (0, times)).chain(smooth) {
            seen.add_report_line(&format!("acknowledged {partition} {sent} {arrived}")).unwrap();
        }
        let at = |microseconds| SystemTime::UNIX_EPOCH + Duration::from_micros(microseconds);
        seen.longest_gap(at(100), at(200)).map(|gap| gap.as_micros())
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
