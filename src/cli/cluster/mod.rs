//! `floodmark cluster`: runs a whole cluster on this machine, with each node in a child process.

mod report;
mod user_command;

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use floodmark_config::Properties;
use floodmark_testing::{ClusterOptions, Launcher, Supervisor, WantedTopic, no_effect_note};
use tokio::time::timeout;

use report::{Reporter, report_chaos};
use user_command::UserCommand;

use super::line_queue::describe_dropped;
use super::node_config::use_kerberos_config;
use super::output::{flush_queued_lines, queue_standard_error, queue_standard_output};
use super::print_stderr;
use super::settings::{KeyValue, apply_environment, apply_overrides, parse_key_value};
use super::signals::stop_requested;

pub use user_command::CommandExit;

pub const DEFAULT_DATA_DIR: &str = "floodmark-data/cluster";
/// If the cluster is not ready after this long, the user is told where the nodes' logs are.
const SLOW_START_THRESHOLD: Duration = Duration::from_secs(10);

/// Run a local cluster until SIGTERM or Ctrl-C, or for as long as a command runs.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark cluster --port 19092 --override num.partitions=6\n  \
    floodmark cluster --port 0 --temp --topic orders:3 -- pytest\n  \
    floodmark cluster --port 0 --temp --chaos --seed 7 -- pytest")]
pub struct ClusterCommand {
    /// The number of nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=100))]
    nodes: u16,
    /// The first node's client port. The other nodes use the following ports, and each console's port is 1000 lower.
    /// With 0, every port is a free one
    #[arg(long, default_value_t = 9092)]
    port: u16,
    /// Where the nodes keep their settings, logs and data. A second run reuses it
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Keep everything in a new temporary directory, and remove that at the end
    #[arg(long, conflicts_with = "data_dir")]
    temp: bool,
    /// A topic to create before the cluster counts as ready. May be repeated
    #[arg(long = "topic", value_name = "NAME[:PARTITIONS]")]
    topics: Vec<WantedTopic>,
    /// A setting for every node. May be repeated
    #[arg(long = "override", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    overrides: Vec<KeyValue>,
    /// Print one line of JSON when the cluster is ready
    #[arg(long)]
    json: bool,
    /// Inject one fault after another while the command runs, and report what its producers have risked
    #[arg(long, requires = "command")]
    chaos: bool,
    /// The seed that chooses the faults [default: a random one]
    #[arg(long, requires = "chaos")]
    seed: Option<u64>,
    /// A command to run once the cluster is ready, with KAFKA_BOOTSTRAP_SERVERS set. The cluster then stops, and exits
    /// with the command's code
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl ClusterCommand {
    pub async fn run(self) -> Result<()> {
        let stop = stop_requested()?;
        queue_standard_output(describe_dropped)?;
        queue_standard_error(describe_dropped)?;
        let options = self.options()?;
        use_kerberos_config(&options.settings);
        let supervisor = Supervisor::new(options).await?;
        for note in &supervisor.cluster.notes {
            print_stderr(format_args!("{note}"));
        }
        let outcome = self.run_cluster(&supervisor, stop).await;
        let stopped = supervisor.stop().await;
        outcome.and(stopped)
    }

    fn options(&self) -> Result<ClusterOptions> {
        let has_command = !self.command.is_empty();
        let mut settings = Properties::default();
        // In a test suite, variables such as `KAFKA_COMPRESSION_TYPE` are meant for the application's client.
        if !self.temp && !has_command {
            for name in apply_environment(&mut settings)? {
                print_stderr(format_args!("{}", no_effect_note(&name)));
            }
        }
        apply_overrides(&mut settings, &self.overrides);
        Ok(ClusterOptions {
            node_count: self.nodes,
            first_port: self.port,
            data_dir: (!self.temp).then(|| self.data_dir.clone()),
            settings,
            // Ctrl-C goes to every process in the terminal's foreground group. A command that handles it may need the
            // cluster while it cleans up, so the nodes stay out of that group.
            launcher: Launcher::ChildProcesses {
                program: std::env::current_exe()?,
                has_own_process_group: has_command,
            },
            tracks_writes: self.chaos,
        })
    }

    async fn run_cluster(&self, supervisor: &Supervisor, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        let has_command = !self.command.is_empty();
        tokio::select! {
            biased;
            () = &mut stop => {
                // Exit code 0 would say that the command has succeeded.
                ensure!(!has_command, "stopped by a signal before the command was started");
                return Ok(());
            }
            started = self.start(supervisor) => started?,
        }
        let reporter = Reporter { is_json: self.json, has_command };
        reporter.report_ready(supervisor)?;

        let until_done = async {
            let Some((program, arguments)) = self.command.split_first() else {
                stop.await;
                return Ok(());
            };
            let seed = self.chaos.then(|| self.seed.unwrap_or_else(|| fastrand::u32(..).into()));
            if let Some(seed) = seed {
                print_stderr(format_args!("Injecting faults, with --seed {seed}."));
            }
            // The command shares the output, and the report must come before anything that it prints.
            flush_queued_lines();
            let command = UserCommand::start(program, arguments, supervisor)?;
            match seed {
                Some(seed) => run_under_chaos(command, supervisor, seed).await,
                None => command.wait().await,
            }
        };
        tokio::select! {
            biased;
            outcome = until_done => outcome,
            Err(error) = report_exits(supervisor, &reporter) => Err(error),
        }
    }

    /// Starts the nodes, and waits until the cluster takes writes.
    async fn start(&self, supervisor: &Supervisor) -> Result<()> {
        let mut started = std::pin::pin!(supervisor.start(&self.topics));
        if let Ok(outcome) = timeout(SLOW_START_THRESHOLD, &mut started).await {
            return outcome;
        }
        let logs = supervisor.cluster.data_dir().join("node-*.log");
        print_stderr(format_args!("still starting; {} say what the nodes are waiting for", logs.display()));
        started.await
    }
}

/// Runs the schedule until the command ends, and returns the command's outcome.
async fn run_under_chaos(command: UserCommand, supervisor: &Supervisor, seed: u64) -> Result<()> {
    let outcome = tokio::select! {
        outcome = command.wait() => outcome,
        never = supervisor.run_schedule(seed) => match never {},
    };
    let timeline = supervisor.timeline();
    let stop = stop_requested()?;
    let risks = tokio::select! {
        risks = supervisor.assess_producers() => risks,
        () = stop => Err(anyhow!("a signal has ended the wait for the cluster to heal")),
    };
    report_chaos(seed, &timeline, &risks);
    outcome
}

/// Reports each node that exits by itself.
async fn report_exits(supervisor: &Supervisor, reporter: &Reporter) -> Result<Infallible> {
    loop {
        reporter.report_exit(supervisor, &supervisor.next_unexpected_exit().await)?;
    }
}
