//! The faults that kill, pause or restart the nodes' processes.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::injection::Injection;
use crate::cluster::Crash;
use crate::run::wait_until;

/// How long a node gets to stop after SIGTERM while another fault is active. An isolated node cannot hand over its
/// leaderships, and Kafka would keep trying for minutes.
const OVERLAPPING_STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub fn kill(mut injection: Injection<'_>) -> Result<()> {
    while_down(&mut injection, 1, |_, killed| Ok(killed))
}

pub fn kill_all(mut injection: Injection<'_>) -> Result<()> {
    let count = injection.node_order.len();
    while_down(&mut injection, count, |_, killed| Ok(killed))
}

/// Kills the first `count` nodes, calls `harm`, and later restarts them. `harm` is passed how many of them were
/// running, and returns the fault's hits.
pub fn while_down(
    injection: &mut Injection<'_>,
    count: usize,
    harm: impl FnOnce(&mut Injection<'_>, u64) -> Result<u64>,
) -> Result<()> {
    let cluster = &injection.run.cluster;
    let (victims, _) = injection.split_nodes(count);
    let killed = cluster.kill(&victims)?;
    injection.begin(&victims);
    let hits = harm(injection, killed)?;
    injection.hold();
    injection.end(hits);
    for node in victims {
        cluster.release(node)?;
    }
    Ok(())
}

/// Leaves only one replica of a partition running, which lacks acknowledged records. It must not become the leader
/// unless unclean elections are allowed.
pub fn kill_isr(mut injection: Injection<'_>) -> Result<()> {
    let run = injection.run;
    let partition = injection.partition.clone();
    let partition_state = || {
        let observed = run.observed.lock();
        observed
            .partition(observed.leader(&partition)?, &partition)
            .map(|state| (state.leader, state.replicas.clone(), state.in_sync.clone()))
    };
    let (leader, replicas, _) = partition_state().unwrap_or_default();
    let Some(&lagging_replica) =
        injection.node_order.iter().rev().find(|node| replicas.contains(node) && leader != Some(**node))
    else {
        return kill(injection);
    };
    let mut hits = run.cluster.kill(&[lagging_replica])?;
    injection.begin(&replicas);
    let timeout = if injection.is_alone { run.setup.recovery_timeout() } else { Duration::from_secs(2) };
    wait_until(timeout, || partition_state().is_some_and(|(.., in_sync)| !in_sync.contains(&lagging_replica)));
    injection.wait(500..1500);

    let complete_replicas = Vec::from_iter(replicas.into_iter().filter(|node| *node != lagging_replica));
    hits += run.cluster.kill(&complete_replicas)?;
    run.cluster.release(lagging_replica)?;
    if run.setup.unclean && 2 * complete_replicas.len() < run.setup.nodes {
        // The quorum is still alive, so wait for it to make the unclean election.
        wait_until(timeout, || run.observed.lock().leader(&partition) == Some(lagging_replica));
    }
    injection.wait(1500..3000);
    injection.end(hits);
    for node in complete_replicas {
        run.cluster.release(node)?;
    }
    Ok(())
}

pub fn pause(mut injection: Injection<'_>) -> Result<()> {
    let cluster = &injection.run.cluster;
    let victim = injection.victim();
    let was_running = cluster.signal(victim, Signal::STOP)?;
    injection.begin(&[victim]);
    injection.hold();
    injection.end(was_running.into());
    cluster.signal(victim, Signal::CONT)?;
    Ok(())
}

pub fn rolling_restart(mut injection: Injection<'_>) -> Result<()> {
    let run = injection.run;
    let order = injection.node_order.clone();
    injection.begin(&order);
    let mut hits = 0;
    for &node in &order {
        let stop = run
            .cluster
            .stop(node, if injection.is_alone { run.setup.recovery_timeout() } else { OVERLAPPING_STOP_TIMEOUT })?;
        hits += u64::from(stop.was_running);
        if injection.is_alone && !stop.is_in_time {
            run.history.record(&Crash { node, status: "SIGKILL, since SIGTERM did not stop it".to_owned() });
        }
        run.cluster.release(node)?;
        // Wait for the cluster to settle, as an operator would, unless another fault may keep it from settling.
        if injection.is_alone {
            run.settles_within(run.setup.recovery_timeout());
        }
        injection.wait(100..600);
    }
    injection.end(hits);
    Ok(())
}
