//! A cluster that runs in a test's own process.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use floodmark_config::Properties;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::chaos::Chaos;
use crate::{AppliedFault, ChaosStatus, ClusterOptions, ControlEndpoint, Fault, Launcher, Supervisor, WantedTopic};

/// Describes a cluster for [`Self::run`]. It has free ports, and a temporary directory.
#[must_use]
pub struct TestCluster {
    node_count: u16,
    topics: Vec<WantedTopic>,
    settings: Properties,
}

/// A test's handle to its cluster. Clones are cheap, and work on any runtime.
#[derive(Clone)]
pub struct RunningCluster {
    bootstrap_servers: String,
    control: ControlEndpoint,
    chaos: Arc<Chaos>,
    supervisor_runtime: Handle,
}

impl Default for TestCluster {
    fn default() -> Self {
        Self::new()
    }
}

impl TestCluster {
    /// Three nodes, with no topics.
    pub fn new() -> Self {
        Self { node_count: 3, topics: Vec::new(), settings: Properties::default() }
    }

    pub fn nodes(self, node_count: u16) -> Self {
        Self { node_count, ..self }
    }

    /// Adds a topic, which exists before the test starts.
    pub fn topic(mut self, name: &str, partitions: u16) -> Self {
        self.topics.push(WantedTopic { name: name.to_owned(), partitions: Some(partitions) });
        self
    }

    /// Adds a setting for every node.
    pub fn setting(mut self, key: &str, value: &str) -> Self {
        self.settings.set(key, value, "TestCluster::setting");
        self
    }

    /// Starts the cluster, runs `test`, and removes the cluster. Call this from a plain `#[test]` function.
    ///
    /// `test` runs on a thread and a tokio runtime of its own, so it may block. If a node panics, this function panics at
    /// once, even while `test` is waiting for that node.
    ///
    /// # Panics
    ///
    /// If the cluster does not start, or if `test` or a node panics.
    pub fn run<T: Send + 'static>(self, test: impl AsyncFnOnce(RunningCluster) -> T + Send + 'static) -> T {
        let supervise = || Builder::new_current_thread().enable_all().build()?.block_on(self.supervise(test));
        match supervise() {
            Ok(Ok(result)) => result,
            Ok(Err(panic)) => resume_unwind(panic),
            Err(error) => panic!("{error:#}"),
        }
    }

    async fn supervise<T: Send + 'static>(
        self,
        test: impl AsyncFnOnce(RunningCluster) -> T + Send + 'static,
    ) -> Result<thread::Result<T>> {
        let options = ClusterOptions {
            node_count: self.node_count,
            first_port: 0,
            data_dir: None,
            settings: self.settings,
            launcher: Launcher::Threads,
            tracks_writes: false,
        };
        let supervisor = Supervisor::new(options).await?;
        for note in &supervisor.cluster.notes {
            eprintln!("{note}");
        }
        let run_test = async {
            supervisor.start(&self.topics).await?;
            let cluster = RunningCluster {
                bootstrap_servers: supervisor.cluster.bootstrap_servers(),
                control: supervisor.control.clone(),
                chaos: supervisor.chaos.clone(),
                supervisor_runtime: Handle::current(),
            };
            tokio::select! {
                biased;
                Err(error) = fail_on_panic(&supervisor) => Err(error),
                outcome = run_on_own_thread(test, cluster) => outcome,
            }
        };
        let outcome = run_test.await;
        let cluster = supervisor.cluster.clone();
        supervisor.stop().await?;
        // A node may have panicked just before the test ended, or while a fault was stopping it.
        cluster.check_no_panic()?;
        outcome
    }
}

async fn fail_on_panic(supervisor: &Supervisor) -> Result<()> {
    loop {
        let exit = supervisor.next_unexpected_exit().await;
        if exit.has_panicked {
            bail!("node {} panicked: {}", exit.node, exit.reason);
        }
        eprintln!("node {} is down: {}", exit.node, exit.reason);
    }
}

/// Dropping the future leaves the thread running.
async fn run_on_own_thread<T: Send + 'static>(
    test: impl AsyncFnOnce(RunningCluster) -> T + Send + 'static,
    cluster: RunningCluster,
) -> Result<thread::Result<T>> {
    let (alive, ended) = oneshot::channel::<()>();
    let run = move || {
        let _alive = alive;
        let runtime = Builder::new_multi_thread().enable_all().build()?;
        let result = runtime.block_on(test(cluster));
        runtime.shutdown_background();
        std::io::Result::Ok(result)
    };
    let name = thread::current().name().unwrap_or("test").to_owned();
    let thread = thread::Builder::new().name(name).spawn(run).context("cannot start the test's thread")?;
    // The channel closes without a message when the thread ends, even by a panic.
    let _ = ended.await;
    Ok(match thread.join() {
        Ok(result) => Ok(result.context("cannot start the test's runtime")?),
        Err(panic) => Err(panic),
    })
}

impl RunningCluster {
    /// The brokers' addresses, as a value for `bootstrap.servers`.
    pub fn bootstrap_servers(&self) -> &str {
        &self.bootstrap_servers
    }

    /// Where another program, or a browser, can control this cluster.
    pub fn control(&self) -> &ControlEndpoint {
        &self.control
    }

    /// Returns once `fault` is in effect.
    pub async fn apply(&self, fault: Fault) -> Result<AppliedFault> {
        let chaos = self.chaos.clone();
        self.supervisor_runtime
            .spawn(async move { chaos.apply(fault).await })
            .await
            .context("the cluster has stopped")?
    }

    pub async fn status(&self) -> Result<ChaosStatus> {
        let chaos = self.chaos.clone();
        self.supervisor_runtime.spawn(async move { chaos.status().await }).await.context("the cluster has stopped")
    }
}

#[cfg(test)]
mod tests {
    use floodmark_faults::protocol::Query;

    use super::*;

    #[test]
    #[should_panic(expected = "node 2 panicked: a planted panic")]
    fn a_nodes_panic_fails_a_test_that_would_wait_for_ever() {
        TestCluster::new().run(async |cluster| {
            let node = cluster.chaos.cluster.node(2).unwrap().incarnation().unwrap();
            // The node may be gone before it replies.
            let _ = node.connection.query::<()>(Query::Panic).await;
            loop {
                thread::park();
            }
        })
    }
}
