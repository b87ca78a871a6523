//! One connection to one broker.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use floodmark_host::{Address, Host, SocketWriter};
use floodmark_security::{ConnectError, OutboundConnection, SecureConnector};
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ApiError, ErrorCode, FrameError, FrameReader, decode_response, encode_request};
use kafka_protocol::messages::ApiVersionsRequest;
use tokio::time::Instant;

use crate::{ClientError, Result, check_error_code};

const MAX_RESPONSE_BYTES: usize = 512 << 20;

pub struct BrokerConnection {
    address: Address,
    client_id: String,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    supported_versions: BTreeMap<i16, RangeInclusive<i16>>,
    last_correlation_id: i32,
    /// Half way to the end of its login.
    reusable_until: Option<Instant>,
}

impl BrokerConnection {
    /// In plain text, with no login.
    pub async fn connect_plaintext(host: &Host, address: &Address, client_id: &str) -> Result<Self> {
        Self::connect(host, &SecureConnector::default(), address, client_id).await
    }

    /// Connects, and asks which versions the broker serves.
    pub async fn connect(host: &Host, dialer: &SecureConnector, address: &Address, client_id: &str) -> Result<Self> {
        let OutboundConnection { mut frames, writer, session_lifetime: lifetime } =
            dialer.connect(host, address).await.map_err(|error| match error {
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
            reusable_until: lifetime.map(|lifetime| Instant::now() + lifetime / 2),
        };
        let served = connection.call(&ApiVersionsRequest::default(), 0).await?;
        check_error_code(served.error_code)?;
        connection.supported_versions =
            served.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        Ok(connection)
    }

    /// Whether its login has long enough to run for another request.
    pub(crate) fn is_reusable(&self) -> bool {
        self.reusable_until.is_none_or(|then| Instant::now() < then)
    }

    /// The newest of `wanted` that the broker serves.
    pub fn pick_version<R: Guarded>(&self, wanted: RangeInclusive<i16>) -> Result<i16> {
        let served = self.supported_versions.get(&R::KEY);
        wanted.clone().rev().find(|version| served.is_some_and(|served| served.contains(version))).ok_or_else(|| {
            let problem = format!("{} does not serve API {} at any of the versions {wanted:?}", self.address, R::KEY);
            ApiError::new(ErrorCode::UnsupportedVersion, problem).into()
        })
    }

    pub async fn call<R: Guarded>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        let correlation_id = self.send(request, version).await?;
        self.receive::<R>(version, correlation_id).await
    }

    /// Sends a request without waiting for its reply, and returns its correlation id.
    pub async fn send<R: Guarded>(&mut self, request: &R, version: i16) -> Result<i32> {
        self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
        let frame = encode_request(request, version, self.last_correlation_id, &self.client_id)?;
        self.writer.send(frame).await.map_err(|error| unreachable_error(&self.address, error))?;
        Ok(self.last_correlation_id)
    }

    /// Reads the next reply, which must be the one to `correlation_id`.
    pub async fn receive<R: Guarded>(&mut self, version: i16, correlation_id: i32) -> Result<R::Response> {
        let frame = self.frames.next().await.map_err(|error| match error {
            // A listener that wants a login still answers ApiVersions.
            FrameError::Closed if correlation_id <= 2 => unreachable_error(
                &self.address,
                "it closed the connection at once; it may be full, or expect TLS or a login",
            ),
            error => unreachable_error(&self.address, error),
        })?;
        Ok(decode_response::<R>(frame, version, correlation_id)?)
    }
}

pub(crate) fn unreachable_error(address: &Address, cause: impl ToString) -> ClientError {
    ClientError::Unreachable { address: address.clone(), cause: cause.to_string() }
}
