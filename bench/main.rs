//! Benchmarks that compare Floodmark with Apache Kafka. Each system runs as three nodes on this machine, from the same
//! settings.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "benchmarks run on the real machine")]

mod cluster;
mod comparison;
mod console;
mod delay_proxy;
mod failover;
mod figures;
mod flapping;
mod java;
mod network;
mod performance;
mod process;
mod programs;
mod queues;
mod samples;
mod system;
mod throughput;
mod tls;
mod usage;
mod wait;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use jepsen::programs::floodmark;

use crate::wait::unless_interrupted;

/// Measures three nodes of Floodmark, and of Apache Kafka, on this machine. Needs Linux.
#[derive(Parser)]
#[command(args_override_self = true)]
struct BenchOptions {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// Use this floodmark program, instead of building one from this checkout
    #[arg(long, global = true, value_name = "PATH")]
    binary: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Speed, cost, latency and scale, as tables, JSON and plots. Needs Go, and for Kafka Java 17 and Maven
    Performance(performance::PerformanceOptions),
    /// Share groups: speed, cost and latency, each beside its target. Needs Go, and for Kafka Java 17 and Maven
    Queues(queues::QueuesOptions),
    /// Speed, CPU time and memory under Kafka's own performance tools. Needs Java 17 and Maven
    Throughput(throughput::ThroughputOptions),
    /// How long writes stall when a node fails. Needs a JDK 17, Maven, Go, iproute2 and util-linux
    Failover(failover::FailoverOptions),
    /// Checks that neither a busy machine nor a pause of the whole cluster makes Floodmark fail over
    Flapping(flapping::FlappingOptions),
    /// Runs the librdkafka producer that `failover` starts as a child process
    #[command(hide = true)]
    LibrdkafkaProducer,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let BenchOptions { benchmark, binary } = BenchOptions::parse();
    match benchmark {
        Benchmark::Throughput(options) => throughput::run(&floodmark(binary.as_deref())?, &options).await,
        Benchmark::Performance(options) => {
            unless_interrupted(performance::run(&floodmark(binary.as_deref())?, &options)).await
        }
        Benchmark::Queues(options) => unless_interrupted(queues::run(&floodmark(binary.as_deref())?, &options)).await,
        Benchmark::Failover(options) => {
            unless_interrupted(failover::run(&floodmark(binary.as_deref())?, &options)).await
        }
        Benchmark::Flapping(options) => {
            unless_interrupted(flapping::run(&floodmark(binary.as_deref())?, &options)).await
        }
        Benchmark::LibrdkafkaProducer => failover::producers::librdkafka::run(),
    }
}
