//! The command-line flags, and their translation into a [`Setup`] for each run.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::cluster::settings;
use crate::nemesis::{Combination, Fault, Target};
use crate::setup::{Acks, Setup, System};
use crate::workloads::WORKLOADS;

const AFTER_HELP: &str = "Examples:
  jepsen --nodes 5 --faults split,isolate+kill --targets controller
  jepsen --acks 1 --faults isolate       must report lost records
  jepsen --system kafka --seconds 150

Exit codes: 0 valid, 1 invalid, 2 could not run, 3 inconclusive, 4 loss that the settings allow.";

/// Starts a cluster, attacks it under load, heals it, and checks what its clients saw.
#[derive(Parser)]
#[command(name = "jepsen", args_conflicts_with_subcommands = true, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub action: Option<JepsenAction>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
pub enum JepsenAction {
    /// Check saved histories again, and rewrite their reports
    Check {
        /// A run's folder, or the history in it
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<PathBuf>,
    },
    /// What the harness runs inside its sandbox
    #[command(hide = true)]
    Record { plan: String },
}

#[derive(Args)]
pub struct Options {
    /// The broker to test
    #[arg(long, value_enum, default_value_t = System::Floodmark)]
    pub system: System,
    /// The size of the cluster. Every node is a broker and a voter
    #[arg(long, default_value = "3", value_parser = three_or_five())]
    nodes: usize,
    /// The replication factor. A majority of it is the minimum ISR
    #[arg(long, default_value = "3", value_parser = three_or_five())]
    replicas: usize,
    /// How long to keep injecting faults, up to 600; extended if the run would be inconclusive. For a soak, use --runs
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// The seed for the order, targets and lengths of the faults [default: a random one]
    #[arg(long)]
    seed: Option<u32>,
    /// How many runs to make, with one seed after another
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    runs: u16,
    #[arg(long, value_delimiter = ',', help = Combination::SHORT_HELP, long_help = Combination::help())]
    faults: Vec<Combination>,
    /// Which nodes the faults are aimed at
    #[arg(long, value_delimiter = ',', value_enum, default_values_t = Target::value_variants().to_vec())]
    targets: Vec<Target>,
    /// What the clients do, all at the same time
    #[arg(long, value_delimiter = ',', default_values = WORKLOADS.map(|workload| workload.name))]
    #[arg(value_parser = WORKLOADS.map(|workload| workload.name))]
    workloads: Vec<String>,
    /// The producers' acks setting
    #[arg(long, value_enum, default_value_t = Acks::All)]
    acks: Acks,
    /// Set flush.messages=1, without which Kafka acknowledges what it has not flushed
    #[arg(long)]
    durable: bool,
    /// Set log.write.caching=true, so that Floodmark acknowledges what it has not flushed
    #[arg(long)]
    write_caching: bool,
    /// Allow unclean leader elections
    #[arg(long)]
    unclean: bool,
    /// One more line for every node's properties file
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Run on 127.0.0.1 without namespaces, and so without network faults and power loss
    #[arg(long)]
    pub loopback: bool,
    /// The floodmark program to test [default: one built from this checkout]
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,
    /// Where each run gets a folder
    #[arg(long, value_name = "FOLDER", default_value = "jepsen-runs")]
    pub out: PathBuf,
}

impl Options {
    /// Validates the flags and returns the setup of each run. The setups differ only in their seeds.
    pub fn setups(&self) -> Result<Vec<Setup>> {
        let nodes = self.nodes;
        let replicas = self.replicas;
        ensure!(replicas <= nodes, "--replicas {replicas} needs as many nodes, and there are {nodes}");
        ensure!(
            !self.write_caching || self.system == System::Floodmark,
            "--write-caching applies only to Floodmark; Kafka always caches writes"
        );
        let workloads = WORKLOADS.iter().map(|workload| workload.name.to_owned());
        let setup = Setup {
            system: self.system,
            nodes,
            replicas,
            seconds: self.seconds,
            seed: 0,
            faults: self.faults.clone(),
            targets: self.targets.clone(),
            workloads: workloads.filter(|name| self.workloads.contains(name)).collect(),
            acks: self.acks,
            durable: self.durable,
            write_caching: self.write_caching,
            unclean: self.unclean,
            settings: self.settings.clone(),
            loopback: self.loopback,
        };
        if let Some(reason) = self.faults.iter().find_map(|round| Fault::why_impossible(round.faults(), &setup)) {
            bail!(reason);
        }
        settings::check_user_settings(&setup)?;
        let first_seed = self.seed.unwrap_or_else(|| fastrand::u32(..1_000_000));
        Ok((0..self.runs).map(|run| Setup { seed: first_seed.wrapping_add(run.into()), ..setup.clone() }).collect())
    }
}

fn three_or_five() -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(["3", "5"]).try_map(|count| count.parse::<usize>())
}
