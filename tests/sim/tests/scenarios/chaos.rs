//! Random faults. `SEEDS=100..2000` runs other seeds than the usual few.

use floodmark_sim::{chaos, simulate};

#[test]
fn a_run_of_three_whole_nodes_replays_exactly_from_its_seed() {
    let first = simulate(7, chaos);
    assert_eq!(simulate(7, chaos), first);
    assert_ne!(simulate(8, chaos).1, first.1);
}

#[test]
fn nothing_acknowledged_or_shown_is_lost_under_random_faults() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..6".to_owned());
    let (first, end) =
        seeds.split_once("..").map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap())).unwrap();
    let (mut acknowledged, mut leader_changes, mut failed) = (0, 0, Vec::new());
    for seed in first..end {
        match std::panic::catch_unwind(|| simulate(seed, chaos).0) {
            Ok(report) => {
                (acknowledged, leader_changes) =
                    (acknowledged + report.acknowledged, leader_changes + report.leader_changes)
            }
            Err(_) => failed.push(format!("SEEDS={seed}..{}", seed + 1)),
        }
    }
    assert!(failed.is_empty(), "replay with one of {failed:?}");
    println!("seeds {seeds}: {acknowledged} records acknowledged through {leader_changes} leader changes");
    assert!(acknowledged > 0 && leader_changes > 0, "the runs prove nothing");
}
