//! Answers the supervisor's queries about the running node.

use std::net::Ipv4Addr;
use std::sync::Arc;

use floodmark_broker::fault_hooks::BrokerHandle;
use floodmark_console::{render_partition_logs, render_partition_timeline};
use floodmark_inspection::{AuthorizedView, Inspector};
use floodmark_security::{Caller, Principal};
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId, native};

use crate::FaultAgent;
use crate::protocol::{EpochFate, NodeStatus, PartitionName, Query};

const STARTING: &str = "it is starting";
const TIMELINE_ROWS: usize = 12;

/// Returns the encoded reply.
pub async fn answer(agent: &FaultAgent, query: Query) -> Result<Vec<u8>, String> {
    let broker = agent.broker.lock().clone();
    let (broker, inspector) = broker.zip(agent.inspector.get()).ok_or(STARTING)?;
    let find = |name: &PartitionName| broker.find_partition(&name.topic, name.index);
    let coordinator_error = |error: ErrorCode| format!("the coordinator cannot act: {error:?}");
    Ok(match query {
        Query::Status => native::encode(&status(&broker, inspector).await),
        Query::Leader(name) => native::encode(&broker.leader_of(find(&name)?)),
        Query::Coordinator(group) => native::encode(&broker.leader_of(broker.find_group_partition(&group).await?)),
        Query::Rebalance(group) => {
            native::encode(&broker.force_rebalances(group.as_deref()).await.map_err(coordinator_error)?)
        }
        Query::TimeOutTransactions(id) => {
            native::encode(&broker.time_out_transactions(id.as_deref()).await.map_err(coordinator_error)?)
        }
        Query::ElectUnclean(name) => {
            native::encode(&broker.elect_unclean_leader(find(&name)?).await.map_err(|error| error.to_string())?)
        }
        Query::LogOffsets(name) => native::encode(&broker.log_offsets(find(&name)?)),
        Query::RenderLogs(PartitionName { topic, index }, mut logs) => {
            let mut partition = unrestricted_view(inspector)
                .partition_without_offsets(&topic, index)
                .map_err(|error| error.to_string())?;
            for replica in &mut partition.replicas {
                if let Some(seen) = logs.remove(&replica.broker) {
                    replica.has_responded = seen.is_current;
                    replica.seen_at_ms = Some(seen.at_ms);
                    replica.offsets = Some(seen.offsets);
                }
            }
            native::encode(&render_partition_logs(&partition).into_string())
        }
        Query::RenderTimeline(PartitionName { topic, index }) => {
            let view = unrestricted_view(inspector);
            native::encode(&render_partition_timeline(&view, &topic, index, TIMELINE_ROWS).await.into_string())
        }
        Query::Panic => native::encode(&agent.host().spawn(async { panic!("a planted panic") }).detach()),
        Query::EpochFates(epochs) => {
            native::encode(&Vec::from_iter(epochs.into_iter().map(|(id, epoch)| epoch_fate(&broker, id, epoch))))
        }
    })
}

async fn status(broker: &BrokerHandle, inspector: &Inspector) -> NodeStatus {
    let controller_client = broker.controller_client();
    let awaits_vote = controller_client.awaits_vote();
    // The version is read first. A later one could have taken the node out of an ISR since the check.
    let metadata_version = broker.image().version;
    NodeStatus {
        not_ready: inspector.check_ready().err().map(str::to_owned),
        not_recovered: inspector
            .check_in_sync()
            .await
            .err()
            .or(awaits_vote.then_some("it has no vote yet"))
            .map(str::to_owned),
        awaits_vote,
        controller: controller_client.controller_id(),
        term: controller_client.quorum_status().map_or(0, |status| status.borrow().term),
        metadata_version,
    }
}

fn epoch_fate(broker: &BrokerHandle, partition: PartitionId, epoch: LeaderEpoch) -> EpochFate {
    if broker.image().partition(partition).is_none() {
        return EpochFate::TopicDeleted;
    }
    broker.first_truncated_offset(partition, epoch).map_or(EpochFate::Unknown, EpochFate::TruncatedFrom)
}

/// The cluster as a super user sees it. Whoever has started the cluster can read its files anyway.
fn unrestricted_view(inspector: &Arc<Inspector>) -> AuthorizedView {
    let super_user = inspector.config().access.super_users.first().and_then(|name| name.strip_prefix("User:"));
    let principal = super_user.map_or_else(Principal::anonymous, Principal::user);
    inspector.authorized_view(Caller { principal, address: Ipv4Addr::LOCALHOST.into() })
}
