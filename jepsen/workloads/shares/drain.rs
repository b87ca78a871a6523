//! The end of the `shares` workload: accepts whatever the groups still deliver, and reads the dead-letter topic, until
//! every record of the final read is accounted for.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;

use super::group_history::GroupHistory;
use super::{DEAD_LETTER_TOPIC, TOPIC, groups};
use crate::checker::ParsedHistory;
use crate::clients::dead_letters::DeadLetterReader;
use crate::clients::share_session::{AcknowledgeType, ShareSession};
use crate::history::OperationOutcome;
use crate::run::Run;

const MAX_RECORDS: i32 = 500;

/// Records by group, partition and offset.
type GroupRecords = BTreeSet<(String, String, i64)>;

/// Gives up after two recovery timeouts without progress. The checker reports the records that are left.
pub fn finish(run: &Run) -> Result<()> {
    let mut unfinished = unfinished_records(run)?;
    let dead_letters = DeadLetterReader::new(run, &DEAD_LETTER_TOPIC)?;
    let mut last_progress = Instant::now();
    let mut last_error = "none".to_owned();
    while !unfinished.is_empty() && last_progress.elapsed() < 2 * run.setup.recovery_timeout() {
        let count_before = unfinished.len();
        for group in groups(&run.setup) {
            for index in 0..TOPIC.partitions {
                // After an error, the next pass opens a new session.
                if let Err(error) = accept_available(run, group.name, index, &mut unfinished) {
                    last_error = format!("{error}, in the group {}", group.name);
                }
            }
        }
        for dead_letter in dead_letters.poll() {
            unfinished.remove(&(dead_letter.group, dead_letter.partition, dead_letter.offset));
        }
        if unfinished.len() < count_before {
            last_progress = Instant::now();
        }
    }
    if !unfinished.is_empty() {
        run.print_progress(&format!("the share groups do not drain; the last error was {last_error}"));
    }
    dead_letters.close_in_background();
    Ok(())
}

/// The records that the checker would report if the run ended now.
fn unfinished_records(run: &Run) -> Result<GroupRecords> {
    let parsed = ParsedHistory::new(run.history.read_so_far()?)?;
    let mut unfinished = GroupRecords::new();
    for history in GroupHistory::of_each_group(&parsed)? {
        for (record, _) in history.unfinished_records(&parsed) {
            unfinished.insert((history.group.name.to_owned(), record.partition.to_owned(), record.offset));
        }
    }
    Ok(unfinished)
}

/// Accepts records until a fetch comes back empty, or brings none that was unfinished.
fn accept_available(run: &Run, group: &str, index: i32, unfinished: &mut GroupRecords) -> Result<()> {
    let mut session = ShareSession::open(run, "drainer", group, &TOPIC, index)?;
    loop {
        let delivery = session.fetch(MAX_RECORDS, None)?;
        if delivery.records.is_empty() {
            return session.close();
        }
        let count_before = unfinished.len();
        let outcome = session.acknowledge(delivery.decide(|_| AcknowledgeType::Accept));
        // As in the checker, an acceptance of unknown outcome counts.
        if !matches!(outcome, Ok(OperationOutcome::Failed)) {
            for (offset, ..) in delivery.records {
                unfinished.remove(&(delivery.group.clone(), delivery.partition.clone(), offset));
            }
        }
        outcome?;
        // A broken broker may deliver the same records for ever.
        if unfinished.len() == count_before {
            return session.close();
        }
    }
}
