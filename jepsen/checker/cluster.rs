//! Checks of the cluster as a whole: a minority acknowledges nothing, a majority keeps serving, the cluster recovers,
//! no node crashes, and the replicas end up equal. This also checks that the run has tested enough.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::FatalError;
use crate::cluster::Crash;
use crate::cluster::segments::ReplicaContents;
use crate::history::{HistoryEntry, seconds};
use crate::nemesis::{Fault, InjectedFault};

/// How many writes each partition must acknowledge for a run to be conclusive.
const MIN_ACKNOWLEDGEMENTS: usize = 50;

pub const MINORITY_ACKNOWLEDGEMENT: Anomaly = Anomaly {
    name: "minority-acknowledgement",
    meaning: "A node acknowledged a change while it was isolated from too many others to commit it.",
    cause: AnomalyCause::Bug,
};
const MAJORITY_STALL: Anomaly = Anomaly {
    name: "majority-stall",
    meaning: "A majority with enough replicas of a partition acknowledged no write to it while a fault lasted.",
    cause: AnomalyCause::Bug,
};
const NO_RECOVERY: Anomaly = Anomaly {
    name: "no-recovery",
    meaning: "The cluster did not recover fully after a fault.",
    cause: AnomalyCause::Bug,
};
const CRASH: Anomaly = Anomaly {
    name: "crash",
    meaning: "A node exited unexpectedly, or failed while it was stopping.",
    cause: AnomalyCause::Bug,
};
const FATAL_ERROR: Anomaly =
    Anomaly { name: "fatal-error", meaning: "A producer got a fatal error.", cause: AnomalyCause::Loss };
const DIVERGENT_REPLICAS: Anomaly = Anomaly {
    name: "divergent-replicas",
    meaning: "Two replicas of a partition hold different bytes at the end.",
    cause: AnomalyCause::Bug,
};

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    check_minorities(parsed, findings);
    check_majorities(parsed, findings);
    for round in &parsed.rounds {
        if let Some(problem) = &round.problem {
            findings.add(&NO_RECOVERY, problem.clone(), [round.line]);
        }
    }
    for crash in parsed.history.entries::<Crash>()? {
        findings.add(&CRASH, format!("node {} ended with {}", crash.node, crash.status), [crash.line]);
    }
    for fatal in parsed.history.entries::<FatalError>()? {
        findings.add(&FATAL_ERROR, format!("{}: {}", fatal.client, fatal.error), [fatal.line]);
    }
    check_replicas(parsed, &parsed.history.entries()?, findings);
    require_coverage(parsed, findings);
    Ok(())
}

/// Finds writes that a node acknowledged while it was isolated with too few of the partition's replicas.
fn check_minorities(parsed: &ParsedHistory, findings: &mut Findings) {
    for sent in parsed.acknowledged() {
        let (Some(via), Some(replicas)) = (sent.via, parsed.placements.get(&sent.partition)) else { continue };
        // Two nodes of five may hold a whole ISR, which can commit without the quorum for as long as it does not
        // change. A reassignment in the same round may also have moved the replicas onto those two.
        let may_have_been_reassigned = |isolation: &InjectedFault| {
            parsed.faults.iter().any(|other| other.fault == Fault::Reassign && parsed.share_a_round(other, isolation))
        };
        let lacks_replicas = |isolation: &&HistoryEntry<InjectedFault>| {
            let may_hold_isr = parsed.setup.has_min_isr_within(&isolation.minority, replicas)
                || (isolation.minority.len() > 1 && may_have_been_reassigned(isolation));
            !may_hold_isr
        };
        if let Some(isolation) = parsed.isolations_during(via, sent.began_us, sent.at).find(lacks_replicas) {
            let text = format!("node {via} acknowledged {} to {}", sent.value, sent.partition);
            findings.add(&MINORITY_ACKNOWLEDGEMENT, text, [sent.line, isolation.line]);
        }
    }
}

/// Finds partitions that an unaffected majority could serve, but that acknowledged no write during the fault.
fn check_majorities(parsed: &ParsedHistory, findings: &mut Findings) {
    for injected in &parsed.faults {
        let during =
            parsed.acknowledged().filter(|sent| injected.began_us <= sent.began_us && sent.at <= injected.ended_us);
        let by_majority = during.filter(|sent| sent.via.is_none_or(|via| injected.majority.contains(&via)));
        let served: BTreeSet<_> = by_majority.map(|sent| &sent.partition).collect();
        for partition in parsed.servable_by(&injected.majority).filter(|partition| !served.contains(partition)) {
            let length = seconds(injected.ended_us.saturating_sub(injected.began_us));
            findings.add(
                &MAJORITY_STALL,
                format!("{partition} took no write in {length:.1} s of {}", injected.fault),
                [injected.line],
            );
        }
    }
}

/// Compares the batches of each replica with those of the first replica of its partition.
fn check_replicas(parsed: &ParsedHistory, replicas: &[HistoryEntry<ReplicaContents>], findings: &mut Findings) {
    findings.require_at_end(
        "replicas compared on disk",
        replicas.len(),
        parsed.placements.values().map(Vec::len).sum(),
    );
    let mut first_replicas = BTreeMap::new();
    for other in replicas {
        let one = *first_replicas.entry(&other.partition).or_insert(other);
        let equal_batches = one.batches.iter().zip(&other.batches).take_while(|(one, other)| one == other).count();
        if let Some((offset, _)) = one.batches.get(equal_batches).or(other.batches.get(equal_batches)) {
            let text =
                format!("nodes {} and {} differ on {} from offset {offset}", one.node, other.node, one.partition);
            findings.add(&DIVERGENT_REPLICAS, text, [one.line, other.line]);
        }
    }
    // If the harness looked for the logs in the wrong place, all replicas would be empty and so equal.
    let found = first_replicas.values().filter(|replica| !replica.batches.is_empty()).count();
    findings.require_at_end("partitions found on disk", found, parsed.placements.len());
}

/// Makes the run inconclusive unless it ended properly, wrote enough, and had faults that took effect.
fn require_coverage(parsed: &ParsedHistory, findings: &mut Findings) {
    findings.require_at_end("lines that say the run has ended", parsed.is_complete.into(), 1);
    for partition in parsed.placements.keys() {
        let acknowledged = parsed.acknowledged().filter(|sent| sent.partition == *partition);
        findings.require(&format!("acknowledged writes to {partition}"), acknowledged.count(), MIN_ACKNOWLEDGEMENTS);
    }
    let hits = |fault| parsed.faults.iter().filter(|injected| injected.fault == fault && injected.hits > 0).count();
    findings.require("faults that hit anything", Fault::all().map(hits).sum(), 1);
    for fault in BTreeSet::from_iter(parsed.setup.faults.iter().flat_map(|round| round.faults())) {
        findings.require(&format!("hits by {fault}"), hits(*fault), 1);
    }
    // A cluster may get through these faults without any election, which is a good thing.
    let needs_no_election = |fault: Fault| {
        fault.slows_fsyncs()
            || matches!(fault, Fault::PacketLoss | Fault::Flapping | Fault::Bridge | Fault::Reassign | Fault::Reseat)
    };
    if parsed.faults.iter().any(|injected| !needs_no_election(injected.fault)) {
        findings.require("elections", parsed.elections(), 1);
    }
}
