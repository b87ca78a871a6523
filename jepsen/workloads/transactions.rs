//! Transactions that read and write three partitions, and then commit, abort, or lose their producer.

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

pub const WORKLOAD: Workload = Workload { name: "transactions", topics: &[TOPIC], start, finish: |_| Ok(()), check };
pub(super) const TOPIC: WorkloadTopic = WorkloadTopic { name: "transactions", partitions: 3, settings: &[] };

const TIMEOUT_MS: &str = "4000";
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_COMMITS: usize = 10;

const STUCK_PARTITION: Anomaly = Anomaly {
    name: "stuck-partition",
    meaning: "Long after every producer had gone, a transaction was still open, and hid all that followed it.",
    cause: AnomalyCause::Loss,
};

/// A partition once every transaction should have timed out.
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
    run.spawn_client(|run| {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| run_transactions(run, "transactor-2"));
            run_transactions(run, "transactor-1")
                .and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        (0..TOPIC.partitions).for_each(|index| wait_for_open_transactions(run, index));
        Ok(())
    });
    for node in run.setup.node_ids() {
        run.spawn_client(move |run| Probe::new(run, node, &TOPIC).repeat(Probe::write_outside_transaction));
    }
}

/// A producer is replaced after any failure. Its successor either fences it, or takes another id and lets it time out.
fn run_transactions(run: &Arc<Run>, name: &str) -> Result<()> {
    let mut reader = RecordingConsumer::new(run, name, &TOPIC, ReadMode::Assigned)?;
    reader.assign(0..TOPIC.partitions, Offset::Beginning)?;
    for life in (1..).take_while(|_| run.is_under_load()) {
        let client = format!("{name}.{life}");
        let mut config = producer::config(run, &client);
        config.set("acks", "all").set("enable.idempotence", "true").set("transaction.timeout.ms", TIMEOUT_MS);
        config.set("transactional.id", format!("{name}.{}", life / 4));
        let producer: BaseProducer<_> = config.create_with_context(SendRecorder(run.clone()))?;
        let mut is_sound = with_retries(run, || producer.init_transactions(ATTEMPT_TIMEOUT)).is_ok();
        while is_sound && run.is_under_load() && producer.begin_transaction().is_ok() {
            let id = *reader.transaction.insert(run.next_value());
            for index in (0..TOPIC.partitions).chain(fastrand::choice(0..TOPIC.partitions)) {
                let sent = producer::begin_send(run, &client, TOPIC.partition_name(index));
                producer::send(&producer, Sent { transaction: Some(id), ..sent }, &TOPIC, index);
            }
            reader.poll();
            let outcome;
            (outcome, is_sound) = end_transaction(run, &producer);
            run.history.record(&TransactionEnd { id, outcome });
        }
        producer::abandon(run, &producer)?;
    }
    Ok(())
}

/// Also says whether the producer goes on.
fn end_transaction(run: &Run, producer: &BaseProducer<SendRecorder>) -> (OperationOutcome, bool) {
    let is_written = with_retries(run, || producer.flush(ATTEMPT_TIMEOUT)).is_ok();
    match fastrand::u8(0..40) {
        8.. if is_written => match with_retries(run, || producer.commit_transaction(ATTEMPT_TIMEOUT)) {
            Ok(()) => (OperationOutcome::Ok, true),
            Err(_) => (OperationOutcome::Unknown, false),
        },
        1.. if is_written => {
            (OperationOutcome::Failed, with_retries(run, || producer.abort_transaction(ATTEMPT_TIMEOUT)).is_ok())
        }
        _ => (OperationOutcome::Failed, false),
    }
}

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

fn wait_for_open_transactions(run: &Run, index: i32) {
    let (partition, mut last) = (TOPIC.partition_name(index), None);
    wait_until(run.setup.recovery_timeout(), || {
        let Some(leader) = run.observed.lock().leader(&partition) else { return false };
        let mut probe = Probe::new(run, leader, &TOPIC);
        last = probe.list_end_offset(index, true).zip(probe.list_end_offset(index, false)).or(last);
        last.is_some_and(|(stable, end)| stable == end)
    });
    if let Some((last_stable_offset, high_watermark)) = last {
        run.history.record(&FinalStableOffset { partition, last_stable_offset, high_watermark });
    }
}

fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let (ended, stable) = (case.history.entries::<TransactionEnd>()?, case.history.entries::<FinalStableOffset>()?);
    let count = |outcome| ended.iter().filter(|transaction| transaction.outcome == outcome).count();
    findings.require("committed transactions", count(OperationOutcome::Ok), MIN_COMMITS);
    findings.require("aborted transactions", count(OperationOutcome::Failed), 1);
    findings.require_at_end("last stable offsets", stable.len(), TOPIC.partitions as usize);
    for stuck in stable.iter().filter(|each| each.last_stable_offset < each.high_watermark) {
        let FinalStableOffset { partition, last_stable_offset, high_watermark } = &**stuck;
        findings.add(
            &STUCK_PARTITION,
            format!("{partition} is stable up to {last_stable_offset} of {high_watermark}"),
            [stuck.line],
        );
    }
    Ok(())
}
