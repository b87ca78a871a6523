//! Kafka's APIs, a file each. Dispatch and the ApiVersions reply both come from [`APIS`].

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod add_raft_voter;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_user_scram_credentials;
mod api_versions;
mod authorize;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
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
mod remove_raft_voter;
mod sasl;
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
use floodmark_wire::{ErrorCode, Malformed, RequestHead, decode_request, encode_response, for_each_response_error};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

pub use api_versions::respond_before_authentication;
pub use fetch::FetchSessions;
pub use produce::{RefusedBatches, serve as produce};
pub use shared::run_concurrently;

use crate::broker::Broker;
use crate::connection::{ClientInfo, ClientQuotaTracker};

/// An API with a [`Handler`].
macro_rules! api {
    ($request:ty) => {
        api!($request, answer)
    };
    ($request:ty, unthrottled) => {
        Api::of::<$request>(Serve::InTurn(|call, body| Box::pin(answer::<$request>(call, body, |_, _| {}))))
    };
    ($request:ty, $answer:ident) => {
        Api::of::<$request>(Serve::InTurn(|call, body| {
            Box::pin($answer::<$request>(call, body, |response, ms| response.throttle_time_ms = ms))
        }))
    };
}

/// Each is served at every version that `kafka-protocol` can code.
const APIS: &[Api] = &[
    Api::of::<ProduceRequest>(Serve::Produce),
    Api::of::<FetchRequest>(Serve::InTurn(fetch::serve)),
    api!(ListOffsetsRequest),
    api!(MetadataRequest),
    api!(OffsetCommitRequest),
    api!(OffsetFetchRequest),
    api!(FindCoordinatorRequest),
    api!(JoinGroupRequest),
    api!(HeartbeatRequest),
    api!(LeaveGroupRequest),
    api!(SyncGroupRequest),
    api!(DescribeGroupsRequest),
    api!(ListGroupsRequest),
    api!(SaslHandshakeRequest, unthrottled),
    api!(ApiVersionsRequest),
    api!(CreateTopicsRequest, administer),
    api!(DeleteTopicsRequest, administer),
    api!(DeleteRecordsRequest),
    api!(InitProducerIdRequest),
    api!(OffsetForLeaderEpochRequest),
    api!(AddPartitionsToTxnRequest),
    api!(AddOffsetsToTxnRequest),
    api!(EndTxnRequest),
    api!(WriteTxnMarkersRequest, unthrottled),
    api!(TxnOffsetCommitRequest),
    api!(DescribeAclsRequest),
    api!(CreateAclsRequest, administer),
    api!(DeleteAclsRequest, administer),
    api!(DescribeConfigsRequest),
    api!(AlterConfigsRequest, administer),
    api!(AlterReplicaLogDirsRequest),
    api!(DescribeLogDirsRequest),
    api!(SaslAuthenticateRequest, unthrottled),
    api!(CreatePartitionsRequest, administer),
    api!(DeleteGroupsRequest),
    api!(ElectLeadersRequest, administer),
    api!(IncrementalAlterConfigsRequest, administer),
    api!(AlterPartitionReassignmentsRequest, administer),
    api!(ListPartitionReassignmentsRequest),
    api!(OffsetDeleteRequest),
    api!(DescribeClientQuotasRequest),
    api!(AlterClientQuotasRequest, administer),
    api!(DescribeUserScramCredentialsRequest),
    api!(AlterUserScramCredentialsRequest, administer),
    api!(DescribeQuorumRequest, unthrottled),
    api!(UpdateFeaturesRequest, administer),
    api!(DescribeClusterRequest),
    api!(DescribeProducersRequest),
    api!(UnregisterBrokerRequest, administer),
    api!(DescribeTransactionsRequest),
    api!(ListTransactionsRequest),
    api!(ConsumerGroupHeartbeatRequest),
    api!(ConsumerGroupDescribeRequest),
    api!(ListConfigResourcesRequest),
    api!(DescribeTopicPartitionsRequest),
    api!(AddRaftVoterRequest, administer),
    api!(RemoveRaftVoterRequest, administer),
];

