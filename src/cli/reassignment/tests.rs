//! Tests of planning with [`ReplicaLayout`]: balancing, draining a broker, and changing a replication factor.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::BTreeSet;

use floodmark_client::{BrokerInfo, PartitionInfo, TopicPartition};
use floodmark_wire::NodeId;

use super::{PartitionMove, ReplicaLayout};
use crate::cli::snapshot::ClusterSnapshot;

const MB: u64 = 1 << 20;

/// Builds a layout of one topic from each partition's replicas and size. Broker `n` is in the rack named by the `n`th
/// letter of `racks`.
fn layout(racks: &str, partitions: impl IntoIterator<Item = (Vec<i32>, u64)>) -> ReplicaLayout {
    let mut snapshot = ClusterSnapshot::default();
    for (id, rack) in (1..).map(NodeId).zip(racks.chars()) {
        snapshot.brokers.insert(id, BrokerInfo { id, rack: Some(rack.into()), is_fenced: false });
    }
    for (index, (replicas, bytes)) in (0..).zip(partitions) {
        let topic_partition = TopicPartition::new("t", index);
        let replicas = Vec::from_iter(replicas.into_iter().map(NodeId));
        snapshot.replica_sizes.insert(topic_partition.clone(), [(replicas[0], bytes)].into());
        snapshot.partitions.insert(
            topic_partition,
            PartitionInfo { leader: None, leader_epoch: 0, in_sync_replicas: Vec::new(), replicas },
        );
    }
    ReplicaLayout::from_snapshot(&snapshot)
}

/// Returns `count` partitions on brokers 1 to 3, with their leaders in rotation.
fn partitions_on_three_brokers(count: i32, bytes: impl Fn(i32) -> u64) -> impl Iterator<Item = (Vec<i32>, u64)> {
    (0..count).map(move |index| ((0..3).map(|step| (index + step) % 3 + 1).collect(), bytes(index)))
}

fn sum_per_broker(layout: &ReplicaLayout, count: impl Fn(&PartitionMove, NodeId) -> u64) -> Vec<u64> {
    layout.brokers.keys().map(|&id| layout.partitions.iter().map(|partition| count(partition, id)).sum()).collect()
}

fn replica_counts(layout: &ReplicaLayout) -> Vec<u64> {
    sum_per_broker(layout, |partition, id| partition.to.contains(&id).into())
}

fn new_replica_count(layout: &ReplicaLayout) -> usize {
    layout.partitions.iter().flat_map(PartitionMove::adding_replicas).count()
}

#[test]
fn a_new_broker_gets_its_share_of_replicas_bytes_and_leaders_and_nothing_else_moves() {
    let mut layout = layout("aaaa", partitions_on_three_brokers(120, |index| (1 + index as u64 % 17) * MB));
    layout.balance();
    assert_eq!((replica_counts(&layout), new_replica_count(&layout)), (vec![90; 4], 90));
    assert_eq!(sum_per_broker(&layout, |partition, id| (partition.to[0] == id).into()), [30; 4]);
    let bytes = sum_per_broker(&layout, |partition, id| u64::from(partition.to.contains(&id)) * partition.bytes);
    assert!(10 * (bytes.iter().max().unwrap() - bytes.iter().min().unwrap()) <= bytes[0], "{bytes:?}");

    let mut rebalanced = self::layout(
        "aaaa",
        layout.partitions.iter().map(|partition| (partition.to.iter().map(|id| id.0).collect(), partition.bytes)),
    );
    rebalanced.balance();
    assert!(rebalanced.into_plan().is_empty());
}

#[test]
fn equal_counts_with_unequal_bytes_are_evened_by_one_swap() {
    let mut layout = layout("aa", [(vec![1], 100 * MB), (vec![1], 100 * MB), (vec![2], MB), (vec![2], MB)]);
    layout.balance();
    assert_eq!(
        (
            sum_per_broker(&layout, |partition, id| u64::from(partition.to == [id]) * partition.bytes),
            new_replica_count(&layout)
        ),
        (vec![101 * MB; 2], 2)
    );
}

#[test]
fn racks_come_before_evenness() {
    let mut layout = layout("aabbc", partitions_on_three_brokers(30, |_| MB));
    layout.balance();
    let racks = |partition: &PartitionMove| {
        BTreeSet::from_iter(partition.to.iter().map(|id| b"aabbc"[id.0 as usize - 1])).len()
    };
    assert!(layout.partitions.iter().all(|partition| racks(partition) == 3));
    assert_eq!((replica_counts(&layout), new_replica_count(&layout)), (vec![15, 15, 15, 15, 30], 45));
}

#[test]
fn leaders_are_passed_along_a_chain_where_no_single_handover_helps() {
    let mut layout = layout("aaa", [vec![1, 2], vec![1, 2], vec![2, 3]].map(|replicas| (replicas, 0)));
    layout.even_out_leaders();
    assert_eq!(sum_per_broker(&layout, |partition, id| (partition.to[0] == id).into()), [1; 3]);
}

#[test]
fn a_drained_brokers_replicas_stay_in_their_rack_and_need_somewhere_to_go() {
    let mut drained = layout("abcab", partitions_on_three_brokers(12, |_| MB));
    drained.evacuate(&[NodeId(1)]).unwrap();
    assert_eq!((replica_counts(&drained), new_replica_count(&drained)), (vec![12, 12, 12, 0], 12));
    let error = layout("aaa", partitions_on_three_brokers(1, |_| 0)).evacuate(&[NodeId(1)]).unwrap_err();
    assert!(error.to_string().contains("t-0 has 3 replicas, and only 2 live brokers"));
}

#[test]
fn a_replication_factor_grows_into_other_racks_and_shrinks_around_the_leader() {
    let mut layout = layout("aabb", (0..8).map(|index| (vec![index % 2 + 1], MB)));
    layout.set_replication_factor("t", 2).unwrap();
    assert_eq!(replica_counts(&layout), [4; 4]);
    assert!(layout.set_replication_factor("t", 5).is_err());
    layout.set_replication_factor("t", 1).unwrap();
    assert!(layout.into_plan().is_empty());
}
