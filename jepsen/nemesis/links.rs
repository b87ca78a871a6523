//! Faults of the network.

use anyhow::Result;

use super::attack::Attack;
use crate::Node;
use crate::cluster::network::{Cut, Rule};

pub fn isolate(attack: Attack<'_>) -> Result<()> {
    cut_off(attack, 1)
}

pub fn split(attack: Attack<'_>) -> Result<()> {
    let count = attack.order.len() / 2;
    cut_off(attack, count)
}

fn cut_off(mut attack: Attack<'_>, count: usize) -> Result<()> {
    let ((minority, majority), board) = (attack.sides(count), &attack.run.board);
    let cut = separate(&attack, &minority, &majority)?;
    attack.begin(&minority);
    attack.blow.minority.clone_from(&minority);
    board.lock().minority.extend(&minority);
    attack.hold();
    board.lock().minority.retain(|node| !minority.contains(node));
    cut.mend().map(|dropped| attack.end(dropped))
}

/// The victim is in one of the halves. Either of them makes a majority with the last node, so none is promised one.
pub fn bridge(mut attack: Attack<'_>) -> Result<()> {
    let (one, mut other) = attack.sides(attack.order.len() / 2);
    other.pop();
    let cut = separate(&attack, &one, &other)?;
    attack.begin(&[one, other].concat());
    attack.wait(2000..5000);
    cut.mend().map(|dropped| attack.end(dropped))
}

pub fn one_way(mut attack: Attack<'_>) -> Result<()> {
    let (victim, others) = attack.sides(1);
    let rule = if attack.rng.bool() { Rule::OneWay(&victim, &others) } else { Rule::OneWay(&others, &victim) };
    let cut = attack.run.cluster.network.cut(&[rule])?;
    attack.begin(&victim);
    attack.hold();
    cut.mend().map(|dropped| attack.end(dropped))
}

pub fn flapping(mut attack: Attack<'_>) -> Result<()> {
    let ((victim, others), mut dropped) = (attack.sides(1), 0);
    attack.begin(&victim);
    for _ in 0..4 {
        let cut = separate(&attack, &victim, &others)?;
        attack.wait(100..1500);
        dropped += cut.mend()?;
        attack.wait(50..600);
    }
    attack.end(dropped);
    Ok(())
}

pub fn packet_loss(mut attack: Attack<'_>) -> Result<()> {
    let victim = [attack.victim()];
    let cut = attack.run.cluster.network.cut(&[Rule::Share(&victim, attack.rng.u8(5..40))])?;
    attack.begin(&victim);
    attack.wait(2000..5000);
    cut.mend().map(|dropped| attack.end(dropped))
}

fn separate(attack: &Attack<'_>, one: &[Node], other: &[Node]) -> Result<Cut> {
    attack.run.cluster.network.cut(&[Rule::OneWay(one, other), Rule::OneWay(other, one)])
}
