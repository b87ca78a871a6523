//! Runs the same share-group loads on Floodmark, on Floodmark with ordering by key, and on Kafka. Both clusters stay up
//! and are measured alternately, so that a machine whose speed drifts favours neither.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::{FIXED_RATE, Measurement, QueueLoad, QueueLoadGenerator, Supply, WORKERS};
use super::targets::{Column, Metric, Target, print_table};
use super::{Case, Contender, QueuesOptions};
use crate::cluster::BenchCluster;
use crate::java::Java;
use crate::network::Network;
use crate::system::System;
use crate::wait::{MAX_COOL_DOWN, wait_until_quiet};

/// The backlog of the cases that acknowledge in batches.
pub const BATCHED_RECORDS: u64 = 500_000;
/// The backlog of the cases that acknowledge one record at a time.
const SINGLE_RECORDS: u64 = 8_000;

const TARGETS_AGAINST_KAFKA: [Target; 4] = [
    (Metric::Rate, Some(2.0)),
    (Metric::Cpu, Some(3.0)),
    (Metric::MedianLatency, None),
    (Metric::P99Latency, Some(2.0)),
];
const TARGETS_OF_ORDERING: [Target; 2] = [(Metric::Rate, Some(0.5)), (Metric::Cpu, None)];

/// A case, as the tables name it and as the load generator runs it.
struct Workload {
    name: String,
    load: QueueLoad,
}

/// A contender, with its cluster if it takes part.
struct Entrant<'a> {
    contender: Contender,
    cluster: Option<&'a BenchCluster<'a>>,
    column: Column,
}

pub async fn run(floodmark: &Path, generator: &QueueLoadGenerator, options: &QueuesOptions) -> Result<()> {
    let workloads = wanted_workloads(options);
    if workloads.is_empty() {
        return Ok(());
    }
    let java = options.includes(Contender::Kafka).then(Java::with_kafka).transpose()?;
    let mut kafka_cluster = None;
    if let Some(java) = &java {
        let cluster = start(System::Kafka(java)).await?;
        warm_up(&cluster, generator, &workloads, Duration::from_secs(options.warm_up)).await?;
        kafka_cluster = Some(cluster);
    }
    let mut floodmark_cluster = None;
    if options.includes(Contender::Floodmark) || options.includes(Contender::Ordered) {
        floodmark_cluster = Some(start(System::Floodmark(floodmark)).await?);
    }

    let mut entrants = [Contender::Floodmark, Contender::Ordered, Contender::Kafka].map(|contender| {
        let cluster = if contender == Contender::Kafka { &kafka_cluster } else { &floodmark_cluster };
        let cluster = cluster.as_ref().filter(|_| options.includes(contender));
        Entrant { contender, cluster, column: Column::new(contender.heading()) }
    });
    for workload in &workloads {
        measure_in_turns(workload, &mut entrants, generator, options.rounds()).await?;
    }

    let [floodmark, ordered, kafka] = entrants.map(|entrant| entrant.column);
    let names = Vec::from_iter(workloads.iter().map(|workload| workload.name.as_str()));
    print_table(&format!("{WORKERS} workers, beside Kafka"), &floodmark, &kafka, &names, &TARGETS_AGAINST_KAFKA);
    if options.includes(Contender::Ordered) {
        print_table("Ordering by key", &ordered, &floodmark, &names, &TARGETS_OF_ORDERING);
    }
    Ok(())
}

fn wanted_workloads(options: &QueuesOptions) -> Vec<Workload> {
    let batches = |partitions| QueueLoad::new(Supply::Backlog(options.records(BATCHED_RECORDS)), partitions);
    let singly = |partitions| QueueLoad {
        is_singly: true,
        ..QueueLoad::new(Supply::Backlog(options.records(SINGLE_RECORDS)), partitions)
    };
    let latency = |partitions| QueueLoad::new(Supply::FixedRate(options.latency_time()), partitions);
    let paced = format!("{FIXED_RATE} records a second");
    let all = [
        (Case::Batches1, "in batches", batches(1)),
        (Case::Batches6, "in batches", batches(6)),
        (Case::Singly1, "one at a time", singly(1)),
        (Case::Singly6, "one at a time", singly(6)),
        (Case::Latency1, &paced, latency(1)),
        (Case::Latency6, &paced, latency(6)),
    ];
    let mut workloads = Vec::new();
    for (case, manner, load) in all {
        if options.wants(case) {
            let plural = if load.partitions == 1 { "" } else { "s" };
            workloads.push(Workload { name: format!("{} partition{plural}, {manner}", load.partitions), load });
        }
    }
    workloads
}

