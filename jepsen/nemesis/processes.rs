//! Faults of processes.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::injection::Injection;
use crate::cluster::Crash;
use crate::run::wait_until;

/// Beside another fault. A node that is cut off cannot hand anything over, and Kafka would go on trying for minutes.
const OVERLAPPING_STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub fn kill(mut attack: Injection<'_>) -> Result<()> {
    while_down(&mut attack, 1, |_, killed| Ok(killed))
}

pub fn kill_all(mut attack: Injection<'_>) -> Result<()> {
    let count = attack.node_order.len();
    while_down(&mut attack, count, |_, killed| Ok(killed))
}

/// Kills the first `count` nodes, does `harm`, and later starts them again. `harm` is told how many were running, and
/// returns the hits.
pub fn while_down(
    attack: &mut Injection<'_>,
    count: usize,
    harm: impl FnOnce(&mut Injection<'_>, u64) -> Result<u64>,
) -> Result<()> {
    let cluster = &attack.run.cluster;
    let (victims, _) = attack.split_nodes(count);
    let killed = cluster.kill(&victims)?;
    attack.begin(&victims);
    let hits = harm(attack, killed)?;
    attack.hold();
    attack.end(hits);
    victims.into_iter().try_for_each(|node| cluster.release(node))
}

/// Leaves only a replica that lacks acknowledged records. Unless unclean elections are allowed, it must not lead.
pub fn kill_isr(mut attack: Injection<'_>) -> Result<()> {
    let (run, partition) = (attack.run, attack.partition.clone());
    let seen = || {
        let board = run.observed.lock();
        board
            .partition(board.leader(&partition)?, &partition)
            .map(|seen| (seen.leader, seen.replicas.clone(), seen.in_sync.clone()))
    };
    let (leader, replicas, _) = seen().unwrap_or_default();
    let Some(&laggard) = attack.node_order.iter().rev().find(|node| replicas.contains(node) && leader != Some(**node))
    else {
        return kill(attack);
    };
    let mut hits = run.cluster.kill(&[laggard])?;
    attack.begin(&replicas);
    let patience = if attack.is_alone { run.setup.recovery_timeout() } else { Duration::from_secs(2) };
    wait_until(patience, || seen().is_some_and(|(.., in_sync)| !in_sync.contains(&laggard)));
    attack.wait(500..1500);

    let complete = Vec::from_iter(replicas.into_iter().filter(|node| *node != laggard));
    hits += run.cluster.kill(&complete)?;
    run.cluster.release(laggard)?;
    if run.setup.unclean && 2 * complete.len() < run.setup.nodes {
        wait_until(patience, || run.observed.lock().leader(&partition) == Some(laggard));
    }
    attack.wait(1500..3000);
    attack.end(hits);
    complete.into_iter().try_for_each(|node| run.cluster.release(node))
}

pub fn pause(mut attack: Injection<'_>) -> Result<()> {
    let (cluster, victim) = (&attack.run.cluster, attack.victim());
    let was_running = cluster.signal(victim, Signal::STOP)?;
    attack.begin(&[victim]);
    attack.hold();
    attack.end(was_running.into());
    cluster.signal(victim, Signal::CONT).map(drop)
}

pub fn rolling_restart(mut attack: Injection<'_>) -> Result<()> {
    let (run, order) = (attack.run, attack.node_order.clone());
    attack.begin(&order);
    let mut hits = 0;
    for &node in &order {
        let stop = run
            .cluster
            .stop(node, if attack.is_alone { run.setup.recovery_timeout() } else { OVERLAPPING_STOP_TIMEOUT })?;
        hits += u64::from(stop.was_running);
        if attack.is_alone && !stop.is_in_time {
            run.history.record(&Crash { node, status: "SIGKILL, since SIGTERM did not stop it".to_owned() });
        }
        run.cluster.release(node)?;
        // As an operator would, unless another fault is there to keep it from settling.
        if attack.is_alone {
            run.settles_within(run.setup.recovery_timeout());
        }
        attack.wait(100..600);
    }
    attack.end(hits);
    Ok(())
}
