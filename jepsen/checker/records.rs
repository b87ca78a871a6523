//! Each record is in one place, is the only one there, was sent, and stays.

use std::collections::BTreeMap;

use super::{Anomaly, Case, Cause, Findings};
use crate::clients::Reading;
use crate::history::{Line, Outcome};

const INCONSISTENT_OFFSETS: Anomaly =
    Anomaly { name: "inconsistent-offsets", meaning: "One offset was seen with two values.", cause: Cause::Loss };
const DUPLICATE: Anomaly =
    Anomaly { name: "duplicate", meaning: "One value was seen at two offsets.", cause: Cause::Retry };
const LOST_WRITE: Anomaly = Anomaly {
    name: "lost-write",
    meaning: "A value that was acknowledged or shown is missing at the end, though the log has gone on past it.",
    cause: Cause::Loss,
};
const UNSEEN: Anomaly = Anomaly {
    name: "unseen",
    meaning: "The final reading never got to a value that was acknowledged or shown: a lost tail, or a stuck partition.",
    cause: Cause::Loss,
};
const ABORTED_READ: Anomaly = Anomaly {
    name: "G1a",
    meaning: "A consumer was shown a value whose send or transaction had definitely failed.",
    cause: Cause::Bug,
};
const PHANTOM: Anomaly =
    Anomaly { name: "phantom", meaning: "A consumer was shown a value that nobody sent there.", cause: Cause::Bug };

/// The first line that puts a value at an offset. A poll is preferred, since it shows the record to be committed.
#[derive(Clone, Copy)]
struct Sighting {
    is_polled: bool,
    line: Line,
}

type Sightings<'a> = BTreeMap<(&'a str, i64, u64), Sighting>;

pub fn check(case: &Case, findings: &mut Findings) {
    let mut sightings = Sightings::new();
    for (poll, offset, value) in case.polled() {
        sightings.entry((&poll.partition, offset, value)).or_insert(Sighting { is_polled: true, line: poll.line });
    }
    check_origins(case, &sightings, findings);
    let sent = case.sends.iter().filter_map(|sent| Some(((&*sent.partition, sent.offset?, sent.value), sent.line)));
    let retried = case.retries.iter().map(|retry| ((&*retry.partition, retry.offset, retry.value), retry.line));
    for (place, line) in sent.chain(retried) {
        sightings.entry(place).or_insert(Sighting { is_polled: false, line });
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
    if case.is_whole {
        check_survival(case, &sightings, findings);
    }
}

fn check_origins(case: &Case, polled: &Sightings<'_>, findings: &mut Findings) {
    for (&(partition, offset, value), &Sighting { line, .. }) in polled {
        let text = || format!("offset {offset} of {partition} holds {value}");
        match case.sent(value).filter(|sent| sent.partition == partition) {
            Some(sent) if case.outcome(sent) == Outcome::Failed => {
                findings.add(&ABORTED_READ, text(), [sent.line, line])
            }
            // In a history that breaks off, its send may not have ended yet.
            None if case.is_whole => findings.add(&PHANTOM, text(), [line]),
            _ => {}
        }
    }
}

/// Wherever one key has two different things in a partition, the two best attested. One that was never polled is first.
fn conflicts<'a, K: Ord, V: Copy>(
    sightings: &Sightings<'a>,
    split: impl Fn(i64, u64) -> (K, V),
) -> impl Iterator<Item = ((&'a str, K), [(V, Line); 2])> {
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

fn check_survival(case: &Case, sightings: &Sightings<'_>, findings: &mut Findings) {
    let mut due = BTreeMap::new();
    for sent in case.sends.iter().filter(|sent| case.outcome(sent) == Outcome::Ok) {
        due.insert((sent.partition.as_str(), sent.value), (sent.offset, sent.line));
    }
    for (&(partition, offset, value), sighting) in sightings.iter().filter(|(_, sighting)| sighting.is_polled) {
        if case.sent(value).is_some_and(|sent| sent.partition == partition && case.outcome(sent) != Outcome::Failed) {
            due.insert((partition, value), (Some(offset), sighting.line));
        }
    }
    let mut at_end = BTreeMap::<&str, BTreeMap<i64, Line>>::new();
    for (poll, offset, value) in case.polled_by(Reading::Final) {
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
