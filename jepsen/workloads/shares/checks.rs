//! Checks that a share group is given only committed records, finishes each of them, and never sees an accepted one
//! again. The checks of [locks](super::locks) and of [ordering](super::ordering) have their own modules.

use std::collections::BTreeMap;

use anyhow::Result;

use super::group_history::{GroupHistory, RecordId, committed_records};
use super::{TOPIC, locks, ordering};
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::share_session::AcknowledgeType;
use crate::history::OperationOutcome;

const MIN_ACCEPTANCES: usize = 100;

const UNFINISHED_RECORD: Anomaly = Anomaly {
    name: "unfinished-record",
    meaning: "A share group neither accepted nor dead-lettered a committed record, and is no longer given it.",
    cause: AnomalyCause::Loss,
};
const DELIVERY_AFTER_ACCEPTANCE: Anomaly = Anomaly {
    name: "delivery-after-acceptance",
    meaning: "A share group was given a record in a fetch that was sent after its acceptance had been confirmed.",
    cause: AnomalyCause::StaleLeader,
};
const ABORTED_DELIVERY: Anomaly = Anomaly {
    name: "aborted-delivery",
    meaning: "A read_committed share group was given a value whose send or transaction had definitely failed.",
    cause: AnomalyCause::Bug,
};
const PHANTOM_DELIVERY: Anomaly = Anomaly {
    name: "phantom-delivery",
    meaning: "A share group was given a value that the final read does not have at that offset.",
    cause: AnomalyCause::Loss,
};

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let aborted = parsed.acknowledged().filter(|sent| parsed.outcome(sent) == OperationOutcome::Failed);
    let aborted_here = aborted.filter(|sent| sent.partition.starts_with(TOPIC.name));
    findings.require("aborted records for the share groups to skip", aborted_here.count(), 1);
    for history in GroupHistory::of_each_group(parsed)? {
        require_progress(&history, findings);
        check_only_committed_records_are_delivered(parsed, &history, findings);
        check_accepted_records_stay_away(&history, findings);
        locks::check(parsed, &history, findings);
        if history.group.is_ordered {
            ordering::check(parsed, &history, findings);
        }
        if parsed.is_complete {
            check_every_record_is_finished(parsed, &history, findings);
        }
    }
    Ok(())
}

/// Makes the run inconclusive unless the group has really done everything that its workers try.
fn require_progress(history: &GroupHistory, findings: &mut Findings) {
    let group = history.group.name;
    for (what, decision, minimum) in [
        ("acceptances", AcknowledgeType::Accept, MIN_ACCEPTANCES),
        ("releases", AcknowledgeType::Release, 1),
        ("rejections", AcknowledgeType::Reject, 1),
        ("renewals", AcknowledgeType::Renew, 1),
    ] {
        let confirmed = history.acknowledged_as(decision).filter(|(sent, _)| sent.outcome == OperationOutcome::Ok);
        findings.require(&format!("confirmed {what} in the group {group}"), confirmed.count(), minimum);
    }
    let records = history.deliveries.iter().flat_map(|delivery| &delivery.records);
    let redelivered = records.filter(|(.., delivery_count)| *delivery_count > 1);
    findings.require(&format!("redeliveries in the group {group}"), redelivered.count(), 1);
    let with_epoch = history.deliveries.iter().filter(|delivery| delivery.leader_epoch.is_some());
    findings.require(&format!("deliveries of a known leader epoch in the group {group}"), with_epoch.count(), 1);
    findings.require_at_end(&format!("dead letters of the group {group}"), history.dead_letters.len(), 1);
}

/// Checks the values that were delivered, and those that were copied into dead letters.
fn check_only_committed_records_are_delivered(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    let committed = committed_records(parsed);
    let delivered = history.delivered().map(|(delivery, record, value)| (delivery.line, record, value));
    let dead_lettered = history.dead_letters.iter().map(|dead_letter| {
        let record = RecordId { partition: &dead_letter.partition, offset: dead_letter.offset };
        (dead_letter.line, record, dead_letter.value)
    });
    for (line, record, value) in delivered.chain(dead_lettered) {
        let text = || format!("the group {} got {value} from {record}", history.group.name);
        if let Some(sent) = parsed.send_of(value).filter(|sent| parsed.outcome(sent) == OperationOutcome::Failed) {
            findings.add(&ABORTED_DELIVERY, text(), [sent.line, line]);
            continue;
        }
        // Past the end of the final read there may be a send of unknown outcome that took effect late.
        let at_or_after = committed.range(record..).next().filter(|(next, _)| next.partition == record.partition);
        if let Some((next, found)) = at_or_after
            && (*next != record || found.value != value)
        {
            findings.add(&PHANTOM_DELIVERY, text(), [line, found.line]);
        }
    }
}

fn check_accepted_records_stay_away(history: &GroupHistory, findings: &mut Findings) {
    let mut first_confirmations = BTreeMap::new();
    for (acceptance, record) in history.acknowledged_as(AcknowledgeType::Accept) {
        if acceptance.outcome == OperationOutcome::Ok {
            first_confirmations.entry(record).or_insert(acceptance);
        }
    }
    for (delivery, record, _) in history.delivered() {
        if let Some(acceptance) = first_confirmations.get(&record)
            && acceptance.at < delivery.began_us
        {
            let text = format!("{} accepted {record}, and {} then got it", acceptance.client, delivery.client);
            findings.add(&DELIVERY_AFTER_ACCEPTANCE, text, [acceptance.line, delivery.line]);
        }
    }
}

/// The final read has every acknowledged record, or else the common checks report a loss.
fn check_every_record_is_finished(parsed: &ParsedHistory, history: &GroupHistory, findings: &mut Findings) {
    let last_deliveries = BTreeMap::from_iter(history.delivered().map(|(delivery, record, _)| (record, delivery.line)));
    for (record, committed) in history.unfinished_records(parsed) {
        let text = format!("the group {} never finished {record}", history.group.name);
        let lines = last_deliveries.get(&record).copied().into_iter().chain([committed.line]);
        findings.add(&UNFINISHED_RECORD, text, lines);
    }
}
