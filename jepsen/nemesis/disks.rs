//! Faults that cost a node some of its data.

use anyhow::Result;

use super::attack::Attack;
use super::processes::while_down;
use crate::cluster::network::Rule;

pub fn power_loss(attack: Attack<'_>) -> Result<()> {
    cut_power(attack, 1)
}

pub fn power_loss_all(attack: Attack<'_>) -> Result<()> {
    let count = attack.order.len();
    cut_power(attack, count)
}

fn cut_power(mut attack: Attack<'_>, count: usize) -> Result<()> {
    let (cluster, (victims, _)) = (&attack.run.cluster, attack.sides(count));
    // A machine with no power closes no connection and refuses none.
    let silence = cluster.network.cut(&[Rule::Share(&victims, 100)])?;
    let killed = cluster.kill(&victims)?;
    attack.begin(&victims);
    let lost_bytes = victims.iter().map(|node| cluster.lose_power(*node, &mut attack.rng)).sum::<Result<u64>>()?;
    attack.hold();
    attack.end(killed + lost_bytes);
    silence.mend()?;
    victims.into_iter().try_for_each(|node| cluster.release(node))
}

pub fn wipe(attack: Attack<'_>) -> Result<()> {
    while_down(attack, 1, |attack, node| attack.run.cluster.wipe(node).map(|()| 1))
}

pub fn corrupt(attack: Attack<'_>) -> Result<()> {
    while_down(attack, 1, |Attack { run, rng, .. }, node| {
        run.cluster.corrupt(node, &run.placements(), rng).map(u64::from)
    })
}
