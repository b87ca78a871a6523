//! The timeline of administrative changes, across failures of the controller and of the quorum.

use std::time::Duration;

use floodmark_client::NewTopic;
use floodmark_inspection::{EventCursor, EventFilter, EventPage, OperatorQuery};
use floodmark_sim::{CONTROLLER_PORT, Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::groups::create_topic_and_commit;
use crate::helpers::*;
use crate::on_cluster;

/// The kinds of the events that a client has caused, oldest first, as node `via` has them.
async fn changes_by_clients(cluster: &Cluster, via: i32) -> Vec<String> {
    let filter = EventFilter { principal: Some("ANONYMOUS".to_owned()), ..EventFilter::default() };
    let query = OperatorQuery::Events { filter, cursor: EventCursor::After(0), limit: 100 };
    let page: EventPage = ask(&cluster.client_via(&[via]), via, query).await.unwrap();
    page.events.into_iter().map(|event| event.kind).collect()
}

#[test]
fn a_change_has_exactly_one_event_whenever_the_controller_dies_during_it() {
    for seed in 0..20 {
        simulate(seed, async |world| {
            let mut cluster = Cluster::started(&world, 3, &[]).await;
            let controller = controller_id(&cluster, 1).await;
            let survivor = controller % 3 + 1;
            let client = cluster.client_via(&[survivor]);
            let topic =
                NewTopic { name: "t".to_owned(), assignment: vec![vec![NodeId(survivor)]], ..NewTopic::default() };
            let create_and_delete = async {
                // A retry may find that the attempt before it has taken effect.
                let created = client.create_topic(&topic).await;
                assert!(created.err().is_none_or(|error| error.code() == Some(ErrorCode::TopicAlreadyExists)));
                let deleted = client.delete_topic("t").await;
                assert!(deleted.err().is_none_or(|error| error.code() == Some(ErrorCode::UnknownTopicOrPartition)));
            };
            let kill_controller = async {
                sleep(Duration::from_millis(2 * seed)).await;
                cluster.kill(controller).await;
            };
            tokio::join!(biased; create_and_delete, kill_controller);
            assert_eq!(changes_by_clients(&cluster, survivor).await, ["topic_created", "topic_deleted"]);
        });
    }
}

#[test]
fn a_group_that_is_deleted_without_a_quorum_is_logged_at_once_and_recorded_when_the_quorum_is_back() {
    on_cluster(3, &[], async |cluster| {
        let coordinator = create_topic_and_commit(cluster, 10).await;
        let has_both_events = async || (changes_by_clients(cluster, coordinator).await.len() == 2).then_some(());
        eventually("the coordinator has applied the commit's event", has_both_events).await;
        for (one, other) in [(1, 2), (1, 3), (2, 3)] {
            cluster.block(one, other, CONTROLLER_PORT);
        }
        sleep(SETTLE_TIME).await;
        cluster.client().delete_group("g").await.unwrap();
        wait_for_log_line(cluster, "deleted the group \"g\"").await;
        assert_eq!(changes_by_clients(cluster, coordinator).await, ["topic_created", "offsets_set"]);

        cluster.heal();
        sleep(SETTLE_TIME).await;
        let changes = changes_by_clients(cluster, coordinator % 3 + 1).await;
        assert_eq!(changes[2..], ["offsets_deleted", "group_deleted"]);
    });
}
