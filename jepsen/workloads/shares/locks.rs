//! Checks that one leader never has a record out to two consumers at once, nor, with ordering, two records of one key.
//!
//! A client cannot see when a node takes or drops a lock. So the check uses only the time for which a lock was
//! certainly held, and compares only deliveries of the same leader epoch, since a new leader knows of no locks.

use std::collections::BTreeMap;

use super::group_history::{GroupHistory, RecordId};
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::share_session::{AcknowledgeType, Acknowledgement, Delivery};
use crate::history::{HistoryEntry, Micros, OperationOutcome};

/// A node may end a lock this much early, because it rounds its times.
const CLOCK_TOLERANCE_US: Micros = 20_000;

const DOUBLE_LOCK: Anomaly = Anomaly {
    name: "double-lock",
    meaning: "A leader gave out a record while another consumer's lock on it, from the same leader, was live.",
    cause: AnomalyCause::Bug,
};
const CONCURRENT_KEY: Anomaly = Anomaly {
    name: "concurrent-key",
    meaning: "A leader had two records of one key out at once, in a share group with ordering by key.",
    cause: AnomalyCause::Bug,
};

/// One consumer's lock on one record.
#[derive(Clone, Copy)]
struct Lock<'a> {
    record: RecordId<'a>,
    delivery: &'a HistoryEntry<Delivery>,
    /// The lock did not end before this time.
    held_until: Micros,
}

pub fn check(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    let mut acknowledgements = BTreeMap::<_, Vec<_>>::new();
    for acknowledgement in &history.acknowledgements {
        acknowledgements.entry(acknowledgement.delivery).or_default().push(acknowledgement);
    }
    let mut by_record = BTreeMap::<_, Vec<_>>::new();
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for (delivery, record, value) in history.delivered() {
        let Some(epoch) = delivery.leader_epoch else { continue };
        let leader = (delivery.via, epoch);
        let sent_for_delivery = acknowledgements.get(&delivery.id).map_or(&[][..], Vec::as_slice);
        let lock = Lock { record, delivery, held_until: held_until(delivery, record.offset, sent_for_delivery) };
        by_record.entry((leader, record)).or_default().push(lock);
        if let Some(key) = parsed.send_of(value).and_then(|sent| sent.key).filter(|_| history.group.is_ordered) {
            by_key.entry((leader, record.partition, key)).or_default().push(lock);
        }
    }
    for (first, second) in by_record.values().flat_map(|locks| overlapping_pairs(locks)) {
        let text = format!("{} and {} both held {}", first.delivery.client, second.delivery.client, first.record);
        findings.add(&DOUBLE_LOCK, text, [first.delivery.line, second.delivery.line]);
    }
    for ((.., key), locks) in &by_key {
        for (first, second) in overlapping_pairs(locks).filter(|(first, second)| first.record != second.record) {
            let text =
                format!("offset {} and {} have the key {key}, and were both out", first.record.offset, second.record);
            findings.add(&CONCURRENT_KEY, text, [first.delivery.line, second.delivery.line]);
        }
    }
}

/// The time until which the lock on `offset` certainly lasted, given the acknowledgements for its delivery.
///
/// A node that restarts, or closes the connection, drops the lock without the client's knowledge. So the lock counts
/// only up to the start of a later request that the node has answered within the same session.
fn held_until(delivery: &Delivery, offset: i64, acknowledgements: &[&HistoryEntry<Acknowledgement>]) -> Micros {
    let duration = (Micros::from(delivery.lock_ms) * 1000).saturating_sub(CLOCK_TOLERANCE_US);
    let mut expires = delivery.began_us.saturating_add(duration);
    let mut held_until = delivery.began_us;
    for sent in acknowledgements.iter().take_while(|sent| sent.outcome != OperationOutcome::Unknown) {
        held_until = sent.began_us.min(expires);
        match sent.records.iter().find(|(acknowledged, _)| *acknowledged == offset) {
            None => {}
            // A renewal that was answered too late proves nothing: it also succeeds if the record is finished.
            Some((_, AcknowledgeType::Renew)) if sent.outcome == OperationOutcome::Ok && sent.at < expires => {
                expires = sent.began_us.saturating_add(duration);
            }
            Some(_) => break,
        }
    }
    held_until
}

/// The pairs of locks of which neither can have ended before the other was taken. `locks` are in the order of their
/// deliveries' lines.
fn overlapping_pairs<'a, 'b>(locks: &'b [Lock<'a>]) -> impl Iterator<Item = (&'b Lock<'a>, &'b Lock<'a>)> {
    locks.iter().enumerate().flat_map(|(index, first)| {
        let is_same_fetch = move |second: &&Lock<'_>| second.delivery.line == first.delivery.line;
        let taken_before_first_ended = locks[index + 1..]
            .iter()
            .take_while(move |second| is_same_fetch(second) || second.delivery.at < first.held_until);
        taken_before_first_ended
            .filter(move |second| is_same_fetch(second) || first.delivery.at < second.held_until)
            .map(move |second| (first, second))
    })
}
