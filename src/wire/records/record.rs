//! The records inside a batch.

use bytes::Bytes;

use super::BatchHeader;
use crate::{Cursor, Malformed, Offset};

/// One record, borrowing its fields from a [`RecordReader`].
#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub(super) offset_delta: i32,
    /// The record's size in bytes, not counting its length prefix.
    pub(super) size: usize,
    /// The record's bytes as they are in the uncompressed batch, including the length prefix.
    pub(super) encoded: &'a [u8],
    headers: Cursor<'a>,
}

/// The uncompressed records of one batch.
pub struct RecordReader {
    header: BatchHeader,
    pub(super) bytes: Bytes,
}

impl RecordReader {
    pub(super) fn new(header: BatchHeader, bytes: Bytes) -> Self {
        Self { header, bytes }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Turns a key, value or header of one of these records into a buffer that can outlive the reader, without copying.
    pub fn share_field(&self, field: &[u8]) -> Bytes {
        self.bytes.slice_ref(field)
    }

    /// Iterates over the records, parsing each as it is reached. The iteration ends after an error.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, Malformed>> {
        let mut cursor = Cursor(&self.bytes);
        std::iter::from_fn(move || {
            if cursor.remaining() == 0 {
                return None;
            }
            let record = Record::read(&self.header, &mut cursor);
            if record.is_err() {
                cursor.0 = &[];
            }
            Some(record)
        })
    }
}

impl<'a> Record<'a> {
    #[inline]
    fn read(batch: &BatchHeader, records: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let start = records.0;
        let mut cursor = Cursor(read_field(records)?.unwrap_or_default());
        let size = cursor.remaining();
        let encoded = &start[..start.len() - records.remaining()];
        let _attributes = cursor.i8()?;
        let timestamp_delta = cursor.varlong()?;
        let offset_delta = cursor.varint()?;
        let key = read_field(&mut cursor)?;
        let value = read_field(&mut cursor)?;
        let header_count = u32::try_from(cursor.varint()?).map_err(|_| Malformed::new("a header count is negative"))?;
        let headers = cursor.clone();
        for _ in 0..header_count {
            read_header(&mut cursor)?;
        }
        cursor.finish()?;
        let timestamp = if batch.has_log_append_time() {
            batch.max_timestamp
        } else {
            batch.base_timestamp.wrapping_add(timestamp_delta)
        };
        Ok(Self {
            offset: batch.base_offset + offset_delta.into(),
            timestamp,
            key,
            value,
            offset_delta,
            size,
            encoded,
            headers,
        })
    }

    /// Each header's name and value, in order.
    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut cursor = self.headers.clone();
        // The headers were checked when the record was read, so an error here only marks their end.
        std::iter::from_fn(move || read_header(&mut cursor).ok())
    }
}

/// Reads a varint length and then that many bytes. A length of -1 means null.
#[inline]
fn read_field<'a>(cursor: &mut Cursor<'a>) -> Result<Option<&'a [u8]>, Malformed> {
    let len = cursor.varint()?;
    cursor.nullable(len.into())
}

/// Reads the name and value of one record header.
fn read_header<'a>(cursor: &mut Cursor<'a>) -> Result<(&'a [u8], Option<&'a [u8]>), Malformed> {
    let name = read_field(cursor)?.ok_or(Malformed::new("a header has a null name"))?;
    let value = read_field(cursor)?;
    Ok((name, value))
}
