//! The failover benchmark's load, from librdkafka. The parent module describes what it reads and prints.

use std::io::{self, BufWriter, Stdout, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rdkafka::message::DeliveryResult;
use rdkafka::producer::{BaseRecord, Producer, ProducerContext, PurgeConfig, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message};

use super::PARTITIONS;

const INTERVAL: Duration = Duration::from_millis(10);
const FLUSH_TIME: Duration = Duration::from_secs(30);
const VALUE: &[u8] = &[0; 100];

pub fn run() -> Result<()> {
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    for order in &orders {
        let words: Vec<_> = order.split(' ').collect();
        let [bootstrap, topic, ref timeout_ms @ ..] = words[..] else { bail!("{order:?} is not an order") };
        let producer = connect(bootstrap, timeout_ms.first().copied())?;
        write_until(&orders, &producer, topic)?;
        if producer.flush(FLUSH_TIME).is_err() {
            // This fails whatever is left.
            producer.purge(PurgeConfig::default().queue().inflight());
            producer.flush(FLUSH_TIME)?;
        }
        producer.context().add("stopped");
        producer.context().flush()?;
    }
    Ok(())
}

fn connect(bootstrap: &str, timeout_ms: Option<&str>) -> Result<ThreadedProducer<Reports>> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap).set("enable.idempotence", "true");
    if let Some(timeout_ms) = timeout_ms {
        for name in ["request.timeout.ms", "socket.timeout.ms", "socket.connection.setup.timeout.ms"] {
            config.set(name, timeout_ms);
        }
    }
    Ok(config.create_with_context(Reports(Mutex::new(BufWriter::new(io::stdout()))))?)
}

fn write_until(stop: &Receiver<String>, producer: &ThreadedProducer<Reports>, topic: &str) -> Result<()> {
    let mut next = Instant::now();
    while stop.recv_timeout(next.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout) {
        for partition in 0..PARTITIONS as i32 {
            let record = BaseRecord::<(), _, _>::with_opaque_to(topic, Box::new(now())).partition(partition);
            if let Err((error, _)) = producer.send(record.payload(VALUE)) {
                producer.context().add(&format!("failed {error}"));
            }
        }
        producer.context().flush()?;
        next += INTERVAL;
    }
    Ok(())
}

struct Reports(Mutex<BufWriter<Stdout>>);

impl Reports {
    fn add(&self, line: &str) {
        // The next flush meets the same error.
        let _ = writeln!(self.0.lock(), "{line}");
    }

    fn flush(&self) -> io::Result<()> {
        self.0.lock().flush()
    }
}

impl ClientContext for Reports {}

impl ProducerContext for Reports {
    /// When the record was sent.
    type DeliveryOpaque = Box<u128>;

    fn delivery(&self, result: &DeliveryResult<'_>, sent: Box<u128>) {
        self.add(&match result {
            Ok(record) => format!("acknowledged {} {sent} {}", record.partition(), now()),
            Err((error, _)) => format!("failed {error}"),
        });
    }
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()
}
