//! A record as a page shows it, with its long fields clipped.

use bytes::Bytes;
use floodmark_wire::Offset;
use floodmark_wire::records::Record;
use serde::{Deserialize, Serialize};

use super::TransactionState;

/// A longer key or value is clipped to this size. All the headers of a record share the same again.
const MAX_FIELD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct RecordView {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<RecordField>,
    pub value: Option<RecordField>,
    pub headers: Vec<(RecordField, Option<RecordField>)>,
    /// How many headers the record has, which may be more than `headers` holds.
    pub header_count: usize,
    pub transaction: TransactionState,
}

/// A key, a value, or the name or value of a header.
#[derive(Serialize, Deserialize)]
pub struct RecordField {
    /// The start of the field, which is all of it unless it is long.
    pub head: Bytes,
    /// The length of the whole field.
    pub len: usize,
}

impl RecordView {
    pub(super) fn new(record: &Record<'_>, transaction: TransactionState) -> Self {
        let mut headers = Vec::new();
        let mut bytes_left = MAX_FIELD_BYTES;
        for (name, value) in record.headers().take(MAX_HEADERS) {
            if name.len() > bytes_left && !headers.is_empty() {
                break;
            }
            let name = RecordField::clip(name, bytes_left);
            bytes_left -= name.head.len();
            let value = value.map(|value| RecordField::clip(value, bytes_left));
            bytes_left -= value.as_ref().map_or(0, |value| value.head.len());
            headers.push((name, value));
        }
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(|key| RecordField::clip(key, MAX_FIELD_BYTES)),
            value: record.value.map(|value| RecordField::clip(value, MAX_FIELD_BYTES)),
            headers,
            header_count: record.headers().count(),
            transaction,
        }
    }
}

impl RecordField {
    /// Text is not cut in the middle of a character.
    fn clip(bytes: &[u8], max_bytes: usize) -> Self {
        let mut head = &bytes[..bytes.len().min(max_bytes)];
        if let Err(error) = str::from_utf8(head)
            && error.error_len().is_none()
            && head.len() < bytes.len()
        {
            head = &head[..error.valid_up_to()];
        }
        Self { head: Bytes::copy_from_slice(head), len: bytes.len() }
    }
}
