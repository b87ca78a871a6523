//! A bare Kafka connection to one node, with no retries.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use crate::Node;
use crate::run::Run;

const TIMEOUT: Duration = Duration::from_millis(2500);
const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// A connection to one node, which is opened on demand and closed after any error.
pub struct NodeSocket {
    address: SocketAddr,
    stream: Option<TcpStream>,
}

impl NodeSocket {
    pub fn to(run: &Run, node: Node) -> Self {
        Self { address: run.cluster.address(node), stream: None }
    }

    /// Connects if necessary, and returns whether there is a connection. Probes check this first, since a request that
    /// cannot even be sent is not worth a line of history.
    pub fn try_connect(&mut self) -> bool {
        self.stream = self.take_connection().ok();
        self.stream.is_some()
    }

    /// Sends `request` and waits for the response. After an error, the node may still have carried out the request.
    pub fn call<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let mut stream = self.take_connection()?;
        let mut body = BytesMut::new();
        header.with_client_id(Some(protocol_string("probe"))).encode(&mut body, R::header_version(version))?;
        request.encode(&mut body, version)?;
        let mut frame = (body.len() as u32).to_be_bytes().to_vec();
        frame.put(body);
        stream.write_all(&frame)?;

        let mut size = [0; 4];
        stream.read_exact(&mut size)?;
        let size = u32::from_be_bytes(size) as usize;
        ensure!(size <= MAX_RESPONSE_BYTES, "a response claims to have {size} bytes");
        let mut response_bytes = vec![0; size];
        stream.read_exact(&mut response_bytes)?;
        let mut response_bytes = Bytes::from(response_bytes);
        ResponseHeader::decode(&mut response_bytes, R::Response::header_version(version))?;
        let response = R::Response::decode(&mut response_bytes, version)?;
        self.stream = Some(stream);
        Ok(response)
    }

    /// Takes the open stream, or connects. [`Self::call`] puts the stream back only after a complete exchange, so a
    /// late response is never mistaken for the next one.
    fn take_connection(&mut self) -> Result<TcpStream> {
        if let Some(stream) = self.stream.take() {
            return Ok(stream);
        }
        let stream = TcpStream::connect_timeout(&self.address, Duration::from_millis(500))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }
}

/// Converts `text` to any of the string types of `kafka-protocol`.
pub fn protocol_string<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}