/// Starts a cluster, and prints the ids of its processes for a profiler to attach to.
async fn start(system: System<'_>) -> Result<BenchCluster<'_>> {
    let (cluster, _) = BenchCluster::start(system, &Network::Loopback, "").await?;
    let pids = Vec::from_iter(cluster.pids().map(|pid| pid.to_string()));
    eprintln!("{system}: the nodes are the processes {}", pids.join(","));
    Ok(cluster)
}

/// Measures all rounds of `workload`, in each of which the entrants take turns.
async fn measure_in_turns(
    workload: &Workload,
    entrants: &mut [Entrant<'_>],
    generator: &QueueLoadGenerator,
    rounds: u32,
) -> Result<()> {
    let load = workload.load;
    let has_backlog = matches!(load.supply, Supply::Backlog(_));
    // A group takes a heartbeat interval or two to form, so the groups of all turns form at the same time.
    let mut turns = Vec::new();
    for (index, entrant) in entrants.iter().enumerate() {
        // Ordering has a target only for its rate.
        let Some(cluster) = entrant.cluster.filter(|_| has_backlog || entrant.contender != Contender::Ordered) else {
            continue;
        };
        let mut topic = generator.new_topic(cluster, load).await?;
        for round in 0..rounds {
            // Every round's group can drain the same backlog, but must not see what another round's producer writes.
            if round > 0 && !has_backlog {
                topic = generator.new_topic(cluster, load).await?;
            }
            let workers = generator.launch_workers(cluster, &topic, load, entrant.contender).await?;
            turns.push((round, index, cluster, workers));
        }
    }
    turns.sort_by_key(|(round, ..)| *round);
    for (_, _, cluster, workers) in &mut turns {
        workers.wait_until_ready().await?;
        wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
    }
    for (_, index, cluster, workers) in turns {
        record(workload, &workers.measure().await?, &mut entrants[index].column);
        wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
    }
    Ok(())
}

fn record(workload: &Workload, measurement: &Measurement, column: &mut Column) {
    let Measurement { result, cpu_micros_per_record } = measurement;
    let samples = match workload.load.supply {
        Supply::Backlog(_) => [(Metric::Rate, result.rate()), (Metric::Cpu, *cpu_micros_per_record)],
        Supply::FixedRate(_) => [(Metric::MedianLatency, result.median), (Metric::P99Latency, result.p99)],
    };
    for (metric, sample) in samples {
        metric.record(column, &workload.name, sample);
    }
}

/// Runs every wanted workload on Kafka, again and again, until `time` is up. The JIT compiler reacts to the number of
/// requests, and each kind of request has its own code.
async fn warm_up(
    cluster: &BenchCluster<'_>,
    generator: &QueueLoadGenerator,
    workloads: &[Workload],
    time: Duration,
) -> Result<()> {
    let began = Instant::now();
    let mut column = Column::new("Kafka, warming up");
    while began.elapsed() < time {
        let mut topics = Vec::new();
        let mut turns = Vec::new();
        for workload in workloads {
            let topic = generator.new_topic(cluster, workload.load).await?;
            turns.push((workload, generator.launch_workers(cluster, &topic, workload.load, Contender::Kafka).await?));
            topics.push(topic);
        }
        for (workload, mut workers) in turns.into_iter().take_while(|_| began.elapsed() < time) {
            workers.wait_until_ready().await?;
            record(workload, &workers.measure().await?, &mut column);
        }
        for topic in &topics {
            cluster.delete_topic(topic).await?;
        }
    }
    wait_until_quiet(cluster, MAX_COOL_DOWN).await
}
