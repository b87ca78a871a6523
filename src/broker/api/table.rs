//! The table of the APIs that a node serves, with their versions.
//!
//! Every range is written out, so that a newer `kafka-protocol` advertises nothing that no handler knows of.

use std::ops::RangeInclusive;

use floodmark_wire::{Malformed, RequestHead};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::{Dispatch, api_versions, fetch, serve, serve_admin, serve_change, serve_query};
use crate::server::EndpointType;

/// Builds one row of [`APIS`], from the request's type, its versions and the function that serves it. Add `unthrottled`
/// if the response has no throttle time field.
macro_rules! api {
    ($request:ty, $versions:expr, $serve:ident) => {
        api!($request, $versions, $serve, |response, ms| response.throttle_time_ms = ms)
    };
    ($request:ty, $versions:expr, $serve:ident, unthrottled) => {
        api!($request, $versions, $serve, |_, _| {})
    };
    ($request:ty, $versions:expr, serve, $set_throttle:expr) => {
        Api {
            key: <$request>::KEY,
            versions: $versions,
            dispatch: Dispatch::Broker(|context, body| Box::pin(serve::<$request>(context, body, $set_throttle))),
        }
    };
    ($request:ty, $versions:expr, $serve:ident, $set_throttle:expr) => {
        Api {
            key: <$request>::KEY,
            versions: $versions,
            dispatch: Dispatch::Admin(|context, body| Box::pin($serve::<$request>(context, body, $set_throttle))),
        }
    };
}

/// Every API, in order of key. A broker listener serves them all. A controller listener serves those with
/// [`Dispatch::Admin`], which are all but Produce, Fetch and the rows with a plain `serve`.
const APIS: &[Api] = &[
    Api { key: ProduceRequest::KEY, versions: 3..=13, dispatch: Dispatch::Produce },
    Api { key: FetchRequest::KEY, versions: 4..=18, dispatch: Dispatch::Broker(fetch::serve) },
    api!(ListOffsetsRequest, 1..=11, serve),
    api!(MetadataRequest, 0..=13, serve),
    api!(OffsetCommitRequest, 2..=10, serve),
    api!(OffsetFetchRequest, 1..=10, serve),
    api!(FindCoordinatorRequest, 0..=6, serve),
    api!(JoinGroupRequest, 0..=9, serve),
    api!(HeartbeatRequest, 0..=4, serve),
    api!(LeaveGroupRequest, 0..=5, serve),
    api!(SyncGroupRequest, 0..=5, serve),
    api!(DescribeGroupsRequest, 0..=6, serve),
    api!(ListGroupsRequest, 0..=5, serve),
    api!(SaslHandshakeRequest, 0..=1, serve_admin, unthrottled),
    api!(ApiVersionsRequest, api_versions::VERSIONS, serve_admin),
    api!(CreateTopicsRequest, 2..=7, serve_change),
    api!(DeleteTopicsRequest, 1..=6, serve_change),
    api!(DeleteRecordsRequest, 0..=2, serve),
    api!(InitProducerIdRequest, 0..=5, serve),
    api!(OffsetForLeaderEpochRequest, 2..=4, serve),
    api!(AddPartitionsToTxnRequest, 0..=5, serve),
    api!(AddOffsetsToTxnRequest, 0..=4, serve),
    api!(EndTxnRequest, 0..=5, serve),
    api!(WriteTxnMarkersRequest, 1..=2, serve, unthrottled),
    api!(TxnOffsetCommitRequest, 0..=6, serve),
    api!(DescribeAclsRequest, 1..=3, serve_query),
    api!(CreateAclsRequest, 1..=3, serve_change),
    api!(DeleteAclsRequest, 1..=3, serve_change),
    api!(DescribeConfigsRequest, 1..=4, serve_query),
    api!(AlterConfigsRequest, 0..=2, serve_change),
    api!(AlterReplicaLogDirsRequest, 1..=2, serve),
    api!(DescribeLogDirsRequest, 1..=5, serve),
    api!(SaslAuthenticateRequest, 0..=2, serve_admin, unthrottled),
    api!(CreatePartitionsRequest, 0..=3, serve_change),
    api!(CreateDelegationTokenRequest, 1..=3, serve_change),
    api!(RenewDelegationTokenRequest, 1..=2, serve_change),
    api!(ExpireDelegationTokenRequest, 1..=2, serve_change),
    api!(DescribeDelegationTokenRequest, 1..=3, serve_query),
    api!(DeleteGroupsRequest, 0..=3, serve),
    api!(ElectLeadersRequest, 0..=2, serve_change),
    api!(IncrementalAlterConfigsRequest, 0..=1, serve_change),
    api!(AlterPartitionReassignmentsRequest, 0..=1, serve_change),
    api!(ListPartitionReassignmentsRequest, 0..=0, serve_query),
    api!(OffsetDeleteRequest, 0..=0, serve),
    api!(DescribeClientQuotasRequest, 0..=1, serve),
    api!(AlterClientQuotasRequest, 0..=1, serve_change),
    api!(DescribeUserScramCredentialsRequest, 0..=0, serve_query),
    api!(AlterUserScramCredentialsRequest, 0..=0, serve_change),
    api!(DescribeQuorumRequest, 0..=2, serve_query, unthrottled),
    api!(UpdateFeaturesRequest, 0..=2, serve_change),
    api!(DescribeClusterRequest, 0..=2, serve_query),
    api!(DescribeProducersRequest, 0..=0, serve),
    api!(UnregisterBrokerRequest, 0..=0, serve_change),
    api!(DescribeTransactionsRequest, 0..=0, serve),
    api!(ListTransactionsRequest, 0..=2, serve),
    api!(ConsumerGroupHeartbeatRequest, 0..=1, serve),
    api!(ConsumerGroupDescribeRequest, 0..=1, serve),
    api!(GetTelemetrySubscriptionsRequest, 0..=0, serve),
    api!(PushTelemetryRequest, 0..=0, serve),
    api!(ListConfigResourcesRequest, 0..=1, serve),
    api!(DescribeTopicPartitionsRequest, 0..=0, serve),
    api!(ShareGroupHeartbeatRequest, 1..=1, serve),
    api!(ShareGroupDescribeRequest, 1..=1, serve),
    api!(ShareFetchRequest, 1..=2, serve),
    api!(ShareAcknowledgeRequest, 1..=2, serve),
    api!(AddRaftVoterRequest, 0..=1, serve_change),
    api!(RemoveRaftVoterRequest, 0..=0, serve_change),
    api!(StreamsGroupHeartbeatRequest, 0..=1, serve),
    api!(StreamsGroupDescribeRequest, 0..=1, serve),
    api!(DescribeShareGroupOffsetsRequest, 0..=1, serve),
    api!(AlterShareGroupOffsetsRequest, 0..=0, serve),
    api!(DeleteShareGroupOffsetsRequest, 0..=0, serve),
    api!(StreamsGroupTopologyDescriptionUpdateRequest, 0..=0, serve),
    api!(UnregisterControllerRequest, 0..=0, serve_change),
];

