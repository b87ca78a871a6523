//! ApiVersions. From v3 the client names its software.

use bytes::Bytes;
use floodmark_host::Payload;
use floodmark_wire::{ErrorCode, FormatLevel, Malformed, RequestHead, decode_request, encode_response};
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::{Message, Request};

use super::{Handler, PendingResponse, RequestContext, served_versions};
use crate::broker::Broker;

/// Each has one level, for good. `metadata.version` 27 stands for Kafka 4.1, whose versions these are.
pub const FIXED_FEATURES: [(&str, i16); 4] = [
    ("eligible.leader.replicas.version", 1),
    ("group.version", 1),
    ("metadata.version", 27),
    ("transaction.version", 2),
];

impl Handler for ApiVersionsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> ApiVersionsResponse {
        build_response(call.broker, &self, call.header.version)
    }
}

/// It is the one request that needs no login.
pub fn respond_before_authentication(broker: &Broker, mut frame: Bytes) -> Result<Payload, Malformed> {
    let RequestHead { api_key, version, correlation_id, .. } = RequestHead::take(&mut frame)?;
    if api_key != ApiVersionsRequest::KEY {
        return Err(Malformed::new(format!("it sent a request with API key {api_key} before it had logged in")));
    } else if !(0..=ApiVersionsRequest::VERSIONS.max).contains(&version) {
        return unsupported_version_response(correlation_id);
    }
    encode_response(&build_response(broker, &decode_request(frame, version)?, version), version, correlation_id)
}

fn build_response(broker: &Broker, request: &ApiVersionsRequest, version: i16) -> ApiVersionsResponse {
    if version >= 3
        && !(is_valid_software_name(&request.client_software_name)
            && is_valid_software_name(&request.client_software_version))
    {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    let (image, newest) = (broker.replicas.image(), broker.peers.format_levels().newest);
    let fixed = FIXED_FEATURES.into_iter().map(|(name, level)| (name, level..=level, level));
    let features = fixed.chain([(FormatLevel::FEATURE, 1..=newest.0, image.format_level.0)]);
    let supported = features.clone().map(|(name, known, _)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_min_version(*known.start())
            .with_max_version(*known.end())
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

/// A client newer than us opens with a version that we lack. It is answered in the oldest layout, and asks again.
pub fn serve_unsupported_version(call: RequestContext<'_>, _: Bytes) -> PendingResponse<'_> {
    Box::pin(std::future::ready(unsupported_version_response(call.header.correlation_id)))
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

fn is_valid_software_name(text: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    !text.is_empty() && text.chars().all(is_inner) && text.trim_matches(['-', '.']) == text
}
