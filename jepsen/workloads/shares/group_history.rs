//! The lines of a history that belong to one share group, and the queries that its checks share.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;

use super::{ShareGroup, TOPIC, groups};
use crate::checker::ParsedHistory;
use crate::clients::ReadMode;
use crate::clients::dead_letters::DeadLetter;
use crate::clients::share_session::{AcknowledgeType, Acknowledgement, Delivery};
use crate::history::{HistoryEntry, HistoryEvent, LineNumber, Micros, OperationOutcome};

/// The place of a record in the topic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId<'a> {
    pub partition: &'a str,
    pub offset: i64,
}

impl fmt::Display for RecordId<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "offset {} of {}", self.offset, self.partition)
    }
}

/// A record of the final read.
#[derive(Clone, Copy)]
pub struct CommittedRecord {
    pub value: u64,
    /// The poll that returned the record.
    pub line: LineNumber,
}

/// The records of the workload's topic that the final read has returned.
pub fn committed_records(parsed: &ParsedHistory) -> BTreeMap<RecordId<'_>, CommittedRecord> {
    let polled = parsed.polled_by(ReadMode::Final).filter(|(poll, ..)| poll.partition.starts_with(TOPIC.name));
    polled
        .map(|(poll, offset, value)| {
            (RecordId { partition: &poll.partition, offset }, CommittedRecord { value, line: poll.line })
        })
        .collect()
}

/// What one group was given and has acknowledged. Each list is in the order of the history.
pub struct GroupHistory {
    pub group: ShareGroup,
    pub deliveries: Vec<HistoryEntry<Delivery>>,
    pub acknowledgements: Vec<HistoryEntry<Acknowledgement>>,
    pub dead_letters: Vec<HistoryEntry<DeadLetter>>,
}

impl GroupHistory {
    pub fn of_each_group(parsed: &ParsedHistory) -> Result<Vec<Self>> {
        let of_group = |&group: &ShareGroup| {
            Ok(Self {
                group,
                deliveries: entries_where(parsed, |delivery: &Delivery| delivery.group == group.name)?,
                acknowledgements: entries_where(parsed, |sent: &Acknowledgement| sent.group == group.name)?,
                dead_letters: entries_where(parsed, |dead_letter: &DeadLetter| dead_letter.group == group.name)?,
            })
        };
        groups(&parsed.setup).iter().map(of_group).collect()
    }

    /// Every delivery of a record, with the record's value.
    pub fn delivered(&self) -> impl Iterator<Item = (&HistoryEntry<Delivery>, RecordId<'_>, u64)> {
        self.deliveries.iter().flat_map(|delivery| {
            let partition = delivery.partition.as_str();
            delivery.records.iter().map(move |&(offset, value, _)| (delivery, RecordId { partition, offset }, value))
        })
    }

    /// Every acknowledgement of a record that has the given type, whatever its outcome.
    pub fn acknowledged_as(
        &self,
        wanted: AcknowledgeType,
    ) -> impl Iterator<Item = (&HistoryEntry<Acknowledgement>, RecordId<'_>)> {
        self.acknowledgements.iter().flat_map(move |sent| {
            let partition = sent.partition.as_str();
            let records = sent.records.iter().filter(move |(_, decision)| *decision == wanted);
            records.map(move |&(offset, _)| (sent, RecordId { partition, offset }))
        })
    }

    /// For each record that may have been accepted or dead-lettered, a time before which it certainly was not.
    pub fn earliest_finish_times(&self) -> BTreeMap<RecordId<'_>, Micros> {
        let mut times = BTreeMap::new();
        for (acceptance, record) in self.acknowledged_as(AcknowledgeType::Accept) {
            if acceptance.outcome != OperationOutcome::Failed {
                let earliest = times.entry(record).or_insert(acceptance.began_us);
                *earliest = acceptance.began_us.min(*earliest);
            }
        }
        // A record can use up its attempts in responses that never arrive, so a dead letter may date from any time.
        for dead_letter in &self.dead_letters {
            times.insert(RecordId { partition: &dead_letter.partition, offset: dead_letter.offset }, 0);
        }
        times
    }

    /// The committed records that certainly were neither accepted nor dead-lettered.
    pub fn unfinished_records<'a>(&self, parsed: &'a ParsedHistory) -> Vec<(RecordId<'a>, CommittedRecord)> {
        let finished = self.earliest_finish_times();
        committed_records(parsed).into_iter().filter(|(record, _)| !finished.contains_key(record)).collect()
    }
}

fn entries_where<E: HistoryEvent>(parsed: &ParsedHistory, keep: impl Fn(&E) -> bool) -> Result<Vec<HistoryEntry<E>>> {
    let mut entries = parsed.history.entries::<E>()?;
    entries.retain(|entry| keep(entry));
    Ok(entries)
}