/// One row of [`APIS`].
struct Api {
    key: i16,
    versions: RangeInclusive<i16>,
    dispatch: Dispatch,
}

/// Finds how to serve a request. An unknown API or version is an error, which closes the connection.
pub fn route(header: &RequestHead) -> Result<Dispatch, Malformed> {
    let RequestHead { api_key, version, .. } = *header;
    match APIS.iter().find(|api| api.key == api_key) {
        Some(api) if api.versions.contains(&version) => Ok(api.dispatch),
        Some(_) if api_key == ApiVersionsRequest::KEY => Ok(Dispatch::Admin(api_versions::serve_unsupported_version)),
        _ => Err(Malformed::new(format!("API {api_key} is not served at version {version}"))),
    }
}

/// Whether this API's response is about the size of its request, however large the cluster is. A small request of such
/// an API is served even while the memory for responses is exhausted.
pub fn has_small_response(header: &RequestHead) -> bool {
    use ApiKey::*;
    let group_apis = [FindCoordinator, Heartbeat, LeaveGroup, OffsetCommit, ConsumerGroupHeartbeat];
    let transaction_apis = [InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn, TxnOffsetCommit, EndTxn];
    let other_apis = [ApiVersions, ShareGroupHeartbeat, ShareAcknowledge];
    group_apis.into_iter().chain(transaction_apis).chain(other_apis).any(|key| key as i16 == header.api_key)
}

/// The key and the versions of each API that a broker serves.
pub fn served_versions() -> impl Iterator<Item = (i16, RangeInclusive<i16>)> {
    versions_served_on(EndpointType::Broker)
}

pub fn versions_served_on(endpoint_type: EndpointType) -> impl Iterator<Item = (i16, RangeInclusive<i16>)> {
    let is_served =
        move |api: &&Api| endpoint_type == EndpointType::Broker || matches!(api.dispatch, Dispatch::Admin(_));
    APIS.iter().filter(is_served).map(|api| (api.key, api.versions.clone()))
}
