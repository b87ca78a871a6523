//! Controls the failover benchmark's producer programs, one for each client library. A program runs through all trials
//! of a system, so that no trial pays for its start-up.
//!
//! A program reads the line `BOOTSTRAP TOPIC [TIMEOUT_MS]` from standard input, creates a new idempotent producer with
//! acks=all, and writes 100 bytes to each of 12 partitions every 10 ms. The timeout applies to requests and to
//! connecting; every other setting keeps its default. At the next input line, the program stops writing, waits up to
//! 30 s for the last records, and closes the producer. It prints these lines, with times in microseconds since
//! the Unix epoch:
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

/// A running producer program, and the delivery reports that it has printed.
pub struct ProducerProcess {
    pub library: ClientLibrary,
    process: ChildProcess,
    stdin: ChildStdin,
    log_path: PathBuf,
    acknowledgements: Arc<Mutex<Acknowledgements>>,
    /// The thread that parses the program's output. It ends when the program exits, or prints a line that is not a
    /// report.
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
        let log_path = cluster.directory.path().join(format!("{library}.log"));
        let (process, stdin, reports) =
            ChildProcess::start_with_pipes(library.command(java)?.stderr(File::create(&log_path)?))?;
        let acknowledgements = Arc::new(Mutex::new(Acknowledgements::default()));
        let shared = Arc::clone(&acknowledgements);
        let reader = thread::spawn(move || {
            for line in BufReader::new(reports).lines() {
                let line = line?;
                shared.lock().add_report_line(&line).with_context(|| format!("{library} printed {line:?}"))?;
            }
            Ok(())
        });
        Ok(Self { library, process, stdin, log_path, acknowledgements, reader: Some(reader) })
    }

    /// Tells the program to start writing to `topic` with a new producer, and forgets the earlier reports.
    pub fn start(&mut self, bootstrap: &str, topic: &str, timeout: Option<Duration>) -> Result<()> {
        self.ensure_running()?;
        *self.acknowledgements() = Acknowledgements::default();
        let timeout = timeout.map(|timeout| format!(" {}", timeout.as_millis())).unwrap_or_default();
        Ok(writeln!(self.stdin, "{bootstrap} {topic}{timeout}")?)
    }

    /// Tells the program to stop writing, without waiting for it.
    pub fn stop(&mut self) -> Result<()> {
        self.ensure_running()?;
        Ok(writeln!(self.stdin)?)
    }

    /// The reports since the last call of [`Self::start`].
    pub fn acknowledgements(&self) -> MutexGuard<'_, Acknowledgements> {
        self.acknowledgements.lock()
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        if let Some(Ok(reader_result)) =
            self.reader.take_if(|reader| reader.is_finished()).map(thread::JoinHandle::join)
        {
            reader_result?;
        }
        if self.process.has_ended()? {
            bail!("the {} producer has ended:\n{}", self.library, fs::read_to_string(&self.log_path)?);
        }
        Ok(())
    }
}

impl ClientLibrary {
    /// The command that runs this library's producer program. For franz-go, builds the program first.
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

    /// Extra time that is added to every target, for a client that backs off longer than the others.
    pub fn backoff_allowance(self) -> Duration {
        if self == Self::FranzGo { Duration::from_millis(400) } else { Duration::ZERO }
    }

    /// How long a new client must run before a fault. franz-go waits 5 s between metadata requests, and sometimes
    /// queues a second request as it starts. An earlier fault would measure that wait instead of the broker.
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
