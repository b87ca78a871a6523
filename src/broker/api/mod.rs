//! Kafka's APIs, one file for each. The table in `table.rs` drives both request dispatch and the ApiVersions response.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod add_raft_voter;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_share_group_offsets;
mod alter_user_scram_credentials;
mod api_versions;
mod common;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delegation_tokens;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_share_group_offsets;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_share_group_offsets;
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
mod share_acknowledge;
mod share_fetch;
mod share_group_describe;
mod share_group_heartbeat;
mod streams_group_describe;
mod streams_group_heartbeat;
mod streams_group_topology_description_update;
mod sync_group;
mod table;
mod telemetry;
mod txn_offset_commit;
mod unregister_broker;
mod unregister_controller;
mod update_features;
mod write_txn_markers;

use std::sync::Arc;

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_inspection::{ClientMeter, Usage};
use floodmark_wire::guard::Guarded;
use floodmark_wire::{
    ErrorCode, Malformed, RequestHead, TopicId, decode_request, encode_response, for_each_response_error,
};
use futures_util::future::BoxFuture;
use kafka_protocol::protocol::Request;

pub use api_versions::respond_before_authentication;
pub use fetch::FetchSessions;
pub use produce::{RefusedBatches, serve as produce};
use table::versions_served_on;
pub use table::{has_small_response, route, served_versions};

use crate::broker::Broker;
use crate::connection::{ClientInfo, ClientQuotaTracker};
use crate::server::EndpointType;
use crate::service::{MutationQuota, Service};

/// A future that yields an encoded response frame. An error closes the connection.
pub type PendingResponse<'a> = BoxFuture<'a, Result<Payload, Malformed>>;

/// How a connection serves the requests of one API. Any request but Produce first waits until every earlier request on
/// the connection has had its response.
#[derive(Clone, Copy)]
pub enum Dispatch {
    /// Through [`produce()`], which appends at once. The response, if there is one, waits in the connection's pipeline.
    Produce,
    /// Through this function, and only on a broker listener.
    Broker(for<'a> fn(RequestContext<'a>, Bytes) -> PendingResponse<'a>),
    /// Through this function, on any listener.
    Admin(for<'a> fn(AdminContext<'a>, Bytes) -> PendingResponse<'a>),
}

/// Everything that a handler needs besides the request's body.
pub struct RequestContext<'a, B = &'a Broker> {
    pub broker: B,
    pub service: Service<'a>,
    pub client: &'a ClientInfo,
    pub quotas: &'a ClientQuotaTracker,
    pub meter: &'a Arc<ClientMeter>,
    pub header: &'a RequestHead,
}

/// The context of a request that a controller listener serves too, and that therefore has no broker.
pub type AdminContext<'a> = RequestContext<'a, ()>;

impl<'a> AdminContext<'a> {
    pub fn with_broker(self, broker: &'a Broker) -> RequestContext<'a> {
        let Self { service, client, quotas, meter, header, broker: () } = self;
        RequestContext { broker, service, client, quotas, meter, header }
    }

    /// The client's quota on mutations. `refusable_since` is the first version whose response can say that it is
    /// exceeded.
    fn mutation_quota(&self, refusable_since: i16) -> MutationQuota<'a> {
        MutationQuota { tracker: self.quotas, can_refuse: self.header.version >= refusable_since }
    }

    /// Waits until this node's metadata is as new as the controller's.
    async fn catch_up(&self) -> Result<(), Malformed> {
        let caught_up = self.service.server.newest_image(common::timeouts::admin_deadline(0)).await;
        caught_up.map(drop).map_err(|_| Malformed::new("its request cannot be authorized, since no controller answers"))
    }
}

impl<B> RequestContext<'_, B> {
    /// Returns a function that replaces PRODUCER_FENCED with INVALID_PRODUCER_EPOCH if the request's version is older
    /// than `since`, the version that introduced the newer code.
    fn map_fenced_error_before(&self, since: i16) -> impl Fn(ErrorCode) -> ErrorCode + use<B> {
        let is_older = self.header.version < since;
        move |error| {
            if is_older && error == ErrorCode::ProducerFenced { ErrorCode::InvalidProducerEpoch } else { error }
        }
    }

    /// `topic` is the topic of a Produce or Fetch request that the error is about.
    fn record_error_metric(&self, code: i16, topic: Option<TopicId>) {
        self.meter.record_error(topic);
        self.service.server.inspector.request_metrics.record_error(self.header.api_key, code);
    }

    /// Counts the records that a fetch returns from one topic in the metrics.
    fn record_fetched(&self, topic: TopicId, bytes: usize) {
        if bytes > 0 {
            self.service.server.inspector.traffic.record_fetched(topic, bytes);
        }
        let throttled_seconds = self.quotas.throttle_seconds();
        let usage = Usage { requests: 1.0, bytes_out: bytes as f64, throttled_seconds, ..Usage::default() };
        self.meter.record_for_topic(topic, usage);
    }

    /// Encodes a response, and counts its errors in the metrics.
    fn respond<R: Guarded>(
        &self,
        mut response: R::Response,
        set_throttle: SetThrottle<R>,
    ) -> Result<Payload, Malformed> {
        let RequestHead { version, correlation_id, .. } = *self.header;
        set_throttle(&mut response, self.quotas.throttle_ms());
        let frame = encode_response(&response, version, correlation_id)?;
        for_each_response_error::<R>(&frame, version, |code| self.record_error_metric(code, None));
        Ok(frame)
    }

    /// The client's address in Java's format, which is how Kafka reports a group member's host.
    fn client_host(&self) -> String {
        format!("/{}", self.client.remote.ip())
    }
}

/// Turns a decoded request into its response, for an API that needs a broker. Produce and Fetch do without this.
trait Handler: Guarded + Send + 'static {
    fn handle(self, context: &RequestContext<'_>) -> impl Future<Output = Self::Response> + Send;
}

/// Like [`Handler`], for an API that a controller listener serves too.
trait AdminHandler: Guarded + Send + 'static {
    fn handle(self, context: &AdminContext<'_>) -> impl Future<Output = Self::Response> + Send;
}

/// Writes the throttle time, in milliseconds, into a response.
type SetThrottle<R> = fn(&mut <R as Request>::Response, i32);

async fn serve<R: Handler>(
    context: RequestContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    let response = decode_request::<R>(body, context.header.version)?.handle(&context).await;
    context.respond::<R>(response, set_throttle)
}

async fn serve_admin<R: AdminHandler>(
    context: AdminContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    let response = decode_request::<R>(body, context.header.version)?.handle(&context).await;
    context.respond::<R>(response, set_throttle)
}

/// Serves an admin request that only reads. A broker has caught up before it serves anybody. A controller listener is
/// open from the moment that its node starts, so it first catches up now.
async fn serve_query<R: AdminHandler>(
    context: AdminContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    if context.service.server.endpoint_type == EndpointType::Controller {
        context.catch_up().await?;
    }
    serve_admin::<R>(context, body, set_throttle).await
}

/// Serves an admin request whose changes are forwarded to the controller. The request is authorized here, so a broker
/// too first catches up if ACLs apply to the caller.
async fn serve_change<R: AdminHandler>(
    context: AdminContext<'_>,
    body: Bytes,
    set_throttle: SetThrottle<R>,
) -> Result<Payload, Malformed> {
    let server = context.service.server;
    if server.endpoint_type == EndpointType::Controller || !context.client.caller.is_unrestricted(&server.config.access)
    {
        context.catch_up().await?;
    }
    serve_admin::<R>(context, body, set_throttle).await
}
