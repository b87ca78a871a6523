//! Runs the chaos scenario, which injects random faults under load, with several seeds.
//!
//! `SEEDS=100..2000` runs that range of seeds on every core instead of the usual few, and `SEEDS=151` replays one.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::sync::Mutex;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::PlantedBugs;
use floodmark_sim::{ChaosReport, run_chaos, simulate, try_simulate};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[test]
fn a_run_of_whole_nodes_replays_exactly_from_its_seed() {
    let first = simulate(7, run_chaos);
    assert_eq!(simulate(7, run_chaos), first);
    assert_ne!(simulate(8, run_chaos).1, first.1);
}

#[test]
#[ignore = "takes two minutes; CI runs it"]
fn random_faults_expose_each_planted_bug_in_transactions() {
    let bugs = [
        (Bug::SkipsVerification, "no partition is stuck"),
        (Bug::MissesLaterAborts, "an aborted read"),
        (Bug::DropsMarkers, "a torn transaction"),
    ];
    for (bug, anomaly) in bugs {
        let failures = (0..8).filter_map(|seed| try_simulate(seed, PlantedBugs::default().with(bug), run_chaos).err());
        let mut is_caught = false;
        for failure in failures {
            println!("{bug:?}: {failure}");
            if failure.contains(anomaly) {
                is_caught = true;
                break;
            }
        }
        assert!(is_caught, "{bug:?} went unnoticed");
    }
}

#[test]
#[allow(clippy::disallowed_methods, reason = "each run has a thread to itself")]
fn every_promise_is_kept_under_random_faults() {
    let range = std::env::var("SEEDS").unwrap_or_else(|_| "0..4".to_owned());
    let (first, end): (u64, u64) = match range.split_once("..") {
        Some((first, end)) => (first.parse().unwrap(), end.parse().unwrap()),
        None => (range.parse().unwrap(), range.parse::<u64>().unwrap() + 1),
    };
    let seeds = Mutex::new(first..end);
    let reports = Mutex::new(Vec::new());
    let failures = Mutex::new(Vec::new());
    let run_seeds = || {
        for seed in std::iter::from_fn(|| seeds.lock().unwrap().next()) {
            match try_simulate(seed, PlantedBugs::default(), run_chaos) {
                Ok((report, _)) => reports.lock().unwrap().push(report),
                Err(failure) => {
                    let line = format!("SEEDS={seed}: {failure}");
                    // A soak takes long, and a failed seed can be replayed while it goes on.
                    println!("{line}");
                    failures.lock().unwrap().push(line);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_seeds);
        }
    });
    let reports = reports.into_inner().unwrap();
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{} seeds failed; each replays alone:\n{}", failures.len(), failures.join("\n"));

    let total = |count: fn(&ChaosReport) -> usize| reports.iter().map(count).sum::<usize>();
    let common_events = [
        ("faults", total(|report| report.faults)),
        ("records acknowledged", total(|report| report.acknowledged_records)),
        ("elections", total(|report| report.counts.elections)),
        ("elections by comparing logs", total(|report| report.counts.elections_by_log_comparison)),
        ("truncations", total(|report| report.counts.truncations)),
        ("compactions", total(|report| report.counts.compactions)),
        ("partitions assigned to group members", total(|report| report.partition_assignments)),
        ("transactions committed", total(|report| report.committed_transactions)),
        ("reassignments", total(|report| report.counts.reassignments)),
        ("retries deduplicated", total(|report| report.counts.deduplicated_retries)),
    ];
    let rare_events = [
        ("possibly lossy elections", total(|report| report.counts.lossy_elections)),
        ("logs moved between directories", total(|report| report.counts.log_directory_moves)),
        ("changes of voters", total(|report| report.voter_changes)),
        ("repairs", total(|report| report.counts.repairs)),
    ];
    let shortest = reports.iter().map(|report| report.duration).min().unwrap();
    println!("seeds {range} are clean, the shortest under faults for {shortest:.1?}");
    for (event, count) in common_events.iter().chain(&rare_events) {
        println!("{count:>12} {event}");
    }
    assert!(shortest >= Duration::from_secs(30));
    // Passing proves little unless each common event happened, on average, in at least every second run. A few seeds
    // that are being replayed may well lack one kind of event, so they are exempt.
    let are_events_frequent = common_events.iter().all(|&(_, count)| 2 * count >= reports.len());
    assert!(reports.len() < 10 || are_events_frequent, "some kind of event was too rare for the runs to prove much");
}
