//! Adding and removing voters while the quorum runs.

use std::path::Path;
use std::time::Duration;

use floodmark_client::NewTopic;
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::on_cluster;

/// Runs `scenario` on five nodes, of which nodes 4 and 5 have the controller role but are not voters yet.
fn with_two_observers(scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 5, &[]);
        for id in 4..=5 {
            cluster.give_controller_role(id);
        }
        cluster.start_each(1..=5);
        cluster.wait_until_all_active().await;
        scenario(&mut cluster).await;
    });
}

/// Proves that the quorum has a working majority by creating a topic with this name.
async fn assert_quorum_commits(cluster: &Cluster, name: &str) {
    let topic = NewTopic { name: name.to_owned(), ..NewTopic::default() };
    eventually("the quorum commits a change", async || cluster.client().create_topic(&topic).await.ok()).await;
}

/// Removes a voter, and returns the error code if that is refused.
async fn remove_voter(cluster: &Cluster, id: i32) -> Option<ErrorCode> {
    cluster.client().remove_voter(NodeId(id)).await.err().and_then(|error| error.code())
}

#[test]
fn three_voters_grow_to_five_that_survive_two_deaths_and_shrink_to_another_three() {
    with_two_observers(async |cluster| {
        add_voter(cluster, 4).await;
        add_voter(cluster, 5).await;
        for id in [1, 2] {
            cluster.kill(id).await;
        }
        assert_quorum_commits(cluster, "on-five").await;
        cluster.start_each(1..=2);
        cluster.wait_until_all_active().await;

        let leader = controller_id(cluster, 3).await;
        assert_eq!([remove_voter(cluster, leader).await, remove_voter(cluster, 1).await], [None; 2]);
        let remaining = voter_ids(cluster).await;
        assert!(
            remaining.len() == 3
                && !remaining.contains(&leader)
                && remaining.contains(&controller_id(cluster, 3).await)
        );
        for id in [leader, 1, remaining[0]] {
            cluster.kill(id).await;
        }
        assert_quorum_commits(cluster, "on-three").await;
    });
}

#[test]
fn a_change_that_would_leave_no_live_majority_or_names_the_wrong_node_is_refused() {
    with_two_observers(async |cluster| {
        for id in [3, 5] {
            cluster.kill(id).await;
        }
        sleep(SETTLE_TIME).await;
        let add = async |id| cluster.client().add_voter(NodeId(id)).await.unwrap_err().code().unwrap();
        assert_eq!([add(2).await, add(5).await], [ErrorCode::DuplicateVoter, ErrorCode::RequestTimedOut]);
        assert_eq!(
            [remove_voter(cluster, 2).await, remove_voter(cluster, 4).await],
            [ErrorCode::InvalidRequest, ErrorCode::VoterNotFound].map(Some)
        );

        add_voter(cluster, 4).await;
        assert_eq!(remove_voter(cluster, 3).await, None);
        assert_eq!(voter_ids(cluster).await, vec![1, 2, 4]);
    });
}

#[test]
fn a_voter_that_died_a_moment_ago_does_not_count_towards_the_remaining_majority() {
    on_cluster(3, &[], async |cluster| {
        let controller = controller_id(cluster, 1).await;
        let others = Vec::from_iter(cluster.ids().into_iter().filter(|&id| id != controller));
        let client = cluster.client_via(&[controller]);
        cluster.kill(others[0]).await;
        let refusal = client.remove_voter(NodeId(others[1])).await.unwrap_err();
        assert_eq!(refusal.code(), Some(ErrorCode::InvalidRequest), "{refusal}");
        assert_eq!(voter_ids(cluster).await, [1, 2, 3]);
    });
}

#[test]
fn a_change_of_voters_is_atomic_whenever_the_controller_dies() {
    for changes in 0..8 {
        with_two_observers(async |cluster| {
            let leader = controller_id(cluster, 1).await;
            let client = cluster.client_via(&[2]);
            sleep(SETTLE_TIME).await;
            let kill = cluster.kill_after_disk_changes(leader, changes, SETTLE_TIME);
            // The request may fail, since the controller is being killed.
            let _ = tokio::join!(biased; kill, client.add_voter(NodeId(4)));
            sleep(5 * SETTLE_TIME).await;
            cluster.start(leader);
            cluster.wait_until_all_active().await;
            assert_eq!(remove_voter(cluster, 4).await.filter(|&code| code != ErrorCode::VoterNotFound), None);
            assert_eq!(voter_ids(cluster).await, [1, 2, 3]);
        });
    }
}

