//! A librdkafka producer whose transactions write to every partition of a topic, and then commit, abort, or are
//! abandoned.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer};

use super::probe::Probe;
use super::producer::{self, SendRecorder};
use super::{Sent, TransactionEnd};
use crate::history::OperationOutcome;
use crate::run::{Run, wait_until};
use crate::workloads::WorkloadTopic;

const TIMEOUT_MS: &str = "4000";
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs transactions until the load ends, replacing the producer after any failure. Three times in four the new
/// producer keeps the transactional id and so fences the old one. Otherwise the old transaction must time out.
///
/// `while_open` is called with the id of each transaction, between its writes and its end.
pub fn run_transactions(
    run: &Arc<Run>,
    name: &str,
    topic: &WorkloadTopic,
    pick_key: fn() -> Option<u8>,
    mut while_open: impl FnMut(u64),
) -> Result<()> {
    for incarnation in (1..).take_while(|_| run.is_under_load()) {
        let client = format!("{name}.{incarnation}");
        let mut config = producer::config(run, &client);
        config.set("acks", "all").set("enable.idempotence", "true").set("transaction.timeout.ms", TIMEOUT_MS);
        config.set("transactional.id", format!("{name}.{}", incarnation / 4));
        let producer: BaseProducer<_> = config.create_with_context(SendRecorder(run.clone()))?;
        let mut is_usable = with_retries(run, || producer.init_transactions(ATTEMPT_TIMEOUT)).is_ok();
        while is_usable && run.is_under_load() && producer.begin_transaction().is_ok() {
            let id = run.next_value();
            // Write to every partition, and twice to one, so that the order within a transaction is tested too.
            for index in (0..topic.partitions).chain(fastrand::choice(0..topic.partitions)) {
                let sent = producer::begin_send(run, &client, topic.partition_name(index));
                producer::send(&producer, Sent { key: pick_key(), transaction: Some(id), ..sent }, topic, index);
            }
            while_open(id);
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

/// Waits for a partition's last stable offset to reach its high watermark, and returns the last pair that was seen.
pub fn wait_for_open_transactions(run: &Run, topic: &WorkloadTopic, index: i32) -> Option<(i64, i64)> {
    let partition = topic.partition_name(index);
    let mut last = None;
    wait_until(run.setup.recovery_timeout(), || {
        let Some(leader) = run.observed.lock().leader(&partition) else { return false };
        let mut probe = Probe::new(run, leader, topic);
        let stable_offset = probe.list_end_offset(index, true);
        let high_watermark = probe.list_end_offset(index, false);
        last = stable_offset.zip(high_watermark).or(last);
        last.is_some_and(|(stable, end)| stable == end)
    });
    last
}
