//! The faults that are an operator's changes: reassigning a partition, and changing the voters. Each is undone before
//! its round ends, so that every round starts with the same cluster.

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

/// Reassigns the partition away from its first replica in `node_order`, onto a node without a replica if there is one,
/// and then back.
pub fn reassign(mut injection: Injection<'_>) -> Result<()> {
    let run = injection.run;
    let partition = injection.partition.clone();
    let original = run
        .observed
        .lock()
        .partition(injection.victim(), &partition)
        .map(|state| state.replicas.clone())
        .unwrap_or_default();
    let (holders, others): (Vec<Node>, Vec<Node>) =
        injection.node_order.iter().partition(|node| original.contains(node));
    let target = Vec::from_iter(others.iter().take(1).chain(holders.iter().skip(1)).copied());
    injection.begin(&Vec::from_iter(holders.first().into_iter().chain(others.first()).copied()));
    let has_left = reassign_and_wait(run, &partition, &target);
    injection.wait(100..1500);
    let has_returned = reassign_and_wait(run, &partition, &original);
    // This waits no time, and only updates the fault's end time.
    injection.wait(0..1);
    injection.end(u64::from(has_left) + u64::from(has_returned));
    Ok(())
}

/// Removes the victim from the quorum's voters, and adds it again.
pub fn reseat(mut injection: Injection<'_>) -> Result<()> {
    let run = injection.run;
    let victim = injection.victim();
    let remove = RemoveRaftVoterRequest::default().with_cluster_id(None).with_voter_id(victim);
    let add = AddRaftVoterRequest::default().with_cluster_id(None).with_voter_id(victim).with_timeout_ms(1500);
    injection.begin(&[victim]);
    // VoterNotFound here, and DuplicateVoter below, mean that an earlier attempt has succeeded.
    let has_left = retry_on_each_node(run, |socket| {
        let error_code = socket.call(&remove, 0)?.error_code;
        Ok(error_code == 0 || error_code == ResponseError::VoterNotFound.code())
    });
    injection.wait(500..3000);
    let has_returned = retry_on_each_node(run, |socket| {
        let error_code = socket.call(&add, 0)?.error_code;
        Ok(error_code == 0 || error_code == ResponseError::DuplicateVoter.code())
    });
    injection.end(u64::from(has_left) + u64::from(has_returned));
    Ok(())
}

/// Reassigns `partition` to `replicas`, and returns whether the reassignment finished in time.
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
        let response = socket.call(&begin, 0)?;
        Ok(response.responses.iter().flat_map(|topic| &topic.partitions).any(|partition| partition.error_code == 0))
    };
    let has_finished = |socket: &mut NodeSocket| {
        let response = socket.call(&list, 0)?;
        Ok(response.error_code == 0 && response.topics.is_empty())
    };
    retry_on_each_node(run, has_begun) && retry_on_each_node(run, has_finished)
}

/// Tries `attempt` on one node after another, and returns whether it succeeded in time. Errors are retried, since
/// another fault of the round may be in the way for a while.
fn retry_on_each_node(run: &Run, attempt: impl Fn(&mut NodeSocket) -> Result<bool>) -> bool {
    let mut nodes = run.setup.node_ids().cycle();
    wait_until(4 * run.setup.recovery_timeout(), || {
        sleep(Duration::from_millis(30));
        nodes.next().is_some_and(|node| attempt(&mut NodeSocket::to(run, node)).unwrap_or(false))
    })
}
