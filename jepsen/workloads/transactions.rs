//! The `transactions` workload: transactions read and write three partitions, and then commit, abort, or are abandoned
//! by their producer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::Offset;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer};
use serde::{Deserialize, Serialize};

use super::{Workload, WorkloadTopic};
use crate::checker::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::consumer::RecordingConsumer;
use crate::clients::probe::Probe;
use crate::clients::producer::{self, SendRecorder};
use crate::clients::{ReadMode, Sent, TransactionEnd};
use crate::history::{HistoryEvent, OperationOutcome};
use crate::run::{Run, wait_until};

pub const WORKLOAD: Workload =
    Workload { name: "transactions", topics: &[TOPIC], start, settle, finish: |_| Ok(()), check };
pub(super) const TOPIC: WorkloadTopic = WorkloadTopic { name: "transactions", partitions: 3, settings: &[] };

const TIMEOUT_MS: &str = "4000";
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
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
        run.spawn_client(name, move |run| run_transactions(run, name));
    }
    for node in run.setup.node_ids() {
        run.spawn_client(&format!("transaction-probe-{node}"), move |run| {
            Probe::new(run, node, &TOPIC).repeat(Probe::write_outside_transaction)
        });
    }
}

fn settle(run: &Run) {
    for index in 0..TOPIC.partitions {
        wait_for_open_transactions(run, index);
    }
}

/// Runs transactions until the load ends, replacing the producer after any failure. Three times in four the new
/// producer keeps the transactional id and so fences the old one. Otherwise the old transaction must time out.
fn run_transactions(run: &Arc<Run>, name: &str) -> Result<()> {
    let mut reader = RecordingConsumer::new(run, name, &TOPIC, ReadMode::Assigned)?;
    reader.assign(0..TOPIC.partitions, Offset::Beginning)?;
    for incarnation in (1..).take_while(|_| run.is_under_load()) {
        let client = format!("{name}.{incarnation}");
        let mut config = producer::config(run, &client);
        config.set("acks", "all").set("enable.idempotence", "true").set("transaction.timeout.ms", TIMEOUT_MS);
        config.set("transactional.id", format!("{name}.{}", incarnation / 4));
        let producer: BaseProducer<_> = config.create_with_context(SendRecorder(run.clone()))?;
        let mut is_usable = with_retries(run, || producer.init_transactions(ATTEMPT_TIMEOUT)).is_ok();
        while is_usable && run.is_under_load() && producer.begin_transaction().is_ok() {
            let id = run.next_value();
            reader.transaction = Some(id);
            // Write to every partition, and twice to one, so that the order within a transaction is tested too.
            for index in (0..TOPIC.partitions).chain(fastrand::choice(0..TOPIC.partitions)) {
                let sent = producer::begin_send(run, &client, TOPIC.partition_name(index));
                producer::send(&producer, Sent { transaction: Some(id), ..sent }, &TOPIC, index);
            }
            reader.poll();
            let outcome;
            (outcome, is_usable) = end_transaction(run, &producer);
            run.history.record(&TransactionEnd { id, outcome });
        }
        producer::abandon(run, &producer)?;
    }
    Ok(())
}

/// Commits, aborts or abandons the open transaction, at random. Returns its outcome, and whether the producer can be
/// used for another.
fn end_transaction(run: &Run, producer: &BaseProducer<SendRecorder>) -> (OperationOutcome, bool) {
    let is_written = with_retries(run, || producer.flush(ATTEMPT_TIMEOUT)).is_ok();
    // Of 40 transactions, 32 are committed, 7 are aborted, and 1 is abandoned.
    let roll = fastrand::u8(0..40);
    if !is_written || roll == 0 {
        return (OperationOutcome::Failed, false);
    }
    if roll < 8 {
        let is_aborted = with_retries(run, || producer.abort_transaction(ATTEMPT_TIMEOUT)).is_ok();
        return (OperationOutcome::Failed, is_aborted);
    }
    match with_retries(run, || producer.commit_transaction(ATTEMPT_TIMEOUT)) {
        Ok(()) => (OperationOutcome::Ok, true),
        Err(_) => (OperationOutcome::Unknown, false),
    }
}

/// Calls `attempt` up to six times while it fails with a retriable error. Retries stop when the load ends.
fn with_retries(run: &Run, attempt: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    for _ in (0..5).take_while(|_| run.is_under_load()) {
        match attempt() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {}
            Err(KafkaError::Flush(_)) => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// Waits for a partition's last stable offset to reach its high watermark, and records the last pair that was seen.
fn wait_for_open_transactions(run: &Run, index: i32) {
    let partition = TOPIC.partition_name(index);
    let mut last = None;
    wait_until(run.setup.recovery_timeout(), || {
        let Some(leader) = run.observed.lock().leader(&partition) else { return false };
        let mut probe = Probe::new(run, leader, &TOPIC);
        let stable_offset = probe.list_end_offset(index, true);
        let high_watermark = probe.list_end_offset(index, false);
        last = stable_offset.zip(high_watermark).or(last);
        last.is_some_and(|(stable, end)| stable == end)
    });
    if let Some((last_stable_offset, high_watermark)) = last {
        run.history.record(&FinalStableOffset { partition, last_stable_offset, high_watermark });
    }
}

fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let ended = parsed.history.entries::<TransactionEnd>()?;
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
