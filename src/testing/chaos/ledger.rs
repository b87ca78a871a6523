//! Remembers which records each producer was told are written, and finds out how many of those were truncated since.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodmark_broker::fault_hooks::AcknowledgedWrite;
use floodmark_faults::protocol::{EpochFate, Query};
use floodmark_wire::{LeaderEpoch, Offset, PartitionId};
use tokio::time::{Instant, sleep};

use super::observer::POLL_INTERVAL;
use super::{Chaos, Fault};

/// How long every partition may take to have a leader, once the cluster has been healed.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);

type PartitionEpoch = (PartitionId, LeaderEpoch);

/// The acknowledged offsets of each kind of producer. An offset together with a leader epoch identifies a record.
#[derive(Default)]
pub struct WriteLedger(BTreeMap<ProducerKind, BTreeMap<PartitionEpoch, OffsetRanges>>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ProducerKind {
    client_id: String,
    acks: i16,
    is_idempotent: bool,
}

/// The end of each range, by its start. Ranges that touch are joined.
#[derive(Default)]
struct OffsetRanges(BTreeMap<Offset, Offset>);

/// What the producers with one client id and the same settings have risked, and lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProducerRisk {
    pub client_id: String,
    /// 0, 1, or -1 for all.
    pub acks: i16,
    pub is_idempotent: bool,
    /// With acks=0, these are the records that were appended.
    pub acknowledged_records: i64,
    pub truncated_records: i64,
    /// Those in topics that have been deleted since. Whether they were truncated before that is not known.
    pub unchecked_records: i64,
}

impl OffsetRanges {
    /// A retried batch may be acknowledged twice, and counts once.
    fn insert(&mut self, mut start: Offset, mut end: Offset) {
        while let Some((&other_start, &other_end)) = self.0.range(..=end).next_back()
            && other_end >= start
        {
            self.0.remove(&other_start);
            start = start.min(other_start);
            end = end.max(other_end);
        }
        self.0.insert(start, end);
    }

    fn count_from(&self, first: Offset) -> i64 {
        self.0.iter().map(|(&start, &end)| (end - start.max(first)).max(0)).sum()
    }
}

impl WriteLedger {
    pub fn record(&mut self, write: AcknowledgedWrite) {
        let AcknowledgedWrite { client_id, acks, is_idempotent, partition, leader_epoch, base_offset, end_offset } =
            write;
        let producer = self.0.entry(ProducerKind { client_id, acks, is_idempotent }).or_default();
        producer.entry((partition, leader_epoch)).or_default().insert(base_offset, end_offset);
    }

    fn epochs(&self) -> BTreeSet<PartitionEpoch> {
        self.0.values().flat_map(BTreeMap::keys).copied().collect()
    }

    fn assess(&self, fates: &BTreeMap<PartitionEpoch, EpochFate>) -> Vec<ProducerRisk> {
        let truncated = |(epoch, ranges): (&PartitionEpoch, &OffsetRanges)| match fates.get(epoch) {
            Some(&EpochFate::TruncatedFrom(first)) => ranges.count_from(first),
            _ => 0,
        };
        let unchecked = |(epoch, ranges): (&PartitionEpoch, &OffsetRanges)| match fates.get(epoch) {
            Some(EpochFate::TopicDeleted) => ranges.count_from(Offset(0)),
            _ => 0,
        };
        let assess = |(kind, epochs): (&ProducerKind, &BTreeMap<_, OffsetRanges>)| ProducerRisk {
            client_id: kind.client_id.clone(),
            acks: kind.acks,
            is_idempotent: kind.is_idempotent,
            acknowledged_records: epochs.values().map(|ranges| ranges.count_from(Offset(0))).sum(),
            truncated_records: epochs.iter().map(truncated).sum(),
            unchecked_records: epochs.iter().map(unchecked).sum(),
        };
        self.0.iter().map(assess).collect()
    }
}

impl Chaos {
    /// Heals the cluster, and asks each partition's leader what is left of the epochs in which writes were acknowledged.
    pub async fn assess_producers(&self) -> Result<Vec<ProducerRisk>> {
        let live_ledger = self.cluster.ledger.as_ref().context("this cluster does not track writes")?;
        self.apply(Fault::Heal {}).await?;
        // A producer that is still running could otherwise add records beyond the log ends that the leaders report.
        let ledger = std::mem::take(&mut *live_ledger.lock());
        let mut unknown = Vec::from_iter(ledger.epochs());
        let mut fates = BTreeMap::new();
        let deadline = Instant::now() + LEADER_TIMEOUT;
        loop {
            for (_, node) in self.cluster.running() {
                // The partitions of a node that fails now get other leaders, which are asked in a later round.
                let reply = node.connection.query::<Vec<EpochFate>>(Query::EpochFates(unknown.clone())).await;
                let reply = reply.unwrap_or_default();
                fates.extend(unknown.iter().copied().zip(reply).filter(|&(_, fate)| fate != EpochFate::Unknown));
                unknown.retain(|epoch| !fates.contains_key(epoch));
            }
            if unknown.is_empty() {
                return Ok(ledger.assess(&fates));
            }
            ensure!(Instant::now() < deadline, "a partition that was written to has no leader");
            sleep(POLL_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_is_acknowledged_twice_or_out_of_order_counts_once() {
        let mut ranges = OffsetRanges::default();
        for (start, end) in [(0, 2), (6, 8), (2, 4), (2, 4), (10, 12), (8, 10)] {
            ranges.insert(Offset(start), Offset(end));
        }
        assert_eq!(ranges.0.len(), 2);
        assert_eq!([0, 3, 5, 11, 12].map(|first| ranges.count_from(Offset(first))), [10, 7, 6, 1, 0]);
    }
}
