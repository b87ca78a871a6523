//! Encoding and decoding Kafka requests and responses with their headers. Every message passes the [`guard`] before it
//! is decoded.

use bytes::{Buf, BufMut, Bytes};
use floodmark_host::Payload;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};

use crate::guard::{self, Guarded};
use crate::{Cursor, FrameWriter, Malformed, PutExt};

/// The part of a request's header that is the same for every API and version.
#[derive(Clone, Debug)]
pub struct RequestHead {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: StrBytes,
}

impl RequestHead {
    /// Parses the head, and removes it from the front of `frame`.
    pub fn take(frame: &mut Bytes) -> Result<Self, Malformed> {
        let mut cursor = Cursor(frame);
        let api_key = cursor.i16()?;
        let version = cursor.i16()?;
        let correlation_id = cursor.i32()?;
        let client_id = frame.slice_ref(cursor.string()?.as_bytes());
        let client_id = StrBytes::from_utf8(client_id).map_err(Malformed::from_error)?;
        frame.advance(frame.len() - cursor.remaining());
        Ok(Self { api_key, version, correlation_id, client_id })
    }
}

/// Decodes what follows the [`RequestHead`]. Strings and records in the result are slices of `rest`.
pub fn decode_request<R: Guarded>(mut rest: Bytes, version: i16) -> Result<R, Malformed> {
    if R::is_flexible(version) {
        skip_header_tags(&mut rest)?;
    }
    guard::check_request::<R>(&rest, version)?;
    R::decode(&mut rest, version).map_err(Malformed::from_error)
}

/// Encodes a response as a whole frame, with its size prefix and header.
pub fn encode_response<R>(response: &R, version: i16, correlation_id: i32) -> Result<Payload, Malformed>
where
    R: Encodable + HeaderVersion,
{
    let mut frame = FrameWriter::default();
    frame.fields.put_i32(correlation_id);
    if R::header_version(version) >= 1 {
        // The header has no tagged fields.
        frame.fields.put_u8(0);
    }
    response.encode(&mut frame.fields, version).map_err(Malformed::from_error)?;
    Ok(frame.finish())
}

/// Calls `on_error_code` with each non-zero error code in a frame built by [`encode_response`].
pub fn for_each_response_error<R: Guarded>(frame: &Payload, version: i16, on_error_code: impl FnMut(i16)) {
    // The size prefix, the correlation id, and in flexible versions the count of tagged fields.
    let header_bytes = 2 * size_of::<i32>() + usize::from(R::Response::header_version(version) >= 1);
    if let Ok(frame) = frame.to_bytes() {
        // The frame was encoded by this process, so it is well formed.
        let _ = guard::find_errors::<R>(&frame[header_bytes..], version, on_error_code);
    }
}

/// Encodes a request as a whole frame, with its size prefix and header.
pub fn encode_request<R: Guarded>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Result<Payload, Malformed> {
    let mut frame = FrameWriter::default();
    frame.fields.put_i16(R::KEY);
    frame.fields.put_i16(version);
    frame.fields.put_i32(correlation_id);
    frame.fields.put_string(client_id);
    if R::is_flexible(version) {
        // The header has no tagged fields.
        frame.fields.put_u8(0);
    }
    request.encode(&mut frame.fields, version).map_err(Malformed::from_error)?;
    Ok(frame.finish())
}

/// Decodes a frame as the response to the request with `correlation_id`.
pub fn decode_response<R: Guarded>(
    mut frame: Bytes,
    version: i16,
    correlation_id: i32,
) -> Result<R::Response, Malformed> {
    let echoed = Cursor(&frame).i32()?;
    if echoed != correlation_id {
        return Err(Malformed::new(format!(
            "the response to request {correlation_id} has the correlation id {echoed}"
        )));
    }
    frame.advance(4);
    if R::Response::header_version(version) >= 1 {
        skip_header_tags(&mut frame)?;
    }
    guard::check_response::<R>(&frame, version)?;
    R::Response::decode(&mut frame, version).map_err(Malformed::from_error)
}

fn skip_header_tags(frame: &mut Bytes) -> Result<(), Malformed> {
    let mut cursor = Cursor(frame);
    for _ in 0..cursor.unsigned_varint()? {
        let _tag = cursor.unsigned_varint()?;
        let len = cursor.unsigned_varint()?;
        cursor.take(len as usize)?;
    }
    frame.advance(frame.len() - cursor.remaining());
    Ok(())
}

/// Copies `value` into any of `kafka-protocol`'s string types.
pub fn text<T: From<StrBytes>>(value: &str) -> T {
    StrBytes::from_string(value.to_owned()).into()
}
