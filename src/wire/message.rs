//! Requests and responses with their headers. Every decode passes the guard first.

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
    /// Takes the head off the front of `frame`.
    pub fn take(frame: &mut Bytes) -> Result<Self, Malformed> {
        let mut cursor = Cursor(frame);
        let (api_key, version, correlation_id) = (cursor.i16()?, cursor.i16()?, cursor.i32()?);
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

pub fn encode_response<R>(response: &R, version: i16, correlation_id: i32) -> Result<Payload, Malformed>
where
    R: Encodable + HeaderVersion,
{
    let mut frame = FrameWriter::default();
    frame.fields.put_i32(correlation_id);
    if R::header_version(version) >= 1 {
        frame.fields.put_u8(0);
    }
    response.encode(&mut frame.fields, version).map_err(Malformed::from_error)?;
    Ok(frame.finish())
}

/// Tells `note` of each error in what [`encode_response`] has made.
pub fn for_each_response_error<R: Guarded>(frame: &Payload, version: i16, note: impl FnMut(i16)) {
    let header_bytes = 2 * size_of::<i32>() + usize::from(R::Response::header_version(version) >= 1);
    if let Ok(frame) = frame.to_bytes() {
        let _ = guard::find_errors::<R>(&frame[header_bytes..], version, note);
    }
}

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
        frame.fields.put_u8(0);
    }
    request.encode(&mut frame.fields, version).map_err(Malformed::from_error)?;
    Ok(frame.finish())
}

/// Decodes a whole frame as the answer to the request with `correlation_id`.
pub fn decode_response<R: Guarded>(
    mut frame: Bytes,
    version: i16,
    correlation_id: i32,
) -> Result<R::Response, Malformed> {
    let echoed = Cursor(&frame).i32()?;
    if echoed != correlation_id {
        return Err(Malformed::new(format!("the answer to request {correlation_id} is marked {echoed}")));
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
        let (_tag, len) = (cursor.unsigned_varint()?, cursor.unsigned_varint()?);
        cursor.take(len as usize)?;
    }
    frame.advance(frame.len() - cursor.remaining());
    Ok(())
}

/// A copy of `value` as any of the protocol's string types.
pub fn text<T: From<StrBytes>>(value: &str) -> T {
    StrBytes::from_string(value.to_owned()).into()
}
