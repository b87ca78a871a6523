//! Faults of processes.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;

use super::attack::Attack;
use crate::Node;
use crate::run::wait_until;
use crate::watch::Crash;

/// A node that is cut off cannot hand anything over, and Kafka would go on trying for minutes.
const TIME_TO_STOP: Duration = Duration::from_secs(10);

pub fn kill(attack: Attack<'_>) -> Result<()> {
    while_down(attack, 1, |_, _| Ok(1))
}

pub fn kill_all(attack: Attack<'_>) -> Result<()> {
    let count = attack.order.len();
    while_down(attack, count, |_, _| Ok(1))
}

/// Kills the first `count` nodes, does `harm` to each, which returns its hits, and later starts them again.
pub fn while_down(
    mut attack: Attack<'_>,
    count: usize,
    harm: impl Fn(&mut Attack<'_>, Node) -> Result<u64>,
) -> Result<()> {
    let (cluster, (victims, _)) = (&attack.run.cluster, attack.sides(count));
    let were_running = cluster.kill(&victims)? > 0;
    attack.begin(&victims);
    let hits = victims.iter().map(|node| harm(&mut attack, *node)).sum::<Result<u64>>()?;
    attack.hold();
    attack.end(if were_running { hits } else { 0 });
    victims.into_iter().try_for_each(|node| cluster.release(node))
}

/// Leaves only a replica that lacks acknowledged records. Unless unclean elections are allowed, it must not lead.
pub fn kill_isr(mut attack: Attack<'_>) -> Result<()> {
    let (run, partition) = (attack.run, attack.partition.clone());
    let seen = || {
        let board = run.board.lock();
        board
            .partition(board.leader(&partition)?, &partition)
            .map(|seen| (seen.leader, seen.replicas.clone(), seen.in_sync.clone()))
    };
    let (leader, replicas, _) = seen().unwrap_or_default();
    let Some(&laggard) = attack.order.iter().rev().find(|node| replicas.contains(node) && leader != Some(**node))
    else {
        return kill(attack);
    };
    let mut hits = run.cluster.kill(&[laggard])?;
    attack.begin(&replicas);
    let patience = if attack.is_alone { run.setup.patience() } else { Duration::from_secs(2) };
    wait_until(patience, || seen().is_some_and(|(.., in_sync)| !in_sync.contains(&laggard)));
    attack.wait(500..1500);

    let complete = Vec::from_iter(replicas.into_iter().filter(|node| *node != laggard));
    hits += run.cluster.kill(&complete)?;
    run.cluster.release(laggard)?;
    if run.setup.unclean && 2 * complete.len() < run.setup.nodes {
        wait_until(patience, || run.board.lock().leader(&partition) == Some(laggard));
    }
    attack.wait(1500..3000);
    attack.end(hits);
    complete.into_iter().try_for_each(|node| run.cluster.release(node))
}

pub fn pause(mut attack: Attack<'_>) -> Result<()> {
    let (cluster, victim) = (&attack.run.cluster, attack.victim());
    let was_running = cluster.signal(victim, Signal::STOP)?;
    attack.begin(&[victim]);
    attack.hold();
    attack.end(was_running.into());
    cluster.signal(victim, Signal::CONT).map(drop)
}

pub fn rolling_restart(mut attack: Attack<'_>) -> Result<()> {
    let (run, order) = (attack.run, attack.order.clone());
    attack.begin(&order);
    for &node in &order {
        if let Some(status) = run.cluster.stop(node, TIME_TO_STOP)? {
            run.history.record(&Crash { node, status: format!("{status}, after SIGTERM") });
        }
        run.cluster.release(node)?;
        // As an operator would, unless another fault is there to keep it from settling.
        if attack.is_alone {
            run.settles_within(run.setup.patience());
        }
        attack.wait(100..600);
    }
    attack.end(order.len() as u64);
    Ok(())
}