#[test]
fn an_observer_that_is_down_for_long_is_dropped_and_joins_again_by_itself() {
    with_two_observers(async |cluster| {
        cluster.stop(5).await;
        cluster.client().unregister_broker(NodeId(5)).await.unwrap();
        let observers = async || cluster.client().describe_quorum().await.unwrap().observers.len();
        eventually("one observer is left", async || (observers().await == 1).then_some(())).await;
        cluster.start(5);
        cluster.wait_until_all_active().await;
        add_voter(cluster, 5).await;
    });
}

#[test]
fn a_voter_that_has_lost_only_its_quorum_files_does_not_vote_until_it_has_rejoined() {
    on_cluster(3, &[], async |cluster| {
        cluster.kill(3).await;
        assert_quorum_commits(cluster, "unknown-to-3").await;
        for id in [1, 2] {
            cluster.kill(id).await;
        }
        cluster.disk(2).remove_dir_all(Path::new("/data/quorum")).unwrap();
        cluster.start_each(2..=3);
        sleep(10 * SETTLE_TIME).await;
        cluster.start(1);
        cluster.wait_until_all_active().await;
        cluster.client().fetch_topic_metadata("unknown-to-3").await.unwrap();
        // Until then the quorum lists node 2's former self, from which this leader has never heard.
        let hears_three_voters = async || {
            let voters = cluster.client().describe_quorum().await.ok()?.voters;
            (voters.len() == 3 && voters.iter().all(|voter| voter.log_end.is_some())).then_some(())
        };
        eventually("node 2 is a voter again", hears_three_voters).await;
        cluster.kill(1).await;
        assert_quorum_commits(cluster, "without-1").await;
    });
}

#[test]
fn a_removed_initial_voter_does_not_report_a_paused_broker_as_alive() {
    with_two_observers(async |cluster| {
        create_topic(cluster, &[&[5, 1, 2]]).await;
        add_voter(cluster, 4).await;
        assert_eq!(remove_voter(cluster, 3).await, None);
        sleep(SETTLE_TIME).await;
        let paused_at = Instant::now();
        cluster.pause(5);
        wait_for_controller_decision(cluster, 1, &[1, 2]).await;
        assert!(paused_at.elapsed() < Duration::from_millis(1500));
    });
}

#[test]
fn a_cluster_with_dedicated_controllers_survives_the_death_of_a_controller_and_a_broker() {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 6, &[]);
        for id in 1..=3 {
            cluster.make_dedicated_controller(id);
        }
        cluster.start_each(1..=6);
        eventually("the brokers are active", async || {
            let brokers = cluster.client().describe_brokers().await.ok()?;
            (brokers.iter().filter(|broker| !broker.is_fenced).count() == 3).then_some(())
        })
        .await;
        create_topic(&cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        for id in [controller_id(&cluster, 4).await, 4] {
            cluster.kill(id).await;
        }
        wait_for_leader_and_isr(&cluster, 5, 5, &[5, 6]).await;
        assert_eq!(read_all(&cluster).await, "a");
    });
}

#[test]
fn a_second_node_with_a_live_voters_id_does_not_replace_that_voter() {
    with_two_observers(async |cluster| {
        add_voter(cluster, 4).await;
        cluster.stop(5).await;
        cluster.wipe_disk(5);
        for (key, value) in [("node.id", "4"), ("process.roles", "controller"), ("listeners", "CONTROLLER://:9093")] {
            cluster.set_property(5, key, value);
        }
        let directory_ids = async |cluster: &Cluster| {
            let voters = cluster.client().describe_quorum().await.unwrap().voters;
            Vec::from_iter(voters.iter().map(|voter| voter.directory_id))
        };
        let before = directory_ids(cluster).await;
        cluster.start(5);
        for _ in 0..50 {
            sleep(SETTLE_TIME / 5).await;
            assert_eq!(directory_ids(cluster).await, before);
        }
    });
}

#[test]
fn an_added_voter_that_returns_on_another_port_is_reached_there() {
    with_two_observers(async |cluster| {
        add_voter(cluster, 4).await;
        cluster.stop(4).await;
        assert_quorum_commits(cluster, "while-away").await;
        cluster.set_property(4, "listeners", "PLAINTEXT://:9092,CONTROLLER://:9999");
        cluster.start(4);
        cluster.wait_until_all_active().await;
        cluster.kill(1).await;
        assert_quorum_commits(cluster, "with-its-vote").await;
    });
}
