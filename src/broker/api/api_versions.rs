//! ApiVersions. From v3 the client names its software.

use bytes::Bytes;
use floodmark_wire::{ErrorCode, encode_response};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::Request;

use super::{Call, Handler, PendingReply, served_versions};

impl Handler for ApiVersionsRequest {
    async fn handle(self, call: &Call<'_>) -> ApiVersionsResponse {
        if call.head.version >= 3 && !(is_plain(&self.client_software_name) && is_plain(&self.client_software_version))
        {
            return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
        }
        ApiVersionsResponse::default().with_api_keys(advertised().collect())
    }
}

/// A client newer than us opens with a version that we lack. It is answered in the oldest layout, and asks again.
pub fn refuse_version(call: Call<'_>, _: Bytes) -> PendingReply<'_> {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.code())
        .with_api_keys(advertised().filter(|api| api.api_key == ApiVersionsRequest::KEY).collect());
    Box::pin(std::future::ready(encode_response(&response, 0, call.head.correlation_id)))
}

fn advertised() -> impl Iterator<Item = ApiVersion> {
    served_versions().map(|(key, versions)| {
        // Older librdkafka stops compressing unless Produce v0 is listed, so Kafka lists it too (KAFKA-18659).
        let oldest = if key == ProduceRequest::KEY { 0 } else { *versions.start() };
        ApiVersion::default().with_api_key(key).with_min_version(oldest).with_max_version(*versions.end())
    })
}

fn is_plain(text: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    !text.is_empty() && text.chars().all(is_inner) && text.trim_matches(['-', '.']) == text
}
