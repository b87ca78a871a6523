//! The faults that lose, damage or slow down the nodes' storage.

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

/// The delays under which the cluster must keep serving. A write can wait for three fsyncs in a row, and the clients
/// give up on a request after 1.5 s.
const TOLERABLE_FSYNC_DELAY_MS: Range<u64> = 100..450;
/// The delays under which the clients time out, so that only safety and recovery are checked.
const VERY_SLOW_FSYNC_DELAY_MS: Range<u64> = 450..2000;

pub fn power_loss(injection: Injection<'_>) -> Result<()> {
    cut_power(injection, 1)
}

pub fn power_loss_all(injection: Injection<'_>) -> Result<()> {
    let count = injection.node_order.len();
    cut_power(injection, count)
}

fn cut_power(mut injection: Injection<'_>, count: usize) -> Result<()> {
    let cluster = &injection.run.cluster;
    let (victims, _) = injection.split_nodes(count);
    // Drop all packets first: a machine without power neither closes connections nor refuses them.
    let silence = cluster.network.drop_packets(&[DropRule::Percentage(&victims, 100)])?;
    let killed = cluster.kill(&victims)?;
    injection.begin(&victims);
    let mut lost_bytes = 0;
    for &node in &victims {
        lost_bytes += cluster.lose_power(node, &mut injection.rng)?;
    }
    injection.hold();
    // If every write is flushed before it is acknowledged, a power loss that drops nothing has still tested that.
    injection.end(if injection.run.setup.flushes_before_acknowledging() { killed + lost_bytes } else { lost_bytes });
    silence.heal()?;
    for node in victims {
        cluster.release(node)?;
    }
    Ok(())
}

pub fn wipe(mut injection: Injection<'_>) -> Result<()> {
    while_down(&mut injection, 1, |injection, _| {
        injection.run.cluster.wipe(injection.victim())?;
        Ok(1)
    })
}

pub fn slow_disk(injection: Injection<'_>) -> Result<()> {
    slow_down(injection, 1)
}

pub fn slow_disk_all(injection: Injection<'_>) -> Result<()> {
    let count = injection.node_order.len();
    slow_down(injection, count)
}

fn slow_down(mut injection: Injection<'_>, count: usize) -> Result<()> {
    let cluster = &injection.run.cluster;
    let (victims, _) = injection.split_nodes(count);
    let is_tolerable = injection.rng.bool();
    let delay_ms = injection.rng.u64(if is_tolerable { TOLERABLE_FSYNC_DELAY_MS } else { VERY_SLOW_FSYNC_DELAY_MS });
    let slowdowns = victims.iter().map(|&node| cluster.slow_down_fsyncs(node, delay_ms)).collect::<Result<Vec<_>>>()?;
    injection.begin(&victims);
    if is_tolerable {
        // A slow node is not a dead one, so the cluster must go on serving with or without it.
        injection.hold_until_served_by(injection.run.setup.node_ids().collect());
    } else {
        injection.wait(3000..6000);
    }
    injection.end(slowdowns.iter().map(|slowdown| slowdown.delayed_fsyncs()).sum());
    Ok(())
}

pub fn corrupt(injection: Injection<'_>) -> Result<()> {
    damage_and_read(injection, Cluster::corrupt)
}

pub fn lose_file(injection: Injection<'_>) -> Result<()> {
    damage_and_read(injection, Cluster::lose_file)
}

/// Damages one of the given partitions on a node that is held down, and returns that partition's name.
type Damage = fn(&Cluster, Node, &[String], &mut Rng) -> Result<Option<String>>;

/// Damages a replica on the victim, and then makes the victim serve it. Consumers read only from leaders, so this picks
/// a partition whose preferred leader is the victim, elects the victim, and reads the whole partition.
fn damage_and_read(mut injection: Injection<'_>, damage: Damage) -> Result<()> {
    let run = injection.run;
    let victim = injection.victim();
    let preferring_victim =
        run.placements().into_iter().filter(|placement| placement.replicas.first() == Some(&victim));
    let candidates = Vec::from_iter(preferring_victim.map(|placement| placement.partition));
    let mut damaged = None;
    while_down(&mut injection, 1, |injection, _| {
        damaged = damage(&run.cluster, victim, &candidates, &mut injection.rng)?;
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
    if !is_elected {
        return Ok(());
    }
    let client = format!("inspector.{}", run.next_value());
    let was_read_in_full = consumer::read_to_end(run, &client, topic, index..index + 1, ReadMode::Assigned)?;
    // An overlapping fault could have moved the leadership, so that another replica was read.
    if was_read_in_full && injection.is_alone {
        run.cluster.mark_damage_read(&partition);
    }
    Ok(())
}
