//! An operator's changes. Each is undone before its round ends, so that every round finds the same cluster.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::{
    AddRaftVoterRequest, AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest,
    RemoveRaftVoterRequest,
};

use super::injection::Injection;
use crate::Node;
use crate::clients::socket::{NodeSocket, protocol_string};
use crate::run::{Run, wait_until};

/// Moves the partition off its first replica in the order, to a node that has none if there is one, and back.
pub fn reassign(mut attack: Injection<'_>) -> Result<()> {
    let (run, partition) = (attack.run, attack.partition.clone());
    let home = run
        .observed
        .lock()
        .partition(attack.victim(), &partition)
        .map(|seen| seen.replicas.clone())
        .unwrap_or_default();
    let (holders, others): (Vec<Node>, Vec<Node>) = attack.node_order.iter().partition(|node| home.contains(node));
    let away = Vec::from_iter(others.iter().take(1).chain(holders.iter().skip(1)).copied());
    attack.begin(&Vec::from_iter(holders.first().into_iter().chain(others.first()).copied()));
    let has_left = reassign_and_wait(run, &partition, &away);
    attack.wait(100..1500);
    let has_returned = reassign_and_wait(run, &partition, &home);
    attack.wait(0..1);
    attack.end(u64::from(has_left) + u64::from(has_returned));
    Ok(())
}

/// Takes the victim's vote, and gives it back.
pub fn reseat(mut attack: Injection<'_>) -> Result<()> {
    let (run, victim) = (attack.run, attack.victim());
    let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(victim);
    let add = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(victim).with_timeout_ms(1500);
    attack.begin(&[victim]);
    let has_left = retry_on_each_node(run, |socket| {
        Ok([0, ResponseError::VoterNotFound.code()].contains(&socket.call(&remove, 0)?.error_code))
    });
    attack.wait(500..3000);
    let has_returned = retry_on_each_node(run, |socket| {
        Ok([0, ResponseError::DuplicateVoter.code()].contains(&socket.call(&add, 0)?.error_code))
    });
    attack.end(u64::from(has_left) + u64::from(has_returned));
    Ok(())
}

/// Returns whether the move has finished.
fn reassign_and_wait(run: &Run, partition: &str, replicas: &[Node]) -> bool {
    let Some((topic, Ok(index))) = partition.rsplit_once('-').map(|(topic, index)| (topic, index.parse())) else {
        return false;
    };
    let target = ReassignablePartition::default()
        .with_partition_index(index)
        .with_replicas(Some(replicas.iter().copied().map(BrokerId).collect()));
    let topics = vec![ReassignableTopic::default().with_name(protocol_string(topic)).with_partitions(vec![target])];
    let begin = AlterPartitionReassignmentsRequest::default().with_topics(topics).with_timeout_ms(1500);
    let list = ListPartitionReassignmentsRequest::default().with_topics(None).with_timeout_ms(1500);
    let has_begun = |socket: &mut NodeSocket| {
        Ok(socket
            .call(&begin, 0)?
            .responses
            .iter()
            .flat_map(|topic| &topic.partitions)
            .any(|answer| answer.error_code == 0))
    };
    retry_on_each_node(run, has_begun)
        && retry_on_each_node(run, |socket| {
            socket.call(&list, 0).map(|listed| listed.error_code == 0 && listed.topics.is_empty())
        })
}

/// Asks one node after another until it succeeds. Another fault of the round may be in the way for a while.
fn retry_on_each_node(run: &Run, attempt: impl Fn(&mut NodeSocket) -> Result<bool>) -> bool {
    let mut nodes = run.setup.node_ids().cycle();
    wait_until(4 * run.setup.recovery_timeout(), || {
        sleep(Duration::from_millis(30));
        nodes.next().is_some_and(|node| attempt(&mut NodeSocket::to(run, node)).unwrap_or(false))
    })
}
