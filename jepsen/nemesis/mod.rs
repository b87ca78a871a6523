//! The nemesis works in rounds: it causes one fault or several at once, ends them, and waits for the cluster to settle.

mod admin_operations;
mod catalogue;
mod disks;
mod injection;
mod network;
mod processes;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

pub use self::catalogue::{Combination, Fault, Target};
use self::injection::Injection;
use crate::Node;
use crate::checker::{ParsedHistory, check_history};
use crate::history::{HistoryEvent, Micros};
use crate::run::{Run, wait_until};
use crate::setup::Setup;

/// How many of the default rounds are random pairs.
const MIXED_ROUNDS: usize = 5;

/// One fault, recorded when it is over.
#[derive(Serialize, Deserialize)]
pub struct InjectedFault {
    pub fault: Fault,
    pub target: Target,
    pub nodes: Vec<Node>,
    /// The fault was in force for all the time between these two.
    pub began_us: Micros,
    pub ended_us: Micros,
    /// Packets dropped, processes signalled, syncs delayed, bits flipped, or files or bytes lost. With none, the fault has tested nothing.
    pub hits: u64,
    /// Nodes that were wholly cut off from a majority.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub minority: Vec<Node>,
    /// A majority that nothing hindered. The fault lasted until that served, or for the run's patience.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub majority: Vec<Node>,
}

impl HistoryEvent for InjectedFault {
    const KIND: &str = "fault";
}

/// The end of a round.
#[derive(Serialize, Deserialize)]
pub struct RoundEnd {
    /// What was still wrong, if the nemesis gave up waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub complaint: Option<String>,
}

impl HistoryEvent for RoundEnd {
    const KIND: &str = "settled";
}

pub(crate) fn run_rounds(run: &Run) -> Result<()> {
    let (deadline, mut deck) = (Instant::now() + Duration::from_secs(run.setup.seconds), Vec::new());
    let mut rng = Rng::with_seed(run.setup.seed.into());
    while Instant::now() < deadline
        || (deadline.elapsed() < 4 * run.setup.recovery_timeout() && proves_too_little(run)?)
    {
        if deck.is_empty() {
            deck = rounds(&run.setup);
            rng.shuffle(&mut deck);
        }
        let faults = match deck.pop() {
            Some(Combination::Of(faults)) => faults,
            _ => random_pair(&run.setup, &mut rng),
        };
        inject_faults(run, &faults, &mut rng)?;
        let complaint = run.why_unsettled_after(4 * run.setup.recovery_timeout());
        run.history.record(&RoundEnd { complaint: complaint.clone() });
        run.history.flush()?;
        if let Some(complaint) = complaint {
            run.print_progress(&format!("the cluster does not recover: {complaint}"));
            break;
        }
        // A group may need a session timeout to form again, and would otherwise never get to commit between faults.
        let settled = run.history.now();
        wait_until(run.setup.recovery_timeout(), || run.observed.lock().all_acknowledged_since(settled));
        thread::sleep(Duration::from_millis(rng.u64(200..800)));
    }
    Ok(())
}

/// How much gets done in a given time depends on the machine, and the verdict should not.
fn proves_too_little(run: &Run) -> Result<bool> {
    Ok(check_history(&ParsedHistory::new(run.history.read_so_far()?)?)?.needs_more_rounds)
}

pub(crate) fn may_cause(setup: &Setup, is_meant: fn(Fault) -> bool) -> bool {
    rounds(setup).into_iter().any(|round| match round {
        Combination::Of(faults) => faults.into_iter().any(is_meant),
        Combination::Mixed => tolerable_faults(setup).any(is_meant),
    })
}

fn inject_faults(run: &Run, faults: &[Fault], rng: &mut Rng) -> Result<()> {
    thread::scope(|scope| {
        let mut attacks = Vec::new();
        for &fault in faults {
            // The next is aimed when it begins, often at a successor that has only just been elected.
            let (own, pause) = (rng.fork(), Duration::from_millis(rng.u64(..1500)));
            attacks.push(scope.spawn(move || fault.inject(Injection::aim(run, fault, faults.len() == 1, own))));
            if attacks.len() < faults.len() {
                thread::sleep(pause);
            }
        }
        attacks.into_iter().try_for_each(|attack| attack.join().map_err(|_| anyhow!("a fault has panicked"))?)
    })
}

fn rounds(setup: &Setup) -> Vec<Combination> {
    if !setup.faults.is_empty() {
        return setup.faults.clone();
    }
    tolerable_faults(setup)
        .map(|fault| Combination::Of(vec![fault]))
        .chain(vec![Combination::Mixed; MIXED_ROUNDS])
        .collect()
}

/// The faults that can be caused here, and that the system promises to survive as it is set up.
fn tolerable_faults(setup: &Setup) -> impl Iterator<Item = Fault> {
    let is_possible = |fault: &Fault| Fault::why_impossible(&[*fault], setup).is_none();
    Fault::all().filter(is_possible).filter(|fault| !fault.exceeds_promise(setup))
}

fn random_pair(setup: &Setup, rng: &mut Rng) -> Vec<Fault> {
    let pairs =
        tolerable_faults(setup).flat_map(|first| tolerable_faults(setup).map(move |second| vec![first, second]));
    let is_tolerable =
        |pair: &Vec<Fault>| pair.iter().filter(|fault| fault.loses_data(setup)).count() < setup.min_isr();
    rng.choice(Vec::from_iter(pairs.filter(is_tolerable).filter(|pair| Fault::why_impossible(pair, setup).is_none())))
        .unwrap_or_default()
}
