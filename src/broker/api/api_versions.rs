//! ApiVersions. From v3 the client gives the name and version of its software. In v5 it may name the cluster and
//! the node that it expects, and so find out that an address now belongs to another.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_inspection::ClientSoftware;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ErrorCode, FormatLevel, Malformed, NodeId, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::Request;

use super::{AdminContext, AdminHandler, PendingResponse, versions_served_on};
use crate::server::{EndpointType, Server};
use crate::service::FIXED_FEATURES;

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const NO_EXPECTED_NODE: i32 = -1;

impl AdminHandler for ApiVersionsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> ApiVersionsResponse {
        if let Some(software) = valid_software(&self) {
            context.client.software.get_or_init(|| software.clone());
            context.meter.set_software(software);
        }
        build_response(context.service.server, &self, context.header.version)
    }
}

/// Serves a request that arrives before SASL authentication. Only ApiVersions is allowed then. The first
/// software that the client names is stored in `software`.
pub fn respond_before_authentication(
    server: &Server,
    mut frame: Bytes,
    software: &OnceLock<ClientSoftware>,
) -> Result<Payload, Malformed> {
    let RequestHead { api_key, version, correlation_id, .. } = RequestHead::take(&mut frame)?;
    if api_key != ApiVersionsRequest::KEY {
        return Err(Malformed::new(format!("it sent a request with API key {api_key} before it had logged in")));
    } else if !VERSIONS.contains(&version) {
        return unsupported_version_response(correlation_id);
    }
    let request = decode_request(frame, version)?;
    if let Some(named) = valid_software(&request) {
        software.get_or_init(|| named);
    }
    encode_response(&build_response(server, &request, version), version, correlation_id)
}

fn build_response(server: &Server, request: &ApiVersionsRequest, version: i16) -> ApiVersionsResponse {
    let image = server.image();
    if let Err(error) = check_request(request, version, server.id, &image) {
        return ApiVersionsResponse::default().with_error_code(error.code());
    }
    let newest_format = server.peers.format_levels().newest;
    let fixed = FIXED_FEATURES.into_iter().map(|(name, level)| (name, level..=level, level));
    let features = fixed.chain([(FormatLevel::FEATURE, 1..=newest_format.0, image.format_level.0)]);
    let supported = features.clone().map(|(name, levels, _)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_min_version(*levels.start())
            .with_max_version(*levels.end())
    });
    let finalized = features.map(|(name, _, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    ApiVersionsResponse::default()
        .with_api_keys(advertised_versions(server.endpoint_type).collect())
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(image.version as i64)
}

/// Serves a client that opens with a newer ApiVersions version than this node knows. The response uses v0, which
/// every client can read, and the client retries with a version that it lists.
pub fn serve_unsupported_version(context: AdminContext<'_>, _: Bytes) -> PendingResponse<'_> {
    Box::pin(std::future::ready(unsupported_version_response(context.header.correlation_id)))
}

fn unsupported_version_response(correlation_id: i32) -> Result<Payload, Malformed> {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.code())
        .with_api_keys(vec![api_version(ApiVersionsRequest::KEY, VERSIONS)]);
    encode_response(&response, 0, correlation_id)
}

fn advertised_versions(endpoint_type: EndpointType) -> impl Iterator<Item = ApiVersion> {
    versions_served_on(endpoint_type).map(|(key, versions)| {
        // Older librdkafka stops compressing unless Produce v0 is listed, so Kafka lists it too (KAFKA-18659).
        let oldest = if key == ProduceRequest::KEY { 0 } else { *versions.start() };
        api_version(key, oldest..=*versions.end())
    })
}

fn api_version(key: i16, versions: RangeInclusive<i16>) -> ApiVersion {
    ApiVersion::default().with_api_key(key).with_min_version(*versions.start()).with_max_version(*versions.end())
}

fn check_request(
    request: &ApiVersionsRequest,
    version: i16,
    own_id: NodeId,
    image: &MetadataImage,
) -> Result<(), ErrorCode> {
    if version >= 3 && valid_software(request).is_none() {
        return Err(ErrorCode::InvalidRequest);
    }
    match (request.cluster_id.as_deref(), request.node_id) {
        (None, NO_EXPECTED_NODE) => Ok(()),
        (None, _) | (_, NO_EXPECTED_NODE) => Err(ErrorCode::InvalidRequest),
        (cluster, node) if cluster == image.cluster_name().as_deref() && node == own_id.0 => Ok(()),
        _ => Err(ErrorCode::RebootstrapRequired),
    }
}

fn valid_software(request: &ApiVersionsRequest) -> Option<ClientSoftware> {
    let ApiVersionsRequest { client_software_name: name, client_software_version: version, .. } = request;
    let is_valid = is_valid_software_name(name) && is_valid_software_name(version);
    is_valid.then(|| ClientSoftware::new(name, version))
}

/// Kafka's rule for a software name or version: letters, digits, `-` and `.`, with a letter or digit at each end.
fn is_valid_software_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    !text.is_empty() && text.chars().all(is_allowed) && text.trim_matches(['-', '.']) == text
}
