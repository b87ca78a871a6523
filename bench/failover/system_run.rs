//! Runs all of the failover benchmark's trials on one system.

use std::time::Duration;

use anyhow::{Context, Result};

use super::fault::Fault;
use super::metadata::ManyPartitions;
use super::producers::ProducerProcess;
use super::report::{FailoverResults, ReportRow, milliseconds};
use super::trial::TrialRunner;
use super::{FailoverOptions, SystemVariant};
use crate::cluster::BenchCluster;
use crate::java::Java;
use crate::network::Network;
use crate::system::System;

/// Starts a cluster and measures it. After an error, `results` holds what was measured until then.
pub async fn measure_system(
    system: System<'_>,
    java: &Java,
    network: &Network,
    options: &FailoverOptions,
    results: &mut FailoverResults,
) -> Result<()> {
    let (cluster, _) = BenchCluster::start(system, network, &results.variant.settings()).await?;
    let (trials, warm_up) = match results.variant {
        SystemVariant::Floodmark => (options.trials, options.warm_up.unwrap_or(10)),
        _ => (options.kafka_trials.unwrap_or(options.trials), options.warm_up.unwrap_or(180)),
    };

    let (mut faults, impossible): (Vec<Fault>, _) =
        options.faults.iter().partition(|fault| network.can_isolate() || !fault.is_network_partition());
    for fault in impossible {
        results.add_note(format!("\"{fault}\" was skipped, as no node can be isolated on this machine"));
    }
    if !faults.is_empty() {
        let producers = options.clients.iter().map(|&library| ProducerProcess::launch(library, java, &cluster));
        let producers = producers.collect::<Result<_>>()?;
        let mut runner = TrialRunner::new(&cluster, producers, Duration::from_secs(options.recovery_timeout));
        eprintln!("{}: warming up for {warm_up} s", results.variant);
        runner.warm_up(Duration::from_secs(warm_up)).await?;
        faults.sort_by_key(|fault| fault.nodes_restarted());
        for fault in faults {
            for trial in 1..=trials {
                runner.run(fault, trial, results).await.with_context(|| format!("{fault}, trial {trial}"))?;
            }
        }
    }

    for &partitions in &options.metadata {
        if let Err(error) = time_metadata(&cluster, partitions, trials.min(options.metadata_trials), results).await {
            // The cluster may be in any state after the error, so skip the remaining partition counts.
            results.give_up(ReportRow::Metadata(partitions), &error);
            break;
        }
    }
    Ok(())
}

async fn time_metadata(
    cluster: &BenchCluster<'_>,
    partitions: u32,
    trials: u32,
    results: &mut FailoverResults,
) -> Result<()> {
    eprintln!("{}: creating {partitions} partitions", results.variant);
    let row = ReportRow::Metadata(partitions);
    let topics = ManyPartitions::create(cluster, partitions).await?;
    for trial in 1..=trials {
        let time = topics.time_new_leaders(cluster).await?;
        results.add(row, Some(time), 0);
        eprintln!("{}: {row}, trial {trial}: {:.0} ms", results.variant, milliseconds(time));
    }
    Ok(())
}
