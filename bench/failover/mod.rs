//! The failover benchmark: how long writes stall when a node fails, as three real client libraries see it.

mod acknowledgements;
mod fault;
mod metadata;
pub mod producers;
mod report;
mod system_run;
mod topics;
mod trial;

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};

use self::fault::Fault;
use self::producers::ClientLibrary;
use self::report::{FailoverResults, render_report};
use crate::java::Java;
use crate::network::Network;
use crate::system::System;

/// Without this setting, leadership would move back to a restarted node in the middle of a later trial.
const NO_REBALANCING: &str = "auto.leader.rebalance.enable=false\n";
/// Settings that make Kafka detect a failure in about a second, as Floodmark does.
const SHORT_TIMEOUTS: &str = "broker.session.timeout.ms=1000\nbroker.heartbeat.interval.ms=200\n\
    controller.quorum.fetch.timeout.ms=1000\ncontroller.quorum.request.timeout.ms=1000\n\
    controller.quorum.election.timeout.ms=500\ncontroller.quorum.election.backoff.max.ms=500\n\
    replica.lag.time.max.ms=1000\n";

#[derive(Args)]
pub struct FailoverOptions {
    /// The systems to run
    #[arg(long, value_delimiter = ',', default_values_t = SystemVariant::value_variants().to_vec(), value_enum)]
    only: Vec<SystemVariant>,
    /// The faults to cause. Without a value, none
    #[arg(long, value_delimiter = ',', num_args = 0.., default_values_t = Fault::value_variants().to_vec(), value_enum)]
    faults: Vec<Fault>,
    /// The clients that write, all at the same time
    #[arg(long, value_delimiter = ',', default_values_t = ClientLibrary::value_variants().to_vec(), value_enum)]
    clients: Vec<ClientLibrary>,
    /// How often each fault is measured
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    trials: u32,
    /// How often each fault is measured on Kafka, whose trials are slow [default: as --trials]
    #[arg(long, value_name = "TRIALS", value_parser = value_parser!(u32).range(1..))]
    kafka_trials: Option<u32>,
    /// How long each system is written to before it is measured [default: 180 for Kafka, 10 for Floodmark]
    #[arg(long, value_name = "SECONDS")]
    warm_up: Option<u64>,
    /// How long a trial waits for writes to resume
    #[arg(long = "patience", value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u64).range(1..))]
    recovery_timeout: u64,
    /// The partition counts at which the time until Metadata shows new leaders is measured. Without a value, none
    #[arg(long, value_name = "PARTITIONS", value_delimiter = ',', num_args = 0.., default_values_t = [12, 10_000])]
    #[arg(value_parser = value_parser!(u32).range(3..))]
    metadata: Vec<u32>,
    /// The maximum number of trials for each partition count of --metadata
    #[arg(long, value_name = "TRIALS", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    metadata_trials: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SystemVariant {
    Floodmark,
    Kafka,
    KafkaShortTimeouts,
}

pub async fn run(floodmark: &Path, options: &FailoverOptions) -> Result<()> {
    let java = Java::with_kafka()?;
    // Build the clients first. That may download dependencies, which is impossible inside the network namespace.
    for library in &options.clients {
        library.command(&java)?;
    }
    let network = Network::namespaces_if_possible(floodmark)?;

    let mut all_results = Vec::new();
    for &variant in &options.only {
        let system =
            if variant == SystemVariant::Floodmark { System::Floodmark(floodmark) } else { System::Kafka(&java) };
        let mut results = FailoverResults::new(variant);
        if let Err(error) = system_run::measure_system(system, &java, &network, options, &mut results).await {
            results.mark_aborted(&error);
        }
        println!("{}", render_report(std::slice::from_ref(&results)));
        all_results.push(results);
    }
    if all_results.len() > 1 {
        println!("{}", render_report(&all_results));
    }
    ensure!(!all_results.iter().any(FailoverResults::was_aborted), "not everything was measured");
    Ok(())
}

impl SystemVariant {
    fn settings(self) -> String {
        [NO_REBALANCING, if self == Self::KafkaShortTimeouts { SHORT_TIMEOUTS } else { "" }].concat()
    }
}

impl fmt::Display for SystemVariant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Floodmark => "Floodmark",
            Self::Kafka => "Kafka",
            Self::KafkaShortTimeouts => "Kafka, short timeouts",
        })
    }
}
