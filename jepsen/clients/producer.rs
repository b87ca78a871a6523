//! A librdkafka producer that writes unique values to every partition of a topic, and records each send.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext, PurgeConfig};
use rdkafka::{ClientConfig, ClientContext, Message};

use super::{FatalError, Sent};
use crate::history::OperationOutcome;
use crate::run::Run;
use crate::setup::Acks;
use crate::workloads::WorkloadTopic;

/// The pause between two records to the same partition.
const INTERVAL: Duration = Duration::from_millis(25);

/// Records each send in the history when librdkafka reports its delivery.
pub struct SendRecorder(pub Arc<Run>);

impl ClientContext for SendRecorder {}

impl ProducerContext for SendRecorder {
    type DeliveryOpaque = Box<Sent>;

    /// An error leaves the outcome unknown. Any error may follow an attempt that was written, whatever librdkafka says
    /// about the record's persistence (KAFKA-13574).
    fn delivery(&self, result: &DeliveryResult<'_>, mut sent: Box<Sent>) {
        match result {
            Ok(record) => {
                sent.outcome = OperationOutcome::Ok;
                sent.offset = Some(record.offset()).filter(|offset| *offset >= 0);
            }
            Err((error, _)) => sent.error = Some(error.to_string()),
        }
        record_send(&self.0, &sent);
    }
}

/// Writes a finished send to the history, and tells the observer if it was acknowledged.
pub(super) fn record_send(run: &Run, sent: &Sent) {
    run.history.end(sent.value, sent);
    if sent.outcome == OperationOutcome::Ok {
        run.observed.lock().record_acknowledgement(&sent.partition, sent.began_us);
    }
}

/// Creates the history entry for a send of the next value that begins now.
pub fn begin_send(run: &Run, client: &str, partition: String) -> Sent {
    Sent {
        client: client.to_owned(),
        partition,
        value: run.next_value(),
        key: None,
        began_us: run.history.now(),
        outcome: OperationOutcome::Unknown,
        offset: None,
        error: None,
        via: None,
        transaction: None,
    }
}

/// Writes records without keys for as long as the run is under load.
pub fn write(run: &Arc<Run>, name: &str, topic: &WorkloadTopic) -> Result<()> {
    write_with_keys(run, name, topic, || None)
}

/// Writes for as long as the run is under load. After a fatal error a new producer takes over.
pub fn write_with_keys(run: &Arc<Run>, name: &str, topic: &WorkloadTopic, pick_key: fn() -> Option<u8>) -> Result<()> {
    for incarnation in (1..).take_while(|_| run.is_under_load()) {
        let client = format!("{name}.{incarnation}");
        let began_us = run.history.now();
        let producer: BaseProducer<_> = config(run, &client).create_with_context(SendRecorder(run.clone()))?;
        while run.is_under_load() && producer.client().fatal_error().is_none() {
            for index in 0..topic.partitions {
                let sent = begin_send(run, &client, topic.partition_name(index));
                send(&producer, Sent { key: pick_key(), ..sent }, topic, index);
            }
            producer.poll(INTERVAL);
        }
        if let Some((code, reason)) = producer.client().fatal_error() {
            run.history.record(&FatalError { client, began_us, error: format!("{code}: {reason}") });
        }
        close(run, &producer)?;
    }
    Ok(())
}

pub fn config(run: &Run, client: &str) -> ClientConfig {
    let mut config = super::config(run, client);
    let waits_for_all = run.setup.acks == Acks::All;
    config.set("acks", if waits_for_all { "all" } else { "1" }).set("enable.idempotence", waits_for_all.to_string());
    // Records never time out. When one does, librdkafka bumps the producer epoch and resends records that may already
    // have been written in the old epoch, which would duplicate them.
    config.set("request.timeout.ms", "1500").set("message.timeout.ms", "0");
    config
}

/// Gives the outstanding records time to be written, and then calls [`abandon`] for the rest.
pub fn close<C: ProducerContext>(run: &Run, producer: &BaseProducer<C>) -> Result<()> {
    if producer.client().fatal_error().is_none() {
        // A timeout is no failure: `abandon` reports the records that are left.
        let _ = producer.flush(run.setup.recovery_timeout());
    }
    abandon(run, producer)
}

/// Purges the outstanding records and waits for their delivery reports, which carry an error.
pub fn abandon<C: ProducerContext>(run: &Run, producer: &BaseProducer<C>) -> Result<()> {
    producer.purge(PurgeConfig::default().queue().inflight());
    Ok(producer.flush(run.setup.recovery_timeout())?)
}

/// Queues a record. If librdkafka refuses it, it never left the client, so it is recorded as failed.
pub fn send(producer: &BaseProducer<SendRecorder>, sent: Sent, topic: &WorkloadTopic, index: i32) {
    let run = &producer.context().0;
    let payload = sent.value.to_string();
    let key = sent.key.map(|key| key.to_string());
    run.history.begin(sent.value, &sent);
    let sent = Box::new(sent);
    let mut record = BaseRecord::with_opaque_to(topic.name, sent).partition(index).payload(&payload);
    record.key = key.as_ref();
    if let Err((error, record)) = producer.send(record) {
        record_send(
            run,
            &Sent { outcome: OperationOutcome::Failed, error: Some(error.to_string()), ..*record.delivery_opaque },
        );
    }
}
