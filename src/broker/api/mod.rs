//! Kafka's APIs, a file each. Dispatch and the ApiVersions reply both come from [`APIS`].

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod add_raft_voter;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod api_versions;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_partitions;
mod create_topics;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod describe_transactions;
mod elect_leaders;
mod end_txn;
mod fetch;
mod find_coordinator;
mod heartbeat;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_config_resources;
mod list_groups;
mod list_offsets;
mod list_partition_reassignments;
mod list_transactions;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod produce;
mod refused_batches;
mod remove_raft_voter;
mod shared;
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;
mod update_features;
mod write_txn_markers;

use std::ops::RangeInclusive;

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ErrorCode, Malformed, RequestHead, decode_request, encode_response};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

pub use fetch::FetchSessions;
pub use produce::serve as produce;
pub use refused_batches::RefusedBatches;
pub use shared::concurrently;

use crate::broker::Broker;
use crate::connection::Client;

/// Each is served at every version that `kafka-protocol` can code.
const APIS: &[Api] = &[
    Api::of::<ProduceRequest>(Serve::Produce),
    Api::of::<FetchRequest>(Serve::InTurn(fetch::serve)),
    Api::handled::<ListOffsetsRequest>(),
    Api::handled::<MetadataRequest>(),
    Api::handled::<OffsetCommitRequest>(),
    Api::handled::<OffsetFetchRequest>(),
    Api::handled::<FindCoordinatorRequest>(),
    Api::handled::<JoinGroupRequest>(),
    Api::handled::<HeartbeatRequest>(),
    Api::handled::<LeaveGroupRequest>(),
    Api::handled::<SyncGroupRequest>(),
    Api::handled::<DescribeGroupsRequest>(),
    Api::handled::<ListGroupsRequest>(),
    Api::handled::<ApiVersionsRequest>(),
    Api::handled::<CreateTopicsRequest>(),
    Api::handled::<DeleteTopicsRequest>(),
    Api::handled::<DeleteRecordsRequest>(),
    Api::handled::<InitProducerIdRequest>(),
    Api::handled::<OffsetForLeaderEpochRequest>(),
    Api::handled::<AddPartitionsToTxnRequest>(),
    Api::handled::<AddOffsetsToTxnRequest>(),
    Api::handled::<EndTxnRequest>(),
    Api::handled::<WriteTxnMarkersRequest>(),
    Api::handled::<TxnOffsetCommitRequest>(),
    Api::handled::<DescribeConfigsRequest>(),
    Api::handled::<AlterConfigsRequest>(),
    Api::handled::<AlterReplicaLogDirsRequest>(),
    Api::handled::<DescribeLogDirsRequest>(),
    Api::handled::<CreatePartitionsRequest>(),
    Api::handled::<DeleteGroupsRequest>(),
    Api::handled::<ElectLeadersRequest>(),
    Api::handled::<IncrementalAlterConfigsRequest>(),
    Api::handled::<AlterPartitionReassignmentsRequest>(),
    Api::handled::<ListPartitionReassignmentsRequest>(),
    Api::handled::<OffsetDeleteRequest>(),
    Api::handled::<DescribeQuorumRequest>(),
    Api::handled::<UpdateFeaturesRequest>(),
    Api::handled::<DescribeClusterRequest>(),
    Api::handled::<DescribeProducersRequest>(),
    Api::handled::<UnregisterBrokerRequest>(),
    Api::handled::<DescribeTransactionsRequest>(),
    Api::handled::<ListTransactionsRequest>(),
    Api::handled::<ConsumerGroupHeartbeatRequest>(),
    Api::handled::<ConsumerGroupDescribeRequest>(),
    Api::handled::<ListConfigResourcesRequest>(),
    Api::handled::<DescribeTopicPartitionsRequest>(),
    Api::handled::<AddRaftVoterRequest>(),
    Api::handled::<RemoveRaftVoterRequest>(),
];

struct Api {
    key: i16,
    versions: RangeInclusive<i16>,
    serve: Serve,
}

pub type PendingReply<'a> = BoxFuture<'a, Result<Payload, Malformed>>;

#[derive(Clone, Copy)]
pub enum Serve {
    /// By [`produce()`], which does its work and leaves its reply, if it has one, to come later.
    Produce,
    InTurn(for<'a> fn(Call<'a>, Bytes) -> PendingReply<'a>),
}

/// One request's circumstances.
pub struct Call<'a> {
    pub broker: &'a Broker,
    pub client: &'a Client,
    pub head: RequestHead,
}

impl Call<'_> {
    /// Versions from before `since` know a fenced producer by another code.
    fn fencing(&self, since: i16) -> impl Fn(ErrorCode) -> ErrorCode + use<> {
        let is_older = self.head.version < since;
        move |error| {
            if is_older && error == ErrorCode::ProducerFenced { ErrorCode::InvalidProducerEpoch } else { error }
        }
    }

    /// As Java prints an address.
    fn client_host(&self) -> String {
        format!("/{}", self.client.remote.ip())
    }
}

trait Handler: Guarded + Send + 'static {
    fn handle(self, call: &Call<'_>) -> impl Future<Output = Self::Response> + Send;
}

impl Api {
    const fn of<R: Request>(serve: Serve) -> Self {
        Self { key: R::KEY, versions: R::VERSIONS.min..=R::VERSIONS.max, serve }
    }

    const fn handled<R: Handler>() -> Self {
        Self::of::<R>(Serve::InTurn(|call, body| {
            Box::pin(async move {
                let RequestHead { version, correlation_id, .. } = call.head;
                encode_response(&decode_request::<R>(body, version)?.handle(&call).await, version, correlation_id)
            })
        }))
    }
}

pub fn route(head: &RequestHead) -> Result<Serve, Malformed> {
    let RequestHead { api_key, version, .. } = *head;
    match APIS.iter().find(|api| api.key == api_key) {
        Some(api) if api.versions.contains(&version) => Ok(api.serve),
        Some(_) if api_key == ApiVersionsRequest::KEY => Ok(Serve::InTurn(api_versions::refuse_version)),
        _ => Err(Malformed::new(format!("API {api_key} is not served at version {version}"))),
    }
}

/// The key and the versions of each API that is served.
pub fn served_versions() -> impl Iterator<Item = (i16, RangeInclusive<i16>)> {
    APIS.iter().map(|api| (api.key, api.versions.clone()))
}
