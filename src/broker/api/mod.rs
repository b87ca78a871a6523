//! Kafka's APIs, one file for each. The table [`APIS`] drives both request dispatch and the ApiVersions response.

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
mod common;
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
mod sync_group;
mod txn_offset_commit;
mod unregister_broker;
mod update_features;
mod write_txn_markers;

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_inspection::ClientMeter;
use floodmark_wire::guard::Guarded;
use floodmark_wire::{
    ErrorCode, Malformed, RequestHead, TopicId, decode_request, encode_response, for_each_response_error,
};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

pub use api_versions::respond_before_authentication;
pub use common::admin::run_concurrently;
pub use fetch::FetchSessions;
pub use produce::{RefusedBatches, serve as produce};

use crate::broker::Broker;
use crate::connection::{ClientInfo, ClientQuotaTracker};
use crate::fault_hooks::InjectedError;

/// Builds the entry of [`APIS`] for a request type that implements [`Handler`].
///
/// Add `unthrottled` if the response has no throttle time field, or `serve_admin` if the request is forwarded to the
/// controller.
macro_rules! api {
    ($request:ty) => {
        api!($request, serve_request)
    };
    ($request:ty, unthrottled) => {
        Api::of::<$request>(Dispatch::Sequential(|context, body| {
            Box::pin(serve_request::<$request>(context, body, |_, _| {}))
        }))
    };
    ($request:ty, $serve:ident) => {
        Api::of::<$request>(Dispatch::Sequential(|context, body| {
            Box::pin($serve::<$request>(context, body, |response, ms| response.throttle_time_ms = ms))
        }))
    };
}

/// Every API that the broker serves. Each is served at every version that `kafka-protocol` can encode and decode.
const APIS: &[Api] = &[
    Api::of::<ProduceRequest>(Dispatch::Produce),
    Api::of::<FetchRequest>(Dispatch::Sequential(fetch::serve)),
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
    api!(CreateTopicsRequest, serve_admin),
    api!(DeleteTopicsRequest, serve_admin),
    api!(DeleteRecordsRequest),
    api!(InitProducerIdRequest),
    api!(OffsetForLeaderEpochRequest),
    api!(AddPartitionsToTxnRequest),
    api!(AddOffsetsToTxnRequest),
    api!(EndTxnRequest),
    api!(WriteTxnMarkersRequest, unthrottled),
    api!(TxnOffsetCommitRequest),
    api!(DescribeAclsRequest),
    api!(CreateAclsRequest, serve_admin),
    api!(DeleteAclsRequest, serve_admin),
    api!(DescribeConfigsRequest),
    api!(AlterConfigsRequest, serve_admin),
    api!(AlterReplicaLogDirsRequest),
    api!(DescribeLogDirsRequest),
    api!(SaslAuthenticateRequest, unthrottled),
    api!(CreatePartitionsRequest, serve_admin),
    api!(DeleteGroupsRequest),
    api!(ElectLeadersRequest, serve_admin),
    api!(IncrementalAlterConfigsRequest, serve_admin),
    api!(AlterPartitionReassignmentsRequest, serve_admin),
    api!(ListPartitionReassignmentsRequest),
    api!(OffsetDeleteRequest),
    api!(DescribeClientQuotasRequest),
    api!(AlterClientQuotasRequest, serve_admin),
    api!(DescribeUserScramCredentialsRequest),
    api!(AlterUserScramCredentialsRequest, serve_admin),
    api!(DescribeQuorumRequest, unthrottled),
    api!(UpdateFeaturesRequest, serve_admin),
    api!(DescribeClusterRequest),
    api!(DescribeProducersRequest),
    api!(UnregisterBrokerRequest, serve_admin),
    api!(DescribeTransactionsRequest),
    api!(ListTransactionsRequest),
    api!(ConsumerGroupHeartbeatRequest),
    api!(ConsumerGroupDescribeRequest),
    api!(ListConfigResourcesRequest),
    api!(DescribeTopicPartitionsRequest),
    api!(AddRaftVoterRequest, serve_admin),
    api!(RemoveRaftVoterRequest, serve_admin),
];

/// One row of [`APIS`].
struct Api {
    key: i16,
    versions: RangeInclusive<i16>,
    dispatch: Dispatch,
}

/// A future that yields an encoded response frame. An error closes the connection.
pub type PendingResponse<'a> = BoxFuture<'a, Result<Payload, Malformed>>;

/// How a connection serves the requests of one API.
#[derive(Clone, Copy)]
pub enum Dispatch {
    /// Through [`produce()`], which appends at once. The response, if there is one, waits in the connection's pipeline.
    Produce,
    /// Through this function, after every earlier request on the connection has had its response.
    Sequential(for<'a> fn(RequestContext<'a>, Bytes) -> PendingResponse<'a>),
}

