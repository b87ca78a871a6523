//! librdkafka's producer, writing unique values to every partition of a topic.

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

/// Between two records to one partition.
const INTERVAL: Duration = Duration::from_millis(25);

pub struct SendRecorder(pub Arc<Run>);

impl ClientContext for SendRecorder {}

impl ProducerContext for SendRecorder {
    type DeliveryOpaque = Box<Sent>;

    /// Any error may come after an attempt that was written, whatever librdkafka says of its persistence (KAFKA-13574).
    fn delivery(&self, result: &DeliveryResult<'_>, mut sent: Box<Sent>) {
        match result {
            Ok(record) => {
                (sent.outcome, sent.offset) = (OperationOutcome::Ok, Some(record.offset()).filter(|at| *at >= 0))
            }
            Err((error, _)) => sent.error = Some(error.to_string()),
        }
        record_send(&self.0, &sent);
    }
}

pub(super) fn record_send(run: &Run, sent: &Sent) {
    run.history.record(sent);
    if sent.outcome == OperationOutcome::Ok {
        run.observed.lock().record_acknowledgement(&sent.partition, sent.began_us);
    }
}

/// A send of the next value that begins now.
pub fn begin_send(run: &Run, client: &str, partition: String) -> Sent {
    Sent {
        client: client.to_owned(),
        partition,
        value: run.next_value(),
        began_us: run.history.now(),
        outcome: OperationOutcome::Unknown,
        offset: None,
        error: None,
        via: None,
        transaction: None,
    }
}

/// Writes for as long as the run is under load. After a fatal error a new producer takes over.
pub fn write(run: &Arc<Run>, name: &str, topic: &WorkloadTopic) -> Result<()> {
    for life in (1..).take_while(|_| run.is_under_load()) {
        let (client, began_us) = (format!("{name}.{life}"), run.history.now());
        let producer: BaseProducer<_> = config(run, &client).create_with_context(SendRecorder(run.clone()))?;
        while run.is_under_load() && producer.client().fatal_error().is_none() {
            (0..topic.partitions)
                .for_each(|index| send(&producer, begin_send(run, &client, topic.partition_name(index)), topic, index));
            producer.poll(INTERVAL);
        }
        if let Some((code, why)) = producer.client().fatal_error() {
            run.history.record(&FatalError { client, began_us, error: format!("{code}: {why}") });
        }
        close(run, &producer)?;
    }
    Ok(())
}

pub fn config(run: &Run, client: &str) -> ClientConfig {
    let (mut config, waits_for_all) = (super::config(run, client), run.setup.acks == Acks::All);
    config.set("acks", if waits_for_all { "all" } else { "1" }).set("enable.idempotence", waits_for_all.to_string());
    // When a record times out librdkafka takes a new epoch, and sends again what may have been written in the old.
    config.set("request.timeout.ms", "1500").set("message.timeout.ms", "0");
    config
}

/// Has every record reported. What is purged is reported like any other error.
pub fn close<C: ProducerContext>(run: &Run, producer: &BaseProducer<C>) -> Result<()> {
    if producer.client().fatal_error().is_none() {
        drop(producer.flush(run.setup.recovery_timeout()));
    }
    abandon(run, producer)
}

/// The same without waiting for any to be written.
pub fn abandon<C: ProducerContext>(run: &Run, producer: &BaseProducer<C>) -> Result<()> {
    producer.purge(PurgeConfig::default().queue().inflight());
    Ok(producer.flush(run.setup.recovery_timeout())?)
}

pub fn send(producer: &BaseProducer<SendRecorder>, sent: Sent, topic: &WorkloadTopic, index: i32) {
    let (run, payload, sent) = (&producer.context().0, sent.value.to_string(), Box::new(sent));
    let record = BaseRecord::<(), _, _>::with_opaque_to(topic.name, sent).partition(index).payload(&payload);
    if let Err((error, record)) = producer.send(record) {
        record_send(
            run,
            &Sent { outcome: OperationOutcome::Failed, error: Some(error.to_string()), ..*record.delivery_opaque },
        );
    }
}
