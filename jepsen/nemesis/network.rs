//! The faults that drop packets: network partitions and packet loss.

use anyhow::Result;

use super::injection::Injection;
use crate::Node;
use crate::cluster::network::{ActiveRules, DropRule};

pub fn isolate(injection: Injection<'_>) -> Result<()> {
    isolate_nodes(injection, 1)
}

pub fn split(injection: Injection<'_>) -> Result<()> {
    let count = injection.node_order.len() / 2;
    isolate_nodes(injection, count)
}

/// Isolates the first `count` nodes from the others. Clients can still reach both sides.
fn isolate_nodes(mut injection: Injection<'_>, count: usize) -> Result<()> {
    let (minority, majority) = injection.split_nodes(count);
    let observed = &injection.run.observed;
    let rules = separate(&injection, &minority, &majority)?;
    injection.begin(&minority);
    injection.injected.minority.clone_from(&minority);
    observed.lock().minority.extend(&minority);
    injection.hold();
    observed.lock().minority.retain(|node| !minority.contains(node));
    heal_and_record(injection, rules)
}

/// Separates two halves of the nodes, with the victim in one, while the remaining node reaches both. Either half makes
/// a majority with that node, so neither is required to keep serving.
pub fn bridge(mut injection: Injection<'_>) -> Result<()> {
    let (one, mut other) = injection.split_nodes(injection.node_order.len() / 2);
    other.pop();
    let rules = separate(&injection, &one, &other)?;
    injection.begin(&[one, other].concat());
    injection.wait(2000..5000);
    heal_and_record(injection, rules)
}

pub fn one_way(mut injection: Injection<'_>) -> Result<()> {
    let (victim, others) = injection.split_nodes(1);
    let rule =
        if injection.rng.bool() { DropRule::OneWay(&victim, &others) } else { DropRule::OneWay(&others, &victim) };
    let rules = injection.run.cluster.network.drop_packets(&[rule])?;
    injection.begin(&victim);
    injection.hold();
    heal_and_record(injection, rules)
}

pub fn flapping(mut injection: Injection<'_>) -> Result<()> {
    let (victim, others) = injection.split_nodes(1);
    let mut dropped = 0;
    injection.begin(&victim);
    for _ in 0..4 {
        let rules = separate(&injection, &victim, &others)?;
        injection.wait(100..1500);
        dropped += rules.heal()?;
        injection.wait(50..600);
    }
    injection.end(dropped);
    Ok(())
}

pub fn packet_loss(mut injection: Injection<'_>) -> Result<()> {
    let victim = [injection.victim()];
    let rules =
        injection.run.cluster.network.drop_packets(&[DropRule::Percentage(&victim, injection.rng.u8(5..40))])?;
    injection.begin(&victim);
    injection.wait(2000..5000);
    heal_and_record(injection, rules)
}

/// Removes the `rules`, and records the fault with the dropped packets as its hits.
fn heal_and_record(mut injection: Injection<'_>, rules: ActiveRules) -> Result<()> {
    let dropped = rules.heal()?;
    injection.end(dropped);
    Ok(())
}

/// Drops all packets between two sets of nodes, in both directions.
fn separate(injection: &Injection<'_>, one: &[Node], other: &[Node]) -> Result<ActiveRules> {
    injection.run.cluster.network.drop_packets(&[DropRule::OneWay(one, other), DropRule::OneWay(other, one)])
}
