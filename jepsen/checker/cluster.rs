//! Who may serve and who must, that everything recovers and the replicas agree, and that the run has tested anything.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Anomaly, AnomalyCause, Findings, ParsedHistory};
use crate::clients::FatalError;
use crate::cluster::Crash;
use crate::cluster::segments::ReplicaContents;
use crate::history::{HistoryEntry, seconds};
use crate::nemesis::{Fault, InjectedFault};

const MIN_ACKNOWLEDGEMENTS: usize = 50;

pub const MINORITY_ACKNOWLEDGEMENT: Anomaly = Anomaly {
    name: "minority-acknowledgement",
    meaning: "A node acknowledged a change while it was cut off from too many others to commit it.",
    cause: AnomalyCause::Bug,
};
const MAJORITY_STALL: Anomaly = Anomaly {
    name: "majority-stall",
    meaning: "A majority with enough replicas of a partition never took a write to it while a fault lasted.",
    cause: AnomalyCause::Bug,
};
const NO_RECOVERY: Anomaly = Anomaly {
    name: "no-recovery",
    meaning: "The cluster did not become whole again after a fault.",
    cause: AnomalyCause::Bug,
};
const CRASH: Anomaly = Anomaly {
    name: "crash",
    meaning: "A node ended unasked, or failed while it was stopping.",
    cause: AnomalyCause::Bug,
};
const FATAL_ERROR: Anomaly = Anomaly {
    name: "fatal-error",
    meaning: "A producer got an error that it cannot go on from.",
    cause: AnomalyCause::Loss,
};
const DIVERGENT_REPLICAS: Anomaly = Anomaly {
    name: "divergent-replicas",
    meaning: "Two replicas of a partition hold different bytes at the end.",
    cause: AnomalyCause::Bug,
};

pub fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    check_minorities(case, findings);
    check_majorities(case, findings);
    for (round, complaint) in case.rounds.iter().filter_map(|round| Some((round, round.complaint.clone()?))) {
        findings.add(&NO_RECOVERY, complaint, [round.line]);
    }
    for crash in case.history.entries::<Crash>()? {
        findings.add(&CRASH, format!("node {} ended with {}", crash.node, crash.status), [crash.line]);
    }
    for fatal in case.history.entries::<FatalError>()? {
        findings.add(&FATAL_ERROR, format!("{}: {}", fatal.client, fatal.error), [fatal.line]);
    }
    check_replicas(case, &case.history.entries()?, findings);
    require_coverage(case, findings);
    Ok(())
}

fn check_minorities(case: &ParsedHistory, findings: &mut Findings) {
    for sent in case.acknowledged() {
        let (Some(via), Some(replicas)) = (sent.via, case.placements.get(&sent.partition)) else { continue };
        // Two nodes of five may hold a whole ISR, which needs no quorum for as long as it stays as it is.
        let may_have_moved = |cut: &InjectedFault| {
            case.faults.iter().any(|blow| blow.fault == Fault::Reassign && case.share_a_round(blow, cut))
        };
        let lacks_replicas = |cut: &&HistoryEntry<InjectedFault>| {
            !(case.setup.has_min_isr_within(&cut.minority, replicas) || cut.minority.len() > 1 && may_have_moved(cut))
        };
        if let Some(cut) = case.isolations_during(via, sent.began_us, sent.at).find(lacks_replicas) {
            let text = format!("node {via} acknowledged {} to {}", sent.value, sent.partition);
            findings.add(&MINORITY_ACKNOWLEDGEMENT, text, [sent.line, cut.line]);
        }
    }
}

fn check_majorities(case: &ParsedHistory, findings: &mut Findings) {
    for blow in &case.faults {
        let during = case.acknowledged().filter(|sent| blow.began_us <= sent.began_us && sent.at <= blow.ended_us);
        let by_majority = during.filter(|sent| sent.via.is_none_or(|via| blow.majority.contains(&via)));
        let served: BTreeSet<_> = by_majority.map(|sent| &sent.partition).collect();
        for partition in case.servable_by(&blow.majority).filter(|partition| !served.contains(partition)) {
            let length = seconds(blow.ended_us.saturating_sub(blow.began_us));
            findings.add(
                &MAJORITY_STALL,
                format!("{partition} took no write in {length:.1} s of {}", blow.fault),
                [blow.line],
            );
        }
    }
}

fn check_replicas(case: &ParsedHistory, replicas: &[HistoryEntry<ReplicaContents>], findings: &mut Findings) {
    findings.require_at_end("replicas compared on disk", replicas.len(), case.placements.values().map(Vec::len).sum());
    let mut firsts = BTreeMap::new();
    for other in replicas {
        let one = *firsts.entry(&other.partition).or_insert(other);
        let shared = one.batches.iter().zip(&other.batches).take_while(|(one, other)| one == other).count();
        if let Some((offset, _)) = one.batches.get(shared).or(other.batches.get(shared)) {
            let text =
                format!("nodes {} and {} differ on {} from offset {offset}", one.node, other.node, one.partition);
            findings.add(&DIVERGENT_REPLICAS, text, [one.line, other.line]);
        }
    }
    // Logs that are not where the harness looks would be equally empty.
    let found = firsts.values().filter(|replica| !replica.batches.is_empty()).count();
    findings.require_at_end("partitions found on disk", found, case.placements.len());
}

fn require_coverage(case: &ParsedHistory, findings: &mut Findings) {
    findings.require_at_end("lines that say the run has ended", case.is_complete.into(), 1);
    for partition in case.placements.keys() {
        let acknowledged = case.acknowledged().filter(|sent| sent.partition == *partition);
        findings.require(&format!("acknowledged writes to {partition}"), acknowledged.count(), MIN_ACKNOWLEDGEMENTS);
    }
    let hits = |fault| case.faults.iter().filter(|blow| blow.fault == fault && blow.hits > 0).count();
    findings.require("faults that hit anything", Fault::all().map(hits).sum(), 1);
    for fault in BTreeSet::from_iter(case.setup.faults.iter().flat_map(|round| round.faults())) {
        findings.require(&format!("hits by {fault}"), hits(*fault), 1);
    }
    // A cluster may well ride these out, and is all the better for it.
    let may_be_ridden_out = |fault: Fault| {
        fault.slows_fsyncs()
            || matches!(fault, Fault::PacketLoss | Fault::Flapping | Fault::Bridge | Fault::Reassign | Fault::Reseat)
    };
    if case.faults.iter().any(|blow| !may_be_ridden_out(blow.fault)) {
        findings.require("elections", case.elections(), 1);
    }
}
