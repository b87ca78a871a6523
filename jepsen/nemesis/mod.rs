//! The nemesis, which injects the faults. It works in rounds: it causes one fault or several at once, ends them, and
//! waits for the cluster to settle.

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

/// The history's line for one fault, which is recorded when the fault is over.
#[derive(Serialize, Deserialize)]
pub struct InjectedFault {
    pub fault: Fault,
    pub target: Target,
    /// The nodes that the fault affected.
    pub nodes: Vec<Node>,
    /// The fault was in force for the whole time from `began_us` to `ended_us`.
    pub began_us: Micros,
    pub ended_us: Micros,
    /// How many packets were dropped, processes signalled, fsyncs delayed, bits flipped, or files or bytes lost. A
    /// fault without hits has tested nothing.
    pub hits: u64,
    /// The nodes that were completely isolated from the majority.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub minority: Vec<Node>,
    /// A majority of the nodes that had to keep serving. The fault lasted until they served, or for the recovery
    /// timeout. It is empty if the fault requires that of no nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub majority: Vec<Node>,
}

impl HistoryEvent for InjectedFault {
    const KIND: &str = "fault";
}

/// The end of a round.
#[derive(Serialize, Deserialize)]
pub struct RoundEnd {
    /// What was still wrong with the cluster, if the nemesis gave up waiting for it to settle.
    #[serde(rename = "complaint", skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl HistoryEvent for RoundEnd {
    const KIND: &str = "settled";
}

/// Runs rounds in an order shuffled by the seed until the time is up. If the run would then be inconclusive, it goes on
/// for up to four recovery timeouts.
pub(crate) fn run_rounds(run: &Run) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(run.setup.seconds);
    let mut remaining_rounds = Vec::new();
    let mut rng = Rng::with_seed(run.setup.seed.into());
    while Instant::now() < deadline
        || (deadline.elapsed() < 4 * run.setup.recovery_timeout() && proves_too_little(run)?)
    {
        if remaining_rounds.is_empty() {
            remaining_rounds = rounds(&run.setup);
            rng.shuffle(&mut remaining_rounds);
        }
        let faults = match remaining_rounds.pop() {
            Some(Combination::Of(faults)) => faults,
            _ => random_pair(&run.setup, &mut rng),
        };
        inject_faults(run, &faults, &mut rng)?;
        let problem = run.why_unsettled_after(4 * run.setup.recovery_timeout());
        run.history.record(&RoundEnd { problem: problem.clone() });
        run.history.flush()?;
        if let Some(problem) = problem {
            run.print_progress(&format!("the cluster does not recover: {problem}"));
            break;
        }
        // Let every client make progress. A group may need a session timeout to form again, and would otherwise never
        // get to commit between faults.
        let settled_at = run.history.now();
        wait_until(run.setup.recovery_timeout(), || run.observed.lock().all_acknowledged_since(settled_at));
        thread::sleep(Duration::from_millis(rng.u64(200..800)));
    }
    Ok(())
}

/// Whether more rounds could turn an inconclusive run into a conclusive one. How much gets done in a given time depends
/// on the machine, and the verdict should not.
fn proves_too_little(run: &Run) -> Result<bool> {
    let parsed = ParsedHistory::new(run.history.read_so_far()?)?;
    Ok(check_history(&parsed)?.needs_more_rounds)
}

/// Whether a run with this setup may inject a fault that `predicate` accepts.
pub(crate) fn may_cause(setup: &Setup, predicate: fn(Fault) -> bool) -> bool {
    rounds(setup).into_iter().any(|round| match round {
        Combination::Of(faults) => faults.into_iter().any(predicate),
        Combination::Mixed => tolerable_faults(setup).any(predicate),
    })
}

/// Injects the faults of one round, each on its own thread, and waits for all of them to end.
fn inject_faults(run: &Run, faults: &[Fault], rng: &mut Rng) -> Result<()> {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for &fault in faults {
            let fault_rng = rng.fork();
            let pause = Duration::from_millis(rng.u64(..1500));
            // Each fault picks its victim when it begins, so a later one often hits a leader that was only just
            // elected.
            threads.push(scope.spawn(move || fault.inject(Injection::aim(run, fault, faults.len() == 1, fault_rng))));
            if threads.len() < faults.len() {
                thread::sleep(pause);
            }
        }
        for thread in threads {
            thread.join().map_err(|_| anyhow!("a fault has panicked"))??;
        }
        Ok(())
    })
}

/// The rounds that were asked for, or by default each tolerable fault alone and some random pairs.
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

/// Picks two faults that can overlap, and that together lose data on fewer nodes than the minimum ISR.
fn random_pair(setup: &Setup, rng: &mut Rng) -> Vec<Fault> {
    let pairs =
        tolerable_faults(setup).flat_map(|first| tolerable_faults(setup).map(move |second| vec![first, second]));
    let is_tolerable =
        |pair: &Vec<Fault>| pair.iter().filter(|fault| fault.loses_data(setup)).count() < setup.min_isr();
    let is_possible = |pair: &Vec<Fault>| Fault::why_impossible(pair, setup).is_none();
    let candidates = Vec::from_iter(pairs.filter(is_tolerable).filter(is_possible));
    rng.choice(candidates).unwrap_or_default()
}
