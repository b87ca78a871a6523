//! One program for each client library. It runs for a system's whole turn, so that no trial pays for its start.
//!
//! It reads the line `BOOTSTRAP TOPIC [TIMEOUT_MS]`, makes a new idempotent acks=all client, and writes 100 bytes to
//! each of 12 partitions every 10 ms. The timeout is for requests and for connecting; all else is left at its default.
//! At the next line it stops, gives the last records 30 s, and closes the client. It prints these lines, with times in
//! microseconds since the Unix epoch:
//!
//! ```text
//! acknowledged PARTITION SENT ARRIVED
//! failed CAUSE
//! stopped
//! ```

pub mod librdkafka;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{ChildStdin, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use parking_lot::{Mutex, MutexGuard};

use super::acknowledgements::Acknowledgements;
use crate::cluster::BenchCluster;
use crate::java::Java;
use crate::process::ChildProcess;
use crate::programs::{go_program, source_path};

pub const PARTITIONS: usize = 12;

pub struct ProducerProcess {
    pub library: ClientLibrary,
    process: ChildProcess,
    stdin: ChildStdin,
    log_path: PathBuf,
    acknowledgements: Arc<Mutex<Acknowledgements>>,
    /// Ends when the program does, or prints nonsense.
    reader: Option<thread::JoinHandle<Result<()>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum ClientLibrary {
    Java,
    Librdkafka,
    FranzGo,
}

impl ProducerProcess {
    pub fn launch(library: ClientLibrary, java: &Java, cluster: &BenchCluster<'_>) -> Result<Self> {
        let log = cluster.directory.path().join(format!("{library}.log"));
        let (process, orders, reports) =
            ChildProcess::start_with_pipes(library.command(java)?.stderr(File::create(&log)?))?;
        let acknowledgements = Arc::new(Mutex::new(Acknowledgements::default()));
        let shared = Arc::clone(&acknowledgements);
        let reader = thread::spawn(move || {
            BufReader::new(reports).lines().try_for_each(|line| {
                let line = line?;
                shared.lock().add_report_line(&line).with_context(|| format!("{library} printed {line:?}"))
            })
        });
        Ok(Self { library, process, stdin: orders, log_path: log, acknowledgements, reader: Some(reader) })
    }

    pub fn start(&mut self, bootstrap: &str, topic: &str, timeout: Option<Duration>) -> Result<()> {
        self.ensure_running()?;
        *self.acknowledgements() = Acknowledgements::default();
        let timeout = timeout.map(|timeout| format!(" {}", timeout.as_millis())).unwrap_or_default();
        Ok(writeln!(self.stdin, "{bootstrap} {topic}{timeout}")?)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.ensure_running()?;
        Ok(writeln!(self.stdin)?)
    }

    /// Since the last start.
    pub fn acknowledgements(&self) -> MutexGuard<'_, Acknowledgements> {
        self.acknowledgements.lock()
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        if let Some(Ok(outcome)) = self.reader.take_if(|reader| reader.is_finished()).map(thread::JoinHandle::join) {
            outcome?;
        }
        if self.process.has_ended()? {
            bail!("the {} producer has ended:\n{}", self.library, fs::read_to_string(&self.log_path)?);
        }
        Ok(())
    }
}

impl ClientLibrary {
    /// Builds the program if it needs that.
    pub fn command(self, java: &Java) -> Result<Command> {
        Ok(match self {
            Self::Java => java.tool(&source_path("failover/producers/SteadyProducer.java").to_string_lossy()),
            Self::Librdkafka => {
                let mut command = Command::new("/proc/self/exe");
                command.arg("librdkafka-producer");
                command
            }
            Self::FranzGo => Command::new(go_program("failover/producers/franz-go")?),
        })
    }

    /// Added to every target, for a client that backs off longer.
    pub fn backoff_allowance(self) -> Duration {
        if self == Self::FranzGo { Duration::from_millis(400) } else { Duration::ZERO }
    }

    /// franz-go lets 5 s pass between requests for metadata, and now and then queues a second one as it starts. A fault
    /// any sooner would measure the client's youth.
    pub fn time_until_it_can_refresh(self) -> Duration {
        if self == Self::FranzGo { Duration::from_secs(10) } else { Duration::ZERO }
    }
}

impl fmt::Display for ClientLibrary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Java => "Java",
            Self::Librdkafka => "librdkafka",
            Self::FranzGo => "franz-go",
        })
    }
}
