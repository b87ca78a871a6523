//! A broker refuses a quorum whose history lacks metadata that the broker has already acted on, such as a quorum that
//! was wiped or put back from an older copy.
//!
//! Nodes 1 to 3 are dedicated controllers, and nodes 4 to 6 are brokers.

use std::ops::RangeInclusive;

use floodmark_sim::{Cluster, FileCopy, eventually, simulate};
use tokio::time::sleep;

use crate::helpers::*;

const CONTROLLERS: RangeInclusive<i32> = 1..=3;
const BROKERS: RangeInclusive<i32> = 4..=6;
/// The file in which a broker records the newest metadata that it has acted on.
const CONTROLLER_HISTORY_FILE: &str = "/data/metadata-lineage";
const REFUSAL_LOG_LINE: &str = "refuses the quorum";

/// Runs `scenario` with the records `a` and `b` in `t`, and gives it copies of the controllers' data directories from
/// before `t` existed. Node 7 is a spare broker, which is not started.
fn on_cluster_with_records(scenario: impl AsyncFnOnce(&mut Cluster, Vec<FileCopy>)) {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 7, &[("cluster.id", "shop")]);
        for id in CONTROLLERS {
            cluster.make_dedicated_controller(id);
        }
        cluster.start_each(1..=6);
        wait_until_brokers_are_active(&cluster).await;
        sleep(SETTLE_TIME).await;
        let older = copy_all(&cluster, CONTROLLERS);
        create_topic(&cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        scenario(&mut cluster, older).await;
    });
}

async fn wait_until_brokers_are_active(cluster: &Cluster) {
    for id in BROKERS {
        let client = cluster.client_via(&[id]);
        let sees_all =
            async || client.fetch_metadata(Some(&[]), false).await.ok().filter(|metadata| metadata.brokers.len() == 3);
        eventually("the brokers are active", sees_all).await;
    }
}

fn copy_all(cluster: &Cluster, ids: RangeInclusive<i32>) -> Vec<FileCopy> {
    ids.map(|id| cluster.copy_files(id, "/data")).collect()
}

async fn stop_all(cluster: &mut Cluster, ids: RangeInclusive<i32>) {
    for id in ids {
        cluster.stop(id).await;
    }
}

fn start_controllers_from(cluster: &mut Cluster, copies: &[FileCopy]) {
    for (id, copy) in CONTROLLERS.zip(copies) {
        cluster.put_back(id, copy);
        cluster.start(id);
    }
}

fn start_controllers_empty(cluster: &mut Cluster) {
    for id in CONTROLLERS {
        cluster.remove_files(id, "/data");
        cluster.start(id);
    }
}

/// Creates topics through the spare broker until the running quorum has a higher metadata version than the original
/// quorum ever had. The version alone then cannot tell the brokers that this is the wrong quorum.
async fn overtake_original_metadata_version(cluster: &mut Cluster) {
    let version = cluster.image().version;
    cluster.start(7);
    for number in 0..version + 5 {
        create_named_topic(cluster, 7, &format!("filler-{number}")).await;
    }
    cluster.stop(7).await;
}

/// Puts the original controllers' files back, and asserts that the brokers serve their records again.
async fn assert_original_quorum_is_accepted_again(cluster: &mut Cluster, original: &[FileCopy]) {
    stop_all(cluster, CONTROLLERS).await;
    start_controllers_from(cluster, original);
    wait_until_brokers_are_active(cluster).await;
    create_named_topic(cluster, 4, "afterwards").await;
    assert_eq!(read_all(cluster).await, "ab");
}

/// Stops the cluster, and starts the brokers against the quorum that `start_wrong_quorum` starts. They must refuse it
/// without changing any of their files, and must accept the original quorum afterwards.
async fn assert_refused_at_start(cluster: &mut Cluster, start_wrong_quorum: impl AsyncFnOnce(&mut Cluster)) {
    stop_all(cluster, BROKERS).await;
    stop_all(cluster, CONTROLLERS).await;
    let original = copy_all(cluster, CONTROLLERS);
    start_wrong_quorum(cluster).await;
    let before = copy_all(cluster, BROKERS);
    cluster.start_each(BROKERS);
    sleep(10 * SETTLE_TIME).await;
    assert!(copy_all(cluster, BROKERS) == before, "a broker has changed its files");
    assert!(cluster.world.log.contains(REFUSAL_LOG_LINE));
    assert_original_quorum_is_accepted_again(cluster, &original).await;
}

#[test]
fn an_empty_quorum_with_the_same_cluster_id_is_refused_even_at_a_higher_metadata_version() {
    on_cluster_with_records(async |cluster, _| {
        assert_refused_at_start(cluster, async |cluster| {
            start_controllers_empty(cluster);
            overtake_original_metadata_version(cluster).await;
        })
        .await;
    });
}

