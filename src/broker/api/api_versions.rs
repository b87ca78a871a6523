//! ApiVersions. From v3 the client gives the name and version of its software.

use std::sync::OnceLock;

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_inspection::ClientSoftware;
use floodmark_wire::{ErrorCode, FormatLevel, Malformed, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::{Message, Request};

use super::{Handler, PendingResponse, RequestContext, served_versions};
use crate::broker::Broker;

/// Kafka's features, each with the only level that Floodmark supports. `metadata.version` 27 stands for Kafka 4.1,
/// whose API versions this broker serves.
pub const FIXED_FEATURES: [(&str, i16); 4] = [
    ("eligible.leader.replicas.version", 1),
    ("group.version", 1),
    ("metadata.version", 27),
    ("transaction.version", 2),
];

impl Handler for ApiVersionsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ApiVersionsResponse {
        if let Some(software) = valid_software(&self) {
            context.meter.set_software(software);
        }
        build_response(context.broker, &self, context.header.version)
    }
}

/// Serves a request that arrives before SASL authentication. Only ApiVersions is allowed then. The first
/// software that the client names is stored in `software`.
pub fn respond_before_authentication(
    broker: &Broker,
    mut frame: Bytes,
    software: &OnceLock<ClientSoftware>,
) -> Result<Payload, Malformed> {
    let RequestHead { api_key, version, correlation_id, .. } = RequestHead::take(&mut frame)?;
    if api_key != ApiVersionsRequest::KEY {
        return Err(Malformed::new(format!("it sent a request with API key {api_key} before it had logged in")));
    } else if !(0..=ApiVersionsRequest::VERSIONS.max).contains(&version) {
        return unsupported_version_response(correlation_id);
    }
    let request = decode_request(frame, version)?;
    if let Some(named) = valid_software(&request) {
        software.get_or_init(|| named);
    }
    encode_response(&build_response(broker, &request, version), version, correlation_id)
}

fn build_response(broker: &Broker, request: &ApiVersionsRequest, version: i16) -> ApiVersionsResponse {
    if version >= 3 && valid_software(request).is_none() {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    let image = broker.replicas.image();
    let newest_format = broker.peers.format_levels().newest;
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
        .with_api_keys(advertised_versions().collect())
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(image.version as i64)
}

/// Serves a client that opens with a newer ApiVersions version than this broker knows. The response uses v0, which
/// every client can read, and the client retries with a version that it lists.
pub fn serve_unsupported_version(context: RequestContext<'_>, _: Bytes) -> PendingResponse<'_> {
    Box::pin(std::future::ready(unsupported_version_response(context.header.correlation_id)))
}

fn unsupported_version_response(correlation_id: i32) -> Result<Payload, Malformed> {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.code())
        .with_api_keys(advertised_versions().filter(|api| api.api_key == ApiVersionsRequest::KEY).collect());
    encode_response(&response, 0, correlation_id)
}

fn advertised_versions() -> impl Iterator<Item = ApiVersion> {
    served_versions().map(|(key, versions)| {
        // Older librdkafka stops compressing unless Produce v0 is listed, so Kafka lists it too (KAFKA-18659).
        let oldest = if key == ProduceRequest::KEY { 0 } else { *versions.start() };
        ApiVersion::default().with_api_key(key).with_min_version(oldest).with_max_version(*versions.end())
    })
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
