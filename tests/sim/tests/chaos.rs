//! Runs the chaos scenarios, which inject random faults under load, with several seeds.
//!
//! `SEEDS=100..2000` runs that range of seeds on every core instead of the usual few, and `SEEDS=151` replays one.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::PlantedBugs;
use floodmark_sim::{
    ChaosReport, Cluster, QueueChaosReport, World, run_chaos, run_queue_chaos, simulate, try_simulate,
};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[test]
fn a_run_of_whole_nodes_replays_exactly_from_its_seed() {
    let first = simulate(7, run_chaos);
    assert_eq!(simulate(7, run_chaos), first);
    assert_ne!(simulate(8, run_chaos).1, first.1);
}

/// A cycle of references among a node's parts would make a soak run out of memory.
#[test]
fn a_node_that_has_ended_is_freed() {
    let (world, _) = simulate(1, async |world| {
        Cluster::started(&world, 1, &[]).await;
        Arc::downgrade(&world)
    });
    assert_eq!(world.strong_count(), 0);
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
        assert_is_exposed(bug, anomaly, 8, run_chaos);
    }
}

#[test]
#[ignore = "takes a minute; CI runs it"]
fn random_faults_expose_each_planted_bug_in_share_groups() {
    let bugs = [
        (Bug::DeliversAbortedRecords, "an aborted delivery"),
        (Bug::IgnoresRenewals, "two holders of a record"),
        (Bug::DropsFailedDeadLetters, "neither accepted nor dead-lettered"),
        (Bug::ConfirmsBeforeStoring, "a delivery after a confirmed acceptance"),
        (Bug::FreesKeyBeforeStoring, "a key out of order"),
    ];
    for (bug, anomaly) in bugs {
        assert_is_exposed(bug, anomaly, 30, run_queue_chaos);
    }
}

#[test]
fn every_promise_is_kept_under_random_faults() {
    let reports = run_seeds("0..2", run_chaos);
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
    check_events(reports.len(), &common_events, &rare_events);
    let shortest = reports.iter().map(|report| report.duration).min().unwrap();
    println!("the shortest run was under faults for {shortest:.1?}");
    assert!(shortest >= Duration::from_secs(30));
}

#[test]
fn share_groups_keep_their_promises_under_random_faults() {
    let reports = run_seeds("0..1", run_queue_chaos);
    let total = |count: fn(&QueueChaosReport) -> usize| reports.iter().map(count).sum::<usize>();
    let common_events = [
        ("faults", total(|report| report.faults)),
        ("elections", total(|report| report.counts.elections)),
        ("reassignments", total(|report| report.counts.reassignments)),
        ("acceptances confirmed", total(|report| report.queues.acceptances)),
        ("redeliveries", total(|report| report.queues.redeliveries)),
        ("dead letters", total(|report| report.queues.dead_letters)),
    ];
    check_events(reports.len(), &common_events, &[]);
}

/// Panics unless `scenario` fails with `anomaly`, for one of its first seeds, when `bug` is planted.
fn assert_is_exposed<T>(bug: Bug, anomaly: &str, seeds: u64, scenario: impl AsyncFn(Arc<World>) -> T) {
    let is_exposed = (0..seeds).any(|seed| {
        let failure = try_simulate(seed, PlantedBugs::default().with(bug), &scenario).err();
        println!("{bug:?} with seed {seed}: {failure:?}");
        failure.is_some_and(|failure| failure.contains(anomaly))
    });
    assert!(is_exposed, "{bug:?} went unnoticed");
}

/// Runs `scenario` on every core, with the seeds in `SEEDS` or else with `usual_seeds`. Panics if any run fails.
#[allow(clippy::disallowed_methods, reason = "each run has a thread to itself")]
fn run_seeds<T: Send>(usual_seeds: &str, scenario: impl AsyncFn(Arc<World>) -> T + Sync) -> Vec<T> {
    let range = std::env::var("SEEDS").unwrap_or_else(|_| usual_seeds.to_owned());
    let (first, end): (u64, u64) = match range.split_once("..") {
        Some((first, end)) => (first.parse().unwrap(), end.parse().unwrap()),
        None => (range.parse().unwrap(), range.parse::<u64>().unwrap() + 1),
    };
    let seeds = Mutex::new(first..end);
    let reports = Mutex::new(Vec::new());
    let failures = Mutex::new(Vec::new());
    let run_remaining = || {
        for seed in std::iter::from_fn(|| seeds.lock().unwrap().next()) {
            match try_simulate(seed, PlantedBugs::default(), &scenario) {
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
            scope.spawn(run_remaining);
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{} seeds failed; each replays alone:\n{}", failures.len(), failures.join("\n"));
    println!("seeds {range} are clean");
    reports.into_inner().unwrap()
}

/// Prints how often each kind of event has happened in all the runs together.
fn check_events(run_count: usize, common_events: &[(&str, usize)], rare_events: &[(&str, usize)]) {
    for (event, count) in common_events.iter().chain(rare_events) {
        println!("{count:>12} {event}");
    }
    // Passing proves little unless each common event happened, on average, in at least every second run. A few seeds
    // that are being replayed may well lack one kind of event, so they are exempt.
    let are_events_frequent = common_events.iter().all(|&(_, count)| 2 * count >= run_count);
    assert!(run_count < 10 || are_events_frequent, "some kind of event was too rare for the runs to prove much");
}
