//! GetTelemetrySubscriptions and PushTelemetry. As in Kafka, neither needs a permission.

use floodmark_config::ClientIdentity;
use floodmark_inspection::telemetry::{ClientKey, PushedSeries, TelemetryRequest};
use floodmark_metadata::MetadataImage;
use floodmark_wire::records::Codec;
use floodmark_wire::{ErrorCode, TopicId, error_code, text};
use kafka_protocol::messages::*;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Handler, RequestContext};

/// The codecs that a client may use, in order of preference.
const CODECS: [Codec; 4] = [Codec::Zstd, Codec::Lz4, Codec::Gzip, Codec::Snappy];
/// How many times `telemetry.max.bytes` a push may have once it is decompressed.
const MAX_EXPANSION: usize = 4;
/// How much of a client id is matched against subscriptions, and shown with its metrics.
const MAX_CLIENT_ID_BYTES: usize = 256;

impl Handler for GetTelemetrySubscriptionsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> GetTelemetrySubscriptionsResponse {
        let broker = context.broker;
        let instance_id = if self.client_instance_id.is_nil() {
            TopicId::random(&broker.host).uuid()
        } else {
            self.client_instance_id
        };
        let identity = client_identity(context, instance_id);
        let image = broker.replicas.image();
        let response = GetTelemetrySubscriptionsResponse::default();
        match broker.inspector.telemetry.lock().subscribe(&describe_request(context, instance_id, &identity, &image)) {
            Ok(subscription) => response
                .with_client_instance_id(instance_id)
                .with_subscription_id(subscription.id)
                .with_accepted_compression_types(CODECS.map(|codec| codec as i8).into())
                .with_push_interval_ms(subscription.push_interval.as_millis() as i32)
                .with_telemetry_max_bytes(broker.config.max_telemetry_bytes as i32)
                .with_delta_temporality(true)
                .with_requested_metrics(subscription.metrics.iter().map(|prefix| text(prefix)).collect()),
            Err(error) => response.with_error_code(error.code()),
        }
    }
}

impl Handler for PushTelemetryRequest {
    async fn handle(self, context: &RequestContext<'_>) -> PushTelemetryResponse {
        PushTelemetryResponse::default().with_error_code(error_code(&push(context, self).await))
    }
}

async fn push(context: &RequestContext<'_>, push: PushTelemetryRequest) -> Result<(), ErrorCode> {
    // Kafka reserves the ids 0 and 1.
    if push.client_instance_id.as_u128() <= 1 {
        return Err(ErrorCode::InvalidRequest);
    }
    let broker = context.broker;
    let telemetry = &broker.inspector.telemetry;
    let identity = client_identity(context, push.client_instance_id);
    let image = broker.replicas.image();
    let request = describe_request(context, push.client_instance_id, &identity, &image);
    let codec = Codec::from_id(push.compression_type.into());
    let subscription = telemetry.lock().admit_push(&request, push.subscription_id, push.terminating, codec.is_ok())?;
    let max_bytes = broker.config.max_telemetry_bytes;
    if push.metrics.len() > max_bytes {
        return Err(ErrorCode::TelemetryTooLarge);
    }
    if push.metrics.is_empty() || subscription.metrics.is_empty() {
        return Ok(());
    }
    let parse = move || {
        PushedSeries::parse(&codec?.decompress(&push.metrics, MAX_EXPANSION * max_bytes)?, &subscription.metrics)
    };
    let series = broker.host.blocking(parse).await.map_err(|_| ErrorCode::InvalidRecord)?;
    telemetry.lock().store(&request.key, series);
    Ok(())
}

fn describe_request<'a>(
    context: &RequestContext<'_>,
    instance_id: Uuid,
    identity: &'a ClientIdentity,
    image: &'a MetadataImage,
) -> TelemetryRequest<'a> {
    let key: ClientKey = (context.client.caller.principal.clone(), instance_id.as_u128());
    TelemetryRequest { key, identity, image, now: Instant::now() }
}

fn client_identity(context: &RequestContext<'_>, instance_id: Uuid) -> ClientIdentity {
    let client_id = context.header.client_id.as_str();
    let software = context.client.software.get();
    let remote = context.client.remote;
    [
        client_id[..client_id.floor_char_boundary(MAX_CLIENT_ID_BYTES)].to_owned(),
        TopicId::from(instance_id).to_string(),
        software.map_or("unknown", |software| &software.name).to_owned(),
        software.map_or("unknown", |software| &software.version).to_owned(),
        remote.ip().to_string(),
        remote.port().to_string(),
    ]
}
