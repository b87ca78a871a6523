//! Each record is in one place, is the only one there, was sent, and stays.

use std::collections::BTreeMap;

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::ReadMode;
use crate::history::{LineNumber, OperationOutcome};

const INCONSISTENT_OFFSETS: Anomaly = Anomaly {
    name: "inconsistent-offsets",
    meaning: "One offset was seen with two values.",
    cause: AnomalyCause::Loss,
};
const DUPLICATE: Anomaly =
    Anomaly { name: "duplicate", meaning: "One value was seen at two offsets.", cause: AnomalyCause::Retry };
const LOST_WRITE: Anomaly = Anomaly {
    name: "lost-write",
    meaning: "A value that was acknowledged or shown is missing at the end, though the log has gone on past it.",
    cause: AnomalyCause::Loss,
};
const UNSEEN: Anomaly = Anomaly {
    name: "unseen",
    meaning: "The final reading never got to a value that was acknowledged or shown: a lost tail, or a stuck partition.",
    cause: AnomalyCause::Loss,
};
const ABORTED_READ: Anomaly = Anomaly {
    name: "G1a",
    meaning: "A consumer was shown a value whose send or transaction had definitely failed.",
    cause: AnomalyCause::Bug,
};
const PHANTOM: Anomaly = Anomaly {
    name: "phantom",
    meaning: "A consumer was shown a value that nobody sent there.",
    cause: AnomalyCause::Bug,
};

/// The first line that puts a value at an offset. A poll is preferred, since it shows the record to be committed.
#[derive(Clone, Copy)]
struct Observation {
    is_polled: bool,
    line: LineNumber,
}

type Observations<'a> = BTreeMap<(&'a str, i64, u64), Observation>;

pub fn check(case: &ParsedHistory, findings: &mut Findings) {
    let mut sightings = Observations::new();
    for (poll, offset, value) in case.polled() {
        sightings.entry((&poll.partition, offset, value)).or_insert(Observation { is_polled: true, line: poll.line });
    }
    check_polled_values_were_sent(case, &sightings, findings);
    let sent = case.sends.iter().filter_map(|sent| Some(((&*sent.partition, sent.offset?, sent.value), sent.line)));
    let retried = case.retries.iter().map(|retry| ((&*retry.partition, retry.offset, retry.value), retry.line));
    for (place, line) in sent.chain(retried) {
        sightings.entry(place).or_insert(Observation { is_polled: false, line });
    }
    for ((partition, offset), [(one, first), (other, second)]) in conflicts(&sightings, |offset, value| (offset, value))
    {
        findings.add(
            &INCONSISTENT_OFFSETS,
            format!("offset {offset} of {partition} holds both {one} and {other}"),
            [first, second],
        );
    }
    for ((partition, value), [(one, first), (other, second)]) in conflicts(&sightings, |offset, value| (value, offset))
    {
        findings.add(
            &DUPLICATE,
            format!("{value} is at both offset {one} and offset {other} of {partition}"),
            [first, second],
        );
    }
    if case.is_complete {
        check_nothing_is_lost(case, &sightings, findings);
    }
}

fn check_polled_values_were_sent(case: &ParsedHistory, polled: &Observations<'_>, findings: &mut Findings) {
    for (&(partition, offset, value), &Observation { line, .. }) in polled {
        let text = || format!("offset {offset} of {partition} holds {value}");
        match case.send_of(value).filter(|sent| sent.partition == partition) {
            Some(sent) if case.outcome(sent) == OperationOutcome::Failed => {
                findings.add(&ABORTED_READ, text(), [sent.line, line])
            }
            // In a history that breaks off, its send may not have ended yet.
            None if case.is_complete => findings.add(&PHANTOM, text(), [line]),
            _ => {}
        }
    }
}

/// Wherever one key has two different things in a partition, the two best attested. One that was never polled is first.
fn conflicts<'a, K: Ord, V: Copy>(
    sightings: &Observations<'a>,
    split: impl Fn(i64, u64) -> (K, V),
) -> impl Iterator<Item = ((&'a str, K), [(V, LineNumber); 2])> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for (&(partition, offset, value), &sighting) in sightings {
        let (key, thing) = split(offset, value);
        by_key.entry((partition, key)).or_default().push((thing, sighting));
    }
    by_key.into_iter().filter_map(|(key, mut things)| {
        things.sort_by_key(|(_, sighting)| (sighting.is_polled, sighting.line));
        Some((key, things.last_chunk::<2>()?.map(|(thing, sighting)| (thing, sighting.line))))
    })
}

fn check_nothing_is_lost(case: &ParsedHistory, sightings: &Observations<'_>, findings: &mut Findings) {
    let mut due = BTreeMap::new();
    for sent in case.sends.iter().filter(|sent| case.outcome(sent) == OperationOutcome::Ok) {
        due.insert((sent.partition.as_str(), sent.value), (sent.offset, sent.line));
    }
    for (&(partition, offset, value), sighting) in sightings.iter().filter(|(_, sighting)| sighting.is_polled) {
        if case
            .send_of(value)
            .is_some_and(|sent| sent.partition == partition && case.outcome(sent) != OperationOutcome::Failed)
        {
            due.insert((partition, value), (Some(offset), sighting.line));
        }
    }
    let mut at_end = BTreeMap::<&str, BTreeMap<i64, LineNumber>>::new();
    for (poll, offset, value) in case.polled_by(ReadMode::Final) {
        due.remove(&(&poll.partition, value));
        at_end.entry(&poll.partition).or_default().insert(offset, poll.line);
    }
    for ((partition, value), (offset, line)) in due {
        match offset.and_then(|offset| Some((offset, at_end.get(partition)?.range(offset..).next()?))) {
            Some((offset, (_, later))) => {
                findings.add(&LOST_WRITE, format!("{value} was at offset {offset} of {partition}"), [line, *later])
            }
            None => findings.add(&UNSEEN, format!("{value} is not in what could be read of {partition}"), [line]),
        }
    }
}
