//! The failover benchmark's producer program for librdkafka. The parent module describes its input and output.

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
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
const VALUE: &[u8] = &[0; 100];

pub fn run() -> Result<()> {
    let (sender, input_lines) = mpsc::channel();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            if sender.send(line).is_err() {
                break;
            }
        }
    });
    for line in &input_lines {
        let words: Vec<_> = line.split(' ').collect();
        let [bootstrap, topic, ref timeout_ms @ ..] = words[..] else {
            bail!("expected BOOTSTRAP TOPIC [TIMEOUT_MS], not {line:?}")
        };
        let producer = connect(bootstrap, timeout_ms.first().copied())?;
        write_until(&input_lines, &producer, topic)?;
        if producer.flush(FLUSH_TIMEOUT).is_err() {
            // Purging reports every outstanding record as failed.
            producer.purge(PurgeConfig::default().queue().inflight());
            producer.flush(FLUSH_TIMEOUT)?;
        }
        producer.context().print_line("stopped");
        producer.context().flush()?;
    }
    Ok(())
}

fn connect(bootstrap: &str, timeout_ms: Option<&str>) -> Result<ThreadedProducer<DeliveryReporter>> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", bootstrap).set("enable.idempotence", "true");
    if let Some(timeout_ms) = timeout_ms {
        for name in ["request.timeout.ms", "socket.timeout.ms", "socket.connection.setup.timeout.ms"] {
            config.set(name, timeout_ms);
        }
    }
    Ok(config.create_with_context(DeliveryReporter(Mutex::new(BufWriter::new(io::stdout()))))?)
}

/// Writes a record to every partition once per [`INTERVAL`], until a line arrives on `stop` or standard input ends.
fn write_until(stop: &Receiver<String>, producer: &ThreadedProducer<DeliveryReporter>, topic: &str) -> Result<()> {
    let mut next = Instant::now();
    while stop.recv_timeout(next.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout) {
        for partition in 0..PARTITIONS as i32 {
            let record = BaseRecord::<(), _, _>::with_opaque_to(topic, Box::new(now_micros())).partition(partition);
            if let Err((error, _)) = producer.send(record.payload(VALUE)) {
                producer.context().print_line(&format!("failed {error}"));
            }
        }
        producer.context().flush()?;
        next += INTERVAL;
    }
    Ok(())
}

/// Prints a line for each delivery report.
struct DeliveryReporter(Mutex<BufWriter<Stdout>>);

impl DeliveryReporter {
    fn print_line(&self, line: &str) {
        // A delivery callback cannot return an error. The next flush fails in the same way, and reports it.
        let _ = writeln!(self.0.lock(), "{line}");
    }

    fn flush(&self) -> io::Result<()> {
        self.0.lock().flush()
    }
}

impl ClientContext for DeliveryReporter {}

impl ProducerContext for DeliveryReporter {
    /// When the record was sent, in microseconds since the Unix epoch.
    type DeliveryOpaque = Box<u128>;

    fn delivery(&self, result: &DeliveryResult<'_>, sent_at: Box<u128>) {
        self.print_line(&match result {
            Ok(record) => format!("acknowledged {} {sent_at} {}", record.partition(), now_micros()),
            Err((error, _)) => format!("failed {error}"),
        });
    }
}

fn now_micros() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()
}
