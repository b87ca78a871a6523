//! Transactions that read and write three partitions, and then commit, abort, or lose their producer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::Offset;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer};
use serde::{Deserialize, Serialize};

use super::{Topic, Workload};
use crate::checker::{Anomaly, Case, Cause, Findings};
use crate::clients::consumer::Reader;
use crate::clients::probe::Probe;
use crate::clients::producer::{self, Deliveries};
use crate::clients::{Reading, Sent, Transaction};
use crate::history::{Event, Outcome};
use crate::run::{Run, wait_until};

pub const WORKLOAD: Workload = Workload { name: "transactions", topics: &[TOPIC], start, finish: |_| Ok(()), check };
pub(super) const TOPIC: Topic = Topic { name: "transactions", partitions: 3, settings: &[] };

const TIMEOUT_MS: &str = "4000";
const ATTEMPT: Duration = Duration::from_secs(2);
const FEWEST_COMMITS: usize = 10;

const STUCK: Anomaly = Anomaly {
    name: "stuck-partition",
    meaning: "Long after every producer had gone, a transaction was still open, and hid all that followed it.",
    cause: Cause::Loss,
};

/// A partition once every transaction should have timed out.
#[derive(Serialize, Deserialize)]
struct Stable {
    partition: String,
    last_stable_offset: i64,
    high_watermark: i64,
}

impl Event for Stable {
    const KIND: &str = "stable";
}

fn start(run: &Arc<Run>) {
    run.spawn_client(|run| {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| transact(run, "transactor-2"));
            transact(run, "transactor-1").and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        (0..TOPIC.partitions).for_each(|index| await_stability(run, index));
        Ok(())
    });
    for node in run.setup.node_ids() {
        run.spawn_client(move |run| Probe::new(run, node, &TOPIC).repeat(Probe::write_astray));
    }
}

/// A producer is replaced after any failure. Its successor either fences it, or takes another id and lets it time out.
fn transact(run: &Arc<Run>, name: &str) -> Result<()> {
    let mut reader = Reader::new(run, name, &TOPIC, Reading::Assigned)?;
    reader.assign(0..TOPIC.partitions, Offset::Beginning)?;
    for life in (1..).take_while(|_| run.is_under_load()) {
        let client = format!("{name}.{life}");
        let mut config = producer::config(run, &client);
        config.set("acks", "all").set("enable.idempotence", "true").set("transaction.timeout.ms", TIMEOUT_MS);
        config.set("transactional.id", format!("{name}.{}", life / 4));
        let producer: BaseProducer<_> = config.create_with_context(Deliveries(run.clone()))?;
        let mut is_sound = persist(run, || producer.init_transactions(ATTEMPT)).is_ok();
        while is_sound && run.is_under_load() && producer.begin_transaction().is_ok() {
            let id = *reader.transaction.insert(run.next_value());
            for index in (0..TOPIC.partitions).chain(fastrand::choice(0..TOPIC.partitions)) {
                let sent = producer::begin(run, &client, TOPIC.partition(index));
                producer::send(&producer, Sent { transaction: Some(id), ..sent }, &TOPIC, index);
            }
            reader.poll();
            let outcome;
            (outcome, is_sound) = end(run, &producer);
            run.history.record(&Transaction { id, outcome });
        }
        producer::abandon(run, &producer)?;
    }
    Ok(())
}

/// Also says whether the producer goes on.
fn end(run: &Run, producer: &BaseProducer<Deliveries>) -> (Outcome, bool) {
    let is_written = persist(run, || producer.flush(ATTEMPT)).is_ok();
    match fastrand::u8(0..40) {
        8.. if is_written => match persist(run, || producer.commit_transaction(ATTEMPT)) {
            Ok(()) => (Outcome::Ok, true),
            Err(_) => (Outcome::Unknown, false),
        },
        1.. if is_written => (Outcome::Failed, persist(run, || producer.abort_transaction(ATTEMPT)).is_ok()),
        _ => (Outcome::Failed, false),
    }
}

fn persist(run: &Run, attempt: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    for _ in (0..5).take_while(|_| run.is_under_load()) {
        match attempt() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {}
            Err(KafkaError::Flush(_)) => {}
            outcome => return outcome,
        }
    }
    attempt()
}

fn await_stability(run: &Run, index: i32) {
    let (partition, mut last) = (TOPIC.partition(index), None);
    wait_until(run.setup.patience(), || {
        let Some(leader) = run.board.lock().leader(&partition) else { return false };
        let mut probe = Probe::new(run, leader, &TOPIC);
        last = probe.end(index, true).zip(probe.end(index, false)).or(last);
        last.is_some_and(|(stable, end)| stable == end)
    });
    if let Some((last_stable_offset, high_watermark)) = last {
        run.history.record(&Stable { partition, last_stable_offset, high_watermark });
    }
}

fn check(case: &Case, findings: &mut Findings) -> Result<()> {
    let (ended, stable) = (case.history.of::<Transaction>()?, case.history.of::<Stable>()?);
    let count = |outcome| ended.iter().filter(|transaction| transaction.outcome == outcome).count();
    findings.require("committed transactions", count(Outcome::Ok), FEWEST_COMMITS);
    findings.require("aborted transactions", count(Outcome::Failed), 1);
    findings.require_at_end("last stable offsets", stable.len(), TOPIC.partitions as usize);
    for stuck in stable.iter().filter(|each| each.last_stable_offset < each.high_watermark) {
        let Stable { partition, last_stable_offset, high_watermark } = &**stuck;
        findings.add(
            &STUCK,
            format!("{partition} is stable up to {last_stable_offset} of {high_watermark}"),
            [stuck.line],
        );
    }
    Ok(())
}
