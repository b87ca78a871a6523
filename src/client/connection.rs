//! One connection to one broker.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use floodmark_host::{Address, Host, SocketWriter};
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ApiError, ErrorCode, FrameReader, decode_response, encode_request};
use kafka_protocol::messages::ApiVersionsRequest;

use crate::{ClientError, Result, check};

const MAX_RESPONSE_BYTES: usize = 512 << 20;

pub struct Connection {
    address: Address,
    client_id: String,
    frames: FrameReader,
    writer: Box<dyn SocketWriter>,
    versions: BTreeMap<i16, RangeInclusive<i16>>,
    last_correlation_id: i32,
}

impl Connection {
    /// Connects, and asks which versions the broker serves.
    pub async fn open(host: &Host, address: &Address, client_id: &str) -> Result<Self> {
        let socket = host.network.connect(address).await.map_err(|error| unreachable(address, error))?;
        let mut connection = Self {
            address: address.clone(),
            client_id: client_id.to_owned(),
            frames: FrameReader::new(socket.reader, MAX_RESPONSE_BYTES),
            writer: socket.writer,
            versions: BTreeMap::new(),
            last_correlation_id: 0,
        };
        let served = connection.call(&ApiVersionsRequest::default(), 0).await?;
        check(served.error_code)?;
        connection.versions =
            served.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        Ok(connection)
    }

    /// The newest of `wanted` that the broker serves.
    pub fn version<R: Guarded>(&self, wanted: RangeInclusive<i16>) -> Result<i16> {
        let served = self.versions.get(&R::KEY);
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
        self.writer.send(frame).await.map_err(|error| unreachable(&self.address, error))?;
        Ok(self.last_correlation_id)
    }

    /// Reads the next reply, which must be the one to `correlation_id`.
    pub async fn receive<R: Guarded>(&mut self, version: i16, correlation_id: i32) -> Result<R::Response> {
        let frame = self.frames.next().await.map_err(|error| unreachable(&self.address, error))?;
        Ok(decode_response::<R>(frame, version, correlation_id)?)
    }
}

pub(crate) fn unreachable(address: &Address, cause: impl ToString) -> ClientError {
    ClientError::Unreachable { address: address.clone(), cause: cause.to_string() }
}