/// Everything that a handler needs besides the request's body.
pub struct RequestContext<'a> {
    pub broker: &'a Broker,
    pub client: &'a ClientInfo,
    pub quotas: &'a ClientQuotaTracker,
    pub meter: &'a Arc<ClientMeter>,
    pub header: RequestHead,
    /// Always `None` outside a test cluster.
    pub injected_error: Option<&'a InjectedError>,
}

impl RequestContext<'_> {
    /// Returns a function that replaces PRODUCER_FENCED with INVALID_PRODUCER_EPOCH if the request's version is older
    /// than `since`, the version that introduced the newer code.
    fn map_fenced_error_before(&self, since: i16) -> impl Fn(ErrorCode) -> ErrorCode + use<> {
        let is_older = self.header.version < since;
        move |error| {
            if is_older && error == ErrorCode::ProducerFenced { ErrorCode::InvalidProducerEpoch } else { error }
        }
    }

    /// `topic` is the topic of a Produce or Fetch request that the error is about.
    fn record_error_metric(&self, code: i16, topic: Option<TopicId>) {
        self.meter.record_error(topic);
        self.broker.inspector.request_metrics.record_error(self.header.api_key, code);
    }

    /// The client's address in Java's format, which is how Kafka reports a group member's host.
    fn client_host(&self) -> String {
        format!("/{}", self.client.remote.ip())
    }
}

/// Turns a decoded request into its response. Every API except Produce and Fetch implements this.
trait Handler: Guarded + Send + 'static {
    fn handle(self, context: &RequestContext<'_>) -> impl Future<Output = Self::Response> + Send;
}

impl Api {
    const fn of<R: Request>(dispatch: Dispatch) -> Self {
        Self { key: R::KEY, versions: R::VERSIONS.min..=R::VERSIONS.max, dispatch }
    }
}

/// Writes the throttle time, in milliseconds, into a response.
type SetThrottle<R> = fn(&mut <R as Request>::Response, i32);

/// Decodes a request, runs its handler, encodes the response, and counts the response's errors in the metrics.
async fn serve_request<R: Handler>(
    context: RequestContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    let RequestHead { version, correlation_id, .. } = context.header;
    let mut response = decode_request::<R>(body, version)?.handle(&context).await;
    set_throttle(&mut response, context.quotas.throttle_ms());
    let frame = encode_response(&response, version, correlation_id)?;
    for_each_response_error::<R>(&frame, version, |code| context.record_error_metric(code, None));
    Ok(frame)
}

/// Serves a request that is forwarded to the controller. The controller does not know the caller, so the request is
/// authorized here. This broker first catches up, so that its ACLs are as new as the controller's.
async fn serve_admin<R: Handler>(
    context: RequestContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    if !context.client.caller.is_unrestricted(&context.broker.config.access) {
        let cannot_authorize = |_| Malformed::new("its request cannot be authorized, since no controller answers");
        context.broker.newest_image(common::timeouts::admin_deadline(0)).await.map_err(cannot_authorize)?;
    }
    serve_request::<R>(context, body, set_throttle).await
}

/// Finds how to serve a request. An unknown API or version is an error, which closes the connection.
pub fn route(header: &RequestHead) -> Result<Dispatch, Malformed> {
    let RequestHead { api_key, version, .. } = *header;
    match APIS.iter().find(|api| api.key == api_key) {
        Some(api) if api.versions.contains(&version) => Ok(api.dispatch),
        Some(_) if api_key == ApiVersionsRequest::KEY => {
            Ok(Dispatch::Sequential(api_versions::serve_unsupported_version))
        }
        _ => Err(Malformed::new(format!("API {api_key} is not served at version {version}"))),
    }
}

/// Whether this API's response is about the size of its request, however large the cluster is. A small request of such
/// an API is served even while the memory for responses is exhausted.
pub fn has_small_response(header: &RequestHead) -> bool {
    use ApiKey::*;
    let group_apis = [FindCoordinator, Heartbeat, LeaveGroup, OffsetCommit, ConsumerGroupHeartbeat];
    let transaction_apis = [InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn, TxnOffsetCommit, EndTxn];
    group_apis.into_iter().chain(transaction_apis).chain([ApiVersions]).any(|key| key as i16 == header.api_key)
}

/// The key and the versions of each API that is served.
pub fn served_versions() -> impl Iterator<Item = (i16, RangeInclusive<i16>)> {
    APIS.iter().map(|api| (api.key, api.versions.clone()))
}