#[test]
fn controllers_from_an_older_copy_are_refused_even_at_a_higher_metadata_version() {
    for overtakes in [false, true] {
        on_cluster_with_records(async |cluster, older| {
            // The older copy commits the same metadata versions again, which the checker would report as a fork.
            cluster.ignore_violations();
            assert_refused_at_start(cluster, async |cluster| {
                start_controllers_from(cluster, &older);
                if overtakes {
                    overtake_original_metadata_version(cluster).await;
                }
            })
            .await;
        });
    }
}

#[test]
fn a_broker_that_was_killed_refuses_controllers_from_an_older_copy() {
    on_cluster_with_records(async |cluster, older| {
        cluster.ignore_violations();
        for id in 1..=6 {
            cluster.kill(id).await;
        }
        let original = copy_all(cluster, CONTROLLERS);
        start_controllers_from(cluster, &older);
        cluster.start_each(BROKERS);
        wait_for_log_line(cluster, REFUSAL_LOG_LINE).await;
        assert_original_quorum_is_accepted_again(cluster, &original).await;
    });
}

#[test]
fn running_brokers_refuse_an_empty_or_an_older_quorum_and_go_on_serving() {
    for is_empty in [true, false] {
        on_cluster_with_records(async |cluster, older| {
            cluster.ignore_violations();
            stop_all(cluster, CONTROLLERS).await;
            let original = copy_all(cluster, CONTROLLERS);
            if is_empty {
                start_controllers_empty(cluster);
            } else {
                start_controllers_from(cluster, &older);
            }
            overtake_original_metadata_version(cluster).await;
            sleep(5 * SETTLE_TIME).await;
            assert_eq!(fetch(&mut cluster.connect(4).await, 0).await.unwrap(), "ab");
            assert!(cluster.world.log.contains(REFUSAL_LOG_LINE));
            assert_original_quorum_is_accepted_again(cluster, &original).await;
        });
    }
}

#[test]
fn an_observer_that_keeps_running_does_not_join_an_empty_quorum() {
    on_cluster_with_records(async |cluster, _| {
        cluster.stop(4).await;
        cluster.give_controller_role(4);
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 4, 5, &[4, 5, 6]).await;
        stop_all(cluster, CONTROLLERS).await;
        let original = copy_all(cluster, CONTROLLERS);
        start_controllers_empty(cluster);
        overtake_original_metadata_version(cluster).await;
        sleep(5 * SETTLE_TIME).await;
        assert_eq!(cluster.stored_records(4, "t-0").len(), 2);
        assert_original_quorum_is_accepted_again(cluster, &original).await;
    });
}

#[test]
fn a_broker_without_a_readable_history_file_refuses_an_empty_quorum_and_accepts_the_original() {
    on_cluster_with_records(async |cluster, _| {
        assert_refused_at_start(cluster, async |cluster| {
            cluster.remove_files(4, CONTROLLER_HISTORY_FILE);
            cluster.disk(5).replace(CONTROLLER_HISTORY_FILE.as_ref(), b"damaged").unwrap();
            cluster.remove_files(6, CONTROLLER_HISTORY_FILE);
            cluster.remove_files(6, "/data/clean-stop");
            start_controllers_empty(cluster);
            overtake_original_metadata_version(cluster).await;
        })
        .await;
    });
}

#[test]
fn a_broker_without_a_history_file_refuses_controllers_from_before_its_last_registration() {
    on_cluster_with_records(async |cluster, older| {
        cluster.ignore_violations();
        stop_all(cluster, BROKERS).await;
        cluster.start_each(BROKERS);
        wait_until_brokers_are_active(cluster).await;
        assert_refused_at_start(cluster, async |cluster| {
            for id in BROKERS {
                cluster.remove_files(id, CONTROLLER_HISTORY_FILE);
            }
            start_controllers_from(cluster, &older);
        })
        .await;
    });
}

#[test]
fn a_broker_with_an_older_history_file_still_joins() {
    on_cluster_with_records(async |cluster, _| {
        let older = cluster.copy_files(4, CONTROLLER_HISTORY_FILE);
        stop_all(cluster, CONTROLLERS).await;
        cluster.start_each(CONTROLLERS);
        create_named_topic(cluster, 4, "later").await;
        cluster.stop(4).await;
        assert_ne!(cluster.copy_files(4, CONTROLLER_HISTORY_FILE), older);
        cluster.put_back(4, &older);
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 4, 5, &[4, 5, 6]).await;
    });
}

#[test]
fn brokers_that_refuse_an_older_quorum_accept_it_once_it_is_restored() {
    on_cluster_with_records(async |cluster, _| {
        cluster.ignore_violations();
        sleep(SETTLE_TIME).await;
        let older = copy_all(cluster, CONTROLLERS);
        stop_all(cluster, BROKERS).await;
        stop_all(cluster, CONTROLLERS).await;
        start_controllers_from(cluster, &older);
        cluster.start_each(BROKERS);
        wait_for_log_line(cluster, REFUSAL_LOG_LINE).await;
        stop_all(cluster, CONTROLLERS).await;
        cluster.restore_quorum(1, None).unwrap();
        cluster.start_each(CONTROLLERS);
        wait_until_brokers_are_active(cluster).await;
        assert_eq!(read_all(cluster).await, "ab");
    });
}
