//! A producer that writes at a steady rate, and times its acknowledgements over a period that the caller chooses.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::time::{sleep, timeout};

use super::load::{LoadGenerator, LoadPattern, LoadResult};
use crate::cluster::BenchCluster;
use crate::wait::WAIT_TIMEOUT;

const LOAD: LoadPattern = LoadPattern::Steady { records_a_second: 500 };
/// A shorter period has too few records for a p99.
const MIN_TIMED_PERIOD: Duration = Duration::from_secs(1);

pub struct SteadyProducer<'a> {
    cluster: &'a BenchCluster<'a>,
    topic: String,
    process: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

/// The latencies of the records that were sent in the timed period.
pub struct AcknowledgementTimes {
    pub period: Duration,
    pub median_ms: f64,
    pub p99_ms: f64,
}

impl<'a> SteadyProducer<'a> {
    /// Starts writing to a new topic, and returns once records are being acknowledged. None of them is timed yet.
    pub async fn start(cluster: &'a BenchCluster<'a>, generator: &LoadGenerator) -> Result<Self> {
        let topic = generator.new_topic(cluster, LOAD).await?;
        // This load ignores the duration, and runs until its input is closed.
        let mut command = generator.command(cluster, &topic, LOAD, Duration::ZERO);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let input = process.stdin.take().context("a pipe is missing")?;
        let mut output = BufReader::new(process.stdout.take().context("a pipe is missing")?).lines();
        let line = next_line(&mut output).await?;
        ensure!(line == "ready", "the steady producer has printed {line:?}");
        Ok(Self { cluster, topic, process, input, output })
    }

    pub async fn time_for(self, time: Duration) -> Result<AcknowledgementTimes> {
        self.time_during(async {
            sleep(time).await;
            Ok(())
        })
        .await
    }

    /// Times the records that are sent until `work` has finished. Then stops the producer, requires every replica to
    /// hold every record, and deletes the topic.
    pub async fn time_during(mut self, work: impl Future<Output = Result<()>>) -> Result<AcknowledgementTimes> {
        self.input.write_all(b"\n").await?;
        let began = Instant::now();
        work.await?;
        let period = began.elapsed();
        drop(self.input);
        let result: LoadResult = serde_json::from_str(&next_line(&mut self.output).await?)?;
        ensure!(self.process.wait().await?.success(), "the steady producer has failed");
        ensure!(period >= MIN_TIMED_PERIOD, "the timed work took only {period:.2?}, which is too short for a p99");
        self.cluster.wait_until_replicated(&self.topic, result.records).await?;
        self.cluster.delete_topic_and_files(&self.topic).await?;
        Ok(AcknowledgementTimes { period, median_ms: result.median, p99_ms: result.p99 })
    }
}

async fn next_line(output: &mut Lines<BufReader<ChildStdout>>) -> Result<String> {
    let line = timeout(WAIT_TIMEOUT, output.next_line()).await.context("the steady producer is stuck")?;
    line?.context("the steady producer has failed")
}
