//! Faults of disks.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::injection::Injection;
use super::processes::while_down;
use crate::Node;
use crate::clients::{ReadMode, admin, consumer};
use crate::cluster::Cluster;
use crate::cluster::network::DropRule;
use crate::run::wait_until;

/// A write can wait for three syncs in a row, and the clients here give up on a request after 1.5 s.
const TOLERABLE_FSYNC_DELAY_MS: Range<u64> = 100..450;
const VERY_SLOW_FSYNC_DELAY_MS: Range<u64> = 450..2000;

pub fn power_loss(attack: Injection<'_>) -> Result<()> {
    cut_power(attack, 1)
}

pub fn power_loss_all(attack: Injection<'_>) -> Result<()> {
    let count = attack.node_order.len();
    cut_power(attack, count)
}

fn cut_power(mut attack: Injection<'_>, count: usize) -> Result<()> {
    let (cluster, (victims, _)) = (&attack.run.cluster, attack.split_nodes(count));
    // A machine with no power closes no connection and refuses none.
    let silence = cluster.network.drop_packets(&[DropRule::Percentage(&victims, 100)])?;
    let killed = cluster.kill(&victims)?;
    attack.begin(&victims);
    let lost_bytes = victims.iter().map(|node| cluster.lose_power(*node, &mut attack.rng)).sum::<Result<u64>>()?;
    attack.hold();
    // Where every write is synced, a cut that finds nothing to drop has still tested that.
    attack.end(if attack.run.setup.flushes_before_acknowledging() { killed + lost_bytes } else { lost_bytes });
    silence.heal()?;
    victims.into_iter().try_for_each(|node| cluster.release(node))
}

pub fn wipe(mut attack: Injection<'_>) -> Result<()> {
    while_down(&mut attack, 1, |attack, _| attack.run.cluster.wipe(attack.victim()).map(|()| 1))
}

pub fn slow_disk(attack: Injection<'_>) -> Result<()> {
    slow_down(attack, 1)
}

pub fn slow_disk_all(attack: Injection<'_>) -> Result<()> {
    let count = attack.node_order.len();
    slow_down(attack, count)
}

fn slow_down(mut attack: Injection<'_>, count: usize) -> Result<()> {
    let cluster = &attack.run.cluster;
    let (victims, _) = attack.split_nodes(count);
    let is_bearable = attack.rng.bool();
    let delay_ms = attack.rng.u64(if is_bearable { TOLERABLE_FSYNC_DELAY_MS } else { VERY_SLOW_FSYNC_DELAY_MS });
    let slowdowns = victims.iter().map(|&node| cluster.slow_down_fsyncs(node, delay_ms)).collect::<Result<Vec<_>>>()?;
    attack.begin(&victims);
    if is_bearable {
        // A slow node is not a dead one, so the cluster must go on serving with or without it.
        attack.hold_until_served_by(attack.run.setup.node_ids().collect());
    } else {
        attack.wait(3000..6000);
    }
    attack.end(slowdowns.iter().map(|slowdown| slowdown.delayed_fsyncs()).sum());
    Ok(())
}

pub fn corrupt(attack: Injection<'_>) -> Result<()> {
    damage_and_read(attack, Cluster::corrupt)
}

pub fn lose_file(attack: Injection<'_>) -> Result<()> {
    damage_and_read(attack, Cluster::lose_file)
}

/// Damages one of the given partitions on a node that is held down, and returns which.
type Damage = fn(&Cluster, Node, &[String], &mut Rng) -> Result<Option<String>>;

/// Only a leader is read from, so this damages a partition that the victim can afterwards be given to lead.
fn damage_and_read(mut attack: Injection<'_>, damage: Damage) -> Result<()> {
    let (run, victim) = (attack.run, attack.victim());
    let preferring = run.placements().into_iter().filter(|placement| placement.replicas.first() == Some(&victim));
    let candidates = Vec::from_iter(preferring.map(|placement| placement.partition));
    let mut damaged = None;
    while_down(&mut attack, 1, |attack, _| {
        damaged = damage(&run.cluster, victim, &candidates, &mut attack.rng)?;
        Ok(damaged.is_some().into())
    })?;
    let Some((topic, index)) = damaged.as_ref().and_then(|partition| run.setup.find_partition(partition)) else {
        return Ok(());
    };
    let partition = topic.partition_name(index);
    let leads = || run.observed.lock().leader(&partition) == Some(victim);
    let is_elected = run.settles_within(run.setup.recovery_timeout())
        && admin::elect_preferred(run, topic, index)
        && wait_until(run.setup.recovery_timeout(), leads);
    if is_elected
        && consumer::read_to_end(
            run,
            &format!("inspector.{}", run.next_value()),
            topic,
            index..index + 1,
            ReadMode::Assigned,
        )?
        && attack.is_alone
    {
        run.cluster.mark_damage_read(&partition);
    }
    Ok(())
}