struct Api {
    key: i16,
    versions: RangeInclusive<i16>,
    serve: Serve,
}

pub type PendingResponse<'a> = BoxFuture<'a, Result<Payload, Malformed>>;

#[derive(Clone, Copy)]
pub enum Serve {
    /// By [`produce()`], which does its work and leaves its reply, if it has one, to come later.
    Produce,
    InTurn(for<'a> fn(RequestContext<'a>, Bytes) -> PendingResponse<'a>),
}

/// One request's circumstances.
pub struct RequestContext<'a> {
    pub broker: &'a Broker,
    pub client: &'a ClientInfo,
    pub quotas: &'a ClientQuotaTracker,
    pub header: RequestHead,
}

impl RequestContext<'_> {
    /// Versions from before `since` know a fenced producer by another code.
    fn map_fenced_error_before(&self, since: i16) -> impl Fn(ErrorCode) -> ErrorCode + use<> {
        let is_older = self.header.version < since;
        move |error| {
            if is_older && error == ErrorCode::ProducerFenced { ErrorCode::InvalidProducerEpoch } else { error }
        }
    }

    fn record_error_metric(&self, code: i16) {
        self.broker.inspector.request_metrics.record_error(self.header.api_key, code);
    }

    /// As Java prints an address.
    fn client_host(&self) -> String {
        format!("/{}", self.client.remote.ip())
    }
}

trait Handler: Guarded + Send + 'static {
    fn handle(self, call: &RequestContext<'_>) -> impl Future<Output = Self::Response> + Send;
}

impl Api {
    const fn of<R: Request>(serve: Serve) -> Self {
        Self { key: R::KEY, versions: R::VERSIONS.min..=R::VERSIONS.max, serve }
    }
}

type SetThrottle<R> = fn(&mut <R as Request>::Response, i32);

async fn answer<R: Handler>(
    call: RequestContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    let RequestHead { version, correlation_id, .. } = call.header;
    let mut response = decode_request::<R>(body, version)?.handle(&call).await;
    set_throttle(&mut response, call.quotas.throttle_ms());
    let reply = encode_response(&response, version, correlation_id)?;
    for_each_response_error::<R>(&reply, version, |code| call.record_error_metric(code));
    Ok(reply)
}

/// For what is forwarded to the controller. It is judged here, for its own caller, by ACLs as new as the controller's.
async fn administer<R: Handler>(
    call: RequestContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    if !call.client.caller.is_unrestricted(&call.broker.config.access) {
        let unknown = |_| Malformed::new("its request cannot be authorized, since no controller answers");
        call.broker.newest_image(shared::admin_deadline(0)).await.map_err(unknown)?;
    }
    answer::<R>(call, body, set_throttle).await
}

pub fn route(head: &RequestHead) -> Result<Serve, Malformed> {
    let RequestHead { api_key, version, .. } = *head;
    match APIS.iter().find(|api| api.key == api_key) {
        Some(api) if api.versions.contains(&version) => Ok(api.serve),
        Some(_) if api_key == ApiVersionsRequest::KEY => Ok(Serve::InTurn(api_versions::serve_unsupported_version)),
        _ => Err(Malformed::new(format!("API {api_key} is not served at version {version}"))),
    }
}

/// Whether a reply is about as long as its request, whatever the cluster holds.
pub fn has_small_response(head: &RequestHead) -> bool {
    use ApiKey::*;
    let of_groups = [FindCoordinator, Heartbeat, LeaveGroup, OffsetCommit, ConsumerGroupHeartbeat];
    let of_transactions = [InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn, TxnOffsetCommit, EndTxn];
    of_groups.into_iter().chain(of_transactions).chain([ApiVersions]).any(|key| key as i16 == head.api_key)
}

/// The key and the versions of each API that is served.
pub fn served_versions() -> impl Iterator<Item = (i16, RangeInclusive<i16>)> {
    APIS.iter().map(|api| (api.key, api.versions.clone()))
}
