//! Changing the quorum while it runs.

use std::path::Path;
use std::time::Duration;

use floodmark_client::NewTopic;
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{Instant, sleep};

use crate::on_cluster;
use crate::requests::*;

/// Nodes 4 and 5 have the controller role, and no vote yet.
fn with_two_observers(scenario: impl AsyncFnOnce(&mut Cluster)) {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 5, &[]);
        (4..=5).for_each(|id| cluster.give_controller_role(id));
        (1..=5).for_each(|id| cluster.start(id));
        cluster.until_all_active().await;
        scenario(&mut cluster).await;
    });
}

async fn decides(cluster: &Cluster, name: &str) {
    let topic = NewTopic { name: name.to_owned(), ..NewTopic::default() };
    eventually("the quorum decides", async || cluster.client().create_topic(&topic).await.ok()).await;
}

async fn remove(cluster: &Cluster, id: i32) -> Option<ErrorCode> {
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
        decides(cluster, "on-five").await;
        (1..=2).for_each(|id| cluster.start(id));
        cluster.until_all_active().await;

        let leader = controller(cluster, 3).await;
        assert_eq!([remove(cluster, leader).await, remove(cluster, 1).await], [None; 2]);
        let left = voters(cluster).await;
        assert!(left.len() == 3 && !left.contains(&leader) && left.contains(&controller(cluster, 3).await));
        for id in [leader, 1, left[0]] {
            cluster.kill(id).await;
        }
        decides(cluster, "on-three").await;
    });
}

#[test]
fn a_change_that_would_leave_no_live_majority_or_names_the_wrong_node_is_refused() {
    with_two_observers(async |cluster| {
        for id in [3, 5] {
            cluster.kill(id).await;
        }
        sleep(A_WHILE).await;
        let add = async |id| cluster.client().add_voter(NodeId(id)).await.unwrap_err().code().unwrap();
        assert_eq!([add(2).await, add(5).await], [ErrorCode::DuplicateVoter, ErrorCode::RequestTimedOut]);
        assert_eq!(
            [remove(cluster, 2).await, remove(cluster, 4).await],
            [ErrorCode::InvalidRequest, ErrorCode::VoterNotFound].map(Some)
        );

        add_voter(cluster, 4).await;
        assert_eq!((remove(cluster, 3).await, voters(cluster).await), (None, vec![1, 2, 4]));
    });
}

#[test]
fn a_change_of_voters_is_whole_or_absent_whenever_the_controller_dies() {
    for changes in 0..8 {
        with_two_observers(async |cluster| {
            let (leader, client) = (controller(cluster, 1).await, cluster.client_of(&[2]));
            sleep(A_WHILE).await;
            let _ = tokio::join!(biased; cluster.kill_after(leader, changes, A_WHILE), client.add_voter(NodeId(4)));
            sleep(5 * A_WHILE).await;
            cluster.start(leader);
            cluster.until_all_active().await;
            assert_eq!(remove(cluster, 4).await.filter(|&code| code != ErrorCode::VoterNotFound), None);
            assert_eq!(voters(cluster).await, [1, 2, 3]);
        });
    }
}

#[test]
fn an_observer_that_is_long_away_is_forgotten_and_joins_again_by_itself() {
    with_two_observers(async |cluster| {
        cluster.stop(5).await;
        cluster.client().unregister(NodeId(5)).await.unwrap();
        let observers = async || cluster.client().describe_quorum().await.unwrap().observers.len();
        eventually("one observer is left", async || (observers().await == 1).then_some(())).await;
        cluster.start(5);
        cluster.until_all_active().await;
        add_voter(cluster, 5).await;
    });
}

#[test]
fn a_voter_that_has_lost_only_its_quorum_files_votes_for_nobody_until_it_has_been_admitted_anew() {
    on_cluster(3, &[], async |cluster| {
        cluster.kill(3).await;
        decides(cluster, "unknown-to-3").await;
        for id in [1, 2] {
            cluster.kill(id).await;
        }
        cluster.disk(2).remove_dir_all(Path::new("/data/quorum")).unwrap();
        (2..=3).for_each(|id| cluster.start(id));
        sleep(10 * A_WHILE).await;
        cluster.start(1);
        cluster.until_all_active().await;
        cluster.client().topic("unknown-to-3").await.unwrap();
        eventually("it votes again", async || (voters(cluster).await == [1, 2, 3]).then_some(())).await;
        cluster.kill(1).await;
        decides(cluster, "without-1").await;
    });
}

#[test]
fn a_founder_without_a_vote_does_not_vouch_for_a_frozen_broker() {
    with_two_observers(async |cluster| {
        create(cluster, &[&[5, 1, 2]]).await;
        add_voter(cluster, 4).await;
        assert_eq!(remove(cluster, 3).await, None);
        sleep(A_WHILE).await;
        let frozen = Instant::now();
        cluster.pause(5);
        until_decided(cluster, 1, &[1, 2]).await;
        assert!(frozen.elapsed() < Duration::from_millis(1500));
    });
}

#[test]
fn three_dedicated_controllers_carry_the_brokers_across_a_death_of_each_kind() {
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 6, &[]);
        (1..=3).for_each(|id| cluster.make_dedicated_controller(id));
        (1..=6).for_each(|id| cluster.start(id));
        eventually("the brokers are active", async || {
            cluster.client().brokers().await.ok().filter(|all| all.iter().filter(|each| !each.is_fenced).count() == 3)
        })
        .await;
        create(&cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        for id in [controller(&cluster, 4).await, 4] {
            cluster.kill(id).await;
        }
        until_standing(&cluster, 5, 5, &[5, 6]).await;
        assert_eq!(read_all(&cluster).await, "a");
    });
}

#[test]
fn a_second_node_with_a_live_voters_id_does_not_get_its_seat() {
    with_two_observers(async |cluster| {
        add_voter(cluster, 4).await;
        cluster.stop(5).await;
        cluster.wipe(5);
        for (key, value) in [("node.id", "4"), ("process.roles", "controller"), ("listeners", "CONTROLLER://:9093")] {
            cluster.set(5, key, value);
        }
        let seats = async |cluster: &Cluster| {
            let voters = cluster.client().describe_quorum().await.unwrap().voters;
            Vec::from_iter(voters.iter().map(|voter| voter.directory))
        };
        let before = seats(cluster).await;
        cluster.start(5);
        for _ in 0..50 {
            sleep(A_WHILE / 5).await;
            assert_eq!(seats(cluster).await, before);
        }
    });
}

#[test]
fn an_added_voter_that_returns_on_another_port_is_called_there() {
    with_two_observers(async |cluster| {
        add_voter(cluster, 4).await;
        cluster.stop(4).await;
        decides(cluster, "while-away").await;
        cluster.set(4, "listeners", "PLAINTEXT://:9092,CONTROLLER://:9999");
        cluster.start(4);
        cluster.until_all_active().await;
        cluster.kill(1).await;
        decides(cluster, "with-its-vote").await;
    });
}
