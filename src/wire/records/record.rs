//! The records inside a batch.

use bytes::Bytes;

use super::BatchHeader;
use crate::{Cursor, Malformed, Offset};

#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub(super) offset_delta: i32,
    /// Without the length that it begins with.
    pub(super) size: usize,
    /// All of it, as it lies in the batch.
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

    /// A field of one of these records, as a buffer that can outlive the reader without a copy.
    pub fn share_field(&self, field: &[u8]) -> Bytes {
        self.bytes.slice_ref(field)
    }

    /// Every record, checked as it is read. An error is the last item.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, Malformed>> {
        let mut cursor = Cursor(&self.bytes);
        std::iter::from_fn(move || {
            (cursor.remaining() > 0).then(|| Record::read(&self.header, &mut cursor).inspect_err(|_| cursor.0 = &[]))
        })
    }
}

impl<'a> Record<'a> {
    #[inline]
    fn read(batch: &BatchHeader, records: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let start = records.0;
        let mut cursor = Cursor(read_field(records)?.unwrap_or_default());
        let (size, encoded) = (cursor.remaining(), &start[..start.len() - records.remaining()]);
        let (_attributes, timestamp_delta, offset_delta) = (cursor.i8()?, cursor.varlong()?, cursor.varint()?);
        let (key, value) = (read_field(&mut cursor)?, read_field(&mut cursor)?);
        let header_count = u32::try_from(cursor.varint()?).map_err(|_| Malformed::new("a header count is negative"))?;
        let headers = cursor.clone();
        for _ in 0..header_count {
            header(&mut cursor)?;
        }
        cursor.finish()?;
        let timestamp = match batch.has_log_append_time() {
            true => batch.max_timestamp,
            false => batch.base_timestamp.wrapping_add(timestamp_delta),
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
        std::iter::from_fn(move || header(&mut cursor).ok())
    }
}

#[inline]
fn read_field<'a>(cursor: &mut Cursor<'a>) -> Result<Option<&'a [u8]>, Malformed> {
    let len = cursor.varint()?;
    cursor.nullable(len.into())
}

fn header<'a>(cursor: &mut Cursor<'a>) -> Result<(&'a [u8], Option<&'a [u8]>), Malformed> {
    Ok((read_field(cursor)?.ok_or(Malformed::new("a header has a null name"))?, read_field(cursor)?))
}
