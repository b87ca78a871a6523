//! Faults of the network.

use anyhow::Result;

use super::injection::Injection;
use crate::Node;
use crate::cluster::network::{ActiveRules, DropRule};

pub fn isolate(attack: Injection<'_>) -> Result<()> {
    isolate_nodes(attack, 1)
}

pub fn split(attack: Injection<'_>) -> Result<()> {
    let count = attack.node_order.len() / 2;
    isolate_nodes(attack, count)
}

fn isolate_nodes(mut attack: Injection<'_>, count: usize) -> Result<()> {
    let ((minority, majority), board) = (attack.split_nodes(count), &attack.run.observed);
    let cut = separate(&attack, &minority, &majority)?;
    attack.begin(&minority);
    attack.injected.minority.clone_from(&minority);
    board.lock().minority.extend(&minority);
    attack.hold();
    board.lock().minority.retain(|node| !minority.contains(node));
    cut.heal().map(|dropped| attack.end(dropped))
}

/// The victim is in one of the halves. Either of them makes a majority with the last node, so none is promised one.
pub fn bridge(mut attack: Injection<'_>) -> Result<()> {
    let (one, mut other) = attack.split_nodes(attack.node_order.len() / 2);
    other.pop();
    let cut = separate(&attack, &one, &other)?;
    attack.begin(&[one, other].concat());
    attack.wait(2000..5000);
    cut.heal().map(|dropped| attack.end(dropped))
}

pub fn one_way(mut attack: Injection<'_>) -> Result<()> {
    let (victim, others) = attack.split_nodes(1);
    let rule = if attack.rng.bool() { DropRule::OneWay(&victim, &others) } else { DropRule::OneWay(&others, &victim) };
    let cut = attack.run.cluster.network.drop_packets(&[rule])?;
    attack.begin(&victim);
    attack.hold();
    cut.heal().map(|dropped| attack.end(dropped))
}

pub fn flapping(mut attack: Injection<'_>) -> Result<()> {
    let ((victim, others), mut dropped) = (attack.split_nodes(1), 0);
    attack.begin(&victim);
    for _ in 0..4 {
        let cut = separate(&attack, &victim, &others)?;
        attack.wait(100..1500);
        dropped += cut.heal()?;
        attack.wait(50..600);
    }
    attack.end(dropped);
    Ok(())
}

pub fn packet_loss(mut attack: Injection<'_>) -> Result<()> {
    let victim = [attack.victim()];
    let cut = attack.run.cluster.network.drop_packets(&[DropRule::Percentage(&victim, attack.rng.u8(5..40))])?;
    attack.begin(&victim);
    attack.wait(2000..5000);
    cut.heal().map(|dropped| attack.end(dropped))
}

fn separate(attack: &Injection<'_>, one: &[Node], other: &[Node]) -> Result<ActiveRules> {
    attack.run.cluster.network.drop_packets(&[DropRule::OneWay(one, other), DropRule::OneWay(other, one)])
}
