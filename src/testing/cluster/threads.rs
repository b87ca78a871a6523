//! Runs a node on threads of this process.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use floodmark_broker::{Node, NodeOptions};
use floodmark_config::NodeConfig;
use floodmark_console::Console;
use floodmark_faults::FaultAgent;
use floodmark_host::os::Runtimes;
use floodmark_raft::{MemoryStore, OpenStore};
use tokio::sync::{Notify, mpsc, oneshot};

use super::node::{ClusterNode, LaunchedNode, NodeExit, NodeOrder};

/// How the node's main thread has ended, unless it has failed.
enum Ending {
    Stopped,
    Killed,
    Panicked(String),
}

pub fn launch(
    node: &ClusterNode,
    socket: UnixStream,
    orders: mpsc::UnboundedReceiver<NodeOrder>,
) -> Result<LaunchedNode> {
    let id = node.id;
    let config = node.config.clone();
    let (ending_sender, ending) = oneshot::channel();
    // Sending fails only once the supervisor is gone.
    let run = move || drop(ending_sender.send(run_on_own_runtimes(config, socket, orders)));
    std::thread::Builder::new().name(format!("node-{id}")).spawn(run)?;
    let exit = async move {
        let ending = ending.await.unwrap_or_else(|_| Ok(Ending::Panicked("its main thread has ended".to_owned())));
        let has_panicked = matches!(ending, Ok(Ending::Panicked(_)));
        let reason = match ending {
            Ok(Ending::Stopped) => "it was stopped".to_owned(),
            Ok(Ending::Killed) => "it was killed".to_owned(),
            Ok(Ending::Panicked(message)) => message,
            Err(error) => format!("{error:#}"),
        };
        NodeExit { node: id, summary: format!("({reason})"), reason, has_panicked }
    };
    Ok(LaunchedNode { pid: None, exit: Box::pin(exit) })
}

/// Returns once nothing is left of the node that could touch a file or a socket.
fn run_on_own_runtimes(
    config: NodeConfig,
    socket: UnixStream,
    mut orders: mpsc::UnboundedReceiver<NodeOrder>,
) -> Result<Ending> {
    let (agent, ending) = Runtimes::start()?.run(async |host| {
        let agent = FaultAgent::start(host, socket)?;
        let stop = Notify::new();
        let until_killed = async {
            loop {
                match orders.recv().await {
                    Some(NodeOrder::Stop) => stop.notify_one(),
                    Some(NodeOrder::Continue) => {}
                    Some(NodeOrder::Kill) | None => break,
                }
            }
        };
        let mut node = std::pin::pin!(agent.run_as_node(run_node(&agent, config, &stop)));
        let ending = tokio::select! {
            biased;
            message = agent.panicked() => Ok(Ending::Panicked(message)),
            () = until_killed => Ok(Ending::Killed),
            outcome = &mut node => outcome.map(|()| Ending::Stopped),
        };
        // This comes before the node is dropped, so that no destructor gets to tidy up.
        agent.kill();
        anyhow::Ok((agent.clone(), ending))
    })?;
    agent.wait_until_tasks_are_dropped();
    ending
}

async fn run_node(agent: &Arc<FaultAgent>, config: NodeConfig, stop: &Notify) -> Result<()> {
    // sled has threads and a file lock of its own, which would outlive a kill. It only spares a startup some work.
    let open_store: OpenStore = Box::new(|_| Ok(Box::new(MemoryStore::default())));
    let fault_hooks = Some(agent.broker_hooks());
    let node = Node::new(NodeOptions { fault_hooks, ..NodeOptions::new(agent.host(), config, open_store) })?;
    agent.attach(&node.inspector);
    let _console = Console::start(node.inspector.clone()).await.map_err(|problem| anyhow!(problem))?;
    Ok(node.run(Box::new(drop), Box::pin(stop.notified())).await?)
}
