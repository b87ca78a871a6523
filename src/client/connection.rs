//! One connection to one broker: version negotiation, and sending requests and reading their responses.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use floodmark_host::{Address, Host, SocketWriter};
use floodmark_security::{ConnectError, OutboundConnection, SecureConnector};
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ApiError, ErrorCode, FrameError, FrameReader, decode_response, encode_request};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use tokio::time::Instant;

use crate::{ClientError, Result, check_error_code};

const MAX_RESPONSE_BYTES: usize = 512 << 20;

/// An open, authenticated connection to a broker.
pub struct BrokerConnection {
    address: Address,
    client_id: String,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    /// The versions that the broker supports, by API key.
    supported_versions: BTreeMap<i16, RangeInclusive<i16>>,
    last_correlation_id: i32,
    /// Halfway through the SASL session's lifetime, if it has one. The client does not reauthenticate, so it opens a
    /// new connection after this time.
    reusable_until: Option<Instant>,
}

impl BrokerConnection {
    /// Connects without TLS or SASL.
    pub async fn connect_plaintext(host: &Host, address: &Address, client_id: &str) -> Result<Self> {
        Self::connect(host, &SecureConnector::default(), address, client_id).await
    }

    /// Connects, and asks the broker which API versions it supports.
    pub async fn connect(host: &Host, connector: &SecureConnector, address: &Address, client_id: &str) -> Result<Self> {
        let OutboundConnection { mut frames, writer, session_lifetime } =
            connector.connect(host, address).await.map_err(|error| match error {
                ConnectError::Refused(cause) => ClientError::HandshakeFailed { address: address.clone(), cause },
                error => unreachable_error(address, error),
            })?;
        frames.set_max_frame_bytes(MAX_RESPONSE_BYTES);
        let mut connection = Self {
            address: address.clone(),
            client_id: client_id.to_owned(),
            frames,
            writer,
            supported_versions: BTreeMap::new(),
            last_correlation_id: 0,
            reusable_until: session_lifetime.map(|lifetime| Instant::now() + lifetime / 2),
        };
        let response = connection.call(&ApiVersionsRequest::default(), 0).await?;
        check_error_code(response.error_code)?;
        connection.supported_versions =
            response.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        Ok(connection)
    }

    /// Whether the SASL session has enough time left for another request.
    pub(crate) fn is_reusable(&self) -> bool {
        self.reusable_until.is_none_or(|deadline| Instant::now() < deadline)
    }

    /// Returns the newest version in `wanted` that the broker supports for the request type `R`.
    pub fn pick_version<R: Guarded>(&self, wanted: RangeInclusive<i16>) -> Result<i16> {
        let supported = self.supported_versions.get(&R::KEY);
        let is_supported = |version: &i16| supported.is_some_and(|supported| supported.contains(version));
        wanted.clone().rev().find(is_supported).ok_or_else(|| {
            let problem = if self.supported_versions.contains_key(&(ApiKey::Metadata as i16)) {
                format!("{} does not serve API {} at any of the versions {wanted:?}", self.address, R::KEY)
            } else {
                format!("{} is a controller's listener; give the address of a broker's", self.address)
            };
            ApiError::new(ErrorCode::UnsupportedVersion, problem).into()
        })
    }

    /// Sends a request and waits for its response, with no timeout.
    pub async fn call<R: Guarded>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        let correlation_id = self.send(request, version).await?;
        self.receive::<R>(version, correlation_id).await
    }

    /// Sends a request without waiting for its response, and returns its correlation id.
    pub async fn send<R: Guarded>(&mut self, request: &R, version: i16) -> Result<i32> {
        self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
        let frame = encode_request(request, version, self.last_correlation_id, &self.client_id)?;
        self.writer.send(frame).await.map_err(|error| unreachable_error(&self.address, error))?;
        Ok(self.last_correlation_id)
    }

    /// Reads the next response, which must have `correlation_id`.
    pub async fn receive<R: Guarded>(&mut self, version: i16, correlation_id: i32) -> Result<R::Response> {
        let frame = self.frames.next().await.map_err(|error| match error {
            // A listener that requires SASL still responds to ApiVersions (request 1), and closes the connection only
            // at request 2.
            FrameError::Closed if correlation_id <= 2 => unreachable_error(
                &self.address,
                "it closed the connection at once; it may be full, or expect TLS or a login, or be a drained broker",
            ),
            FrameError::BadSize { .. } if correlation_id == 1 => unreachable_error(
                &self.address,
                "its response is not in Kafka's protocol; it may be an HTTP port, or expect TLS",
            ),
            error => unreachable_error(&self.address, error),
        })?;
        Ok(decode_response::<R>(frame, version, correlation_id)?)
    }
}

pub(crate) fn unreachable_error(address: &Address, cause: impl ToString) -> ClientError {
    ClientError::Unreachable { address: address.clone(), cause: cause.to_string() }
}
