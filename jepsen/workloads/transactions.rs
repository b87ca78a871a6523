//! The `transactions` workload: transactions read and write three partitions, and then commit, abort, or are abandoned
//! by their producer.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use rdkafka::Offset;
use serde::{Deserialize, Serialize};

use super::{Workload, WorkloadTopic, is_transactional};
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::consumer::RecordingConsumer;
use crate::clients::probe::Probe;
use crate::clients::transactor::{run_transactions, wait_for_open_transactions};
use crate::clients::{ReadMode, TransactionEnd};
use crate::history::{HistoryEvent, OperationOutcome};
use crate::run::Run;

pub const WORKLOAD: Workload =
    Workload { name: "transactions", topics: &[TOPIC], start, settle, finish: |_| Ok(()), check };
pub(super) const TOPIC: WorkloadTopic = WorkloadTopic { name: "transactions", partitions: 3, settings: &[] };

const MIN_COMMITS: usize = 10;

const STUCK_PARTITION: Anomaly = Anomaly {
    name: "stuck-partition",
    meaning: "Long after every producer had gone, a transaction was still open, and hid all that followed it.",
    cause: AnomalyCause::Loss,
};

/// A partition's offsets at the end of a run, when every transaction should have ended or timed out.
#[derive(Serialize, Deserialize)]
struct FinalStableOffset {
    partition: String,
    last_stable_offset: i64,
    high_watermark: i64,
}

impl HistoryEvent for FinalStableOffset {
    const KIND: &str = "stable";
}

fn start(run: &Arc<Run>) {
    for name in ["transactor-1", "transactor-2"] {
        run.spawn_client(name, move |run| read_and_write(run, name));
    }
    for node in run.setup.node_ids() {
        run.spawn_client(&format!("transaction-probe-{node}"), move |run| {
            Probe::new(run, node, &TOPIC).repeat(Probe::write_outside_transaction)
        });
    }
}

fn settle(run: &Run) {
    for index in 0..TOPIC.partitions {
        if let Some((last_stable_offset, high_watermark)) = wait_for_open_transactions(run, &TOPIC, index) {
            let partition = TOPIC.partition_name(index);
            run.history.record(&FinalStableOffset { partition, last_stable_offset, high_watermark });
        }
    }
}

/// Runs transactions that each poll once before they end.
fn read_and_write(run: &Arc<Run>, name: &str) -> Result<()> {
    let mut reader = RecordingConsumer::new(run, name, &TOPIC, ReadMode::Assigned)?;
    reader.assign(0..TOPIC.partitions, Offset::Beginning)?;
    let poll_within = |transaction| {
        reader.transaction = Some(transaction);
        reader.poll();
    };
    run_transactions(run, name, &TOPIC, || None, poll_within)
}

fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    // Another workload has transactions too, and they say nothing about how much this one has tested.
    let own_sends = parsed.sends.iter().filter(|sent| is_transactional(&sent.partition));
    let own_transactions = BTreeSet::from_iter(own_sends.filter_map(|sent| sent.transaction));
    let mut ended = parsed.history.entries::<TransactionEnd>()?;
    ended.retain(|transaction| own_transactions.contains(&transaction.id));
    let stable = parsed.history.entries::<FinalStableOffset>()?;
    let count = |outcome| ended.iter().filter(|transaction| transaction.outcome == outcome).count();
    findings.require("committed transactions", count(OperationOutcome::Ok), MIN_COMMITS);
    findings.require("aborted transactions", count(OperationOutcome::Failed), 1);
    findings.require_at_end("last stable offsets", stable.len(), TOPIC.partitions as usize);
    for stuck in stable.iter().filter(|offsets| offsets.last_stable_offset < offsets.high_watermark) {
        let FinalStableOffset { partition, last_stable_offset, high_watermark } = &**stuck;
        findings.add(
            &STUCK_PARTITION,
            format!("{partition} is stable up to {last_stable_offset} of {high_watermark}"),
            [stuck.line],
        );
    }
    Ok(())
}
