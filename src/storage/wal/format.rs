//! The bytes of a write-ahead log's files. `docs/formats.md` describes them too.
//!
//! A file is a series of frames, followed by zeros. Each frame holds the entries of one commit, and is flushed before
//! the next is written. So only the last frame can be torn, and a bad frame with a valid one after it is damage.

use bytes::BufMut;
use floodmark_wire::records::{Batch, checksum};
use floodmark_wire::{Cursor, Malformed, Offset, PartitionId, TopicId};

use crate::LogName;

pub(super) const FRAME_HEADER_BYTES: usize = 20;
const WRITE_TAG: i8 = 1;
const VOID_TAG: i8 = 2;

/// Where a write went in a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentPosition {
    /// The base offset of the segment.
    pub segment: Offset,
    /// The position in the segment's `.log` file.
    pub position: u64,
}

/// One entry of a frame.
pub(super) enum Entry<'a> {
    /// Batches that were appended to a log, which then ended at `end_offset`.
    Write { id: PartitionId, topic: &'a str, at: SegmentPosition, end_offset: Offset, bytes: &'a [u8] },
    /// The log's earlier writes to the segments that begin before `before_segment` must not be replayed.
    Void { id: PartitionId, before_segment: Offset },
}

/// A frame's header, once its own checksum has been verified.
#[derive(Clone, Copy)]
pub(super) struct FrameHeader {
    pub content_bytes: usize,
    /// One more than that of the previous frame, which may be in the previous file.
    pub sequence: u64,
    content_checksum: u32,
}

impl FrameHeader {
    /// Encodes the header of a frame that will be at `position` in its file.
    pub fn encode(content: &[u8], sequence: u64, position: u64) -> [u8; FRAME_HEADER_BYTES] {
        let mut header = [0; FRAME_HEADER_BYTES];
        let mut fields = &mut header[..];
        fields.put_u32(content.len() as u32);
        fields.put_u64(sequence);
        fields.put_u32(checksum(content));
        let sum = header_checksum(&header, position);
        header[FRAME_HEADER_BYTES - 4..].copy_from_slice(&sum.to_be_bytes());
        header
    }

    /// Returns the header at `position` of `file`, if there is a valid one whose frame lies within the file.
    pub fn parse(file: &[u8], position: usize) -> Option<Self> {
        let (header, rest) = file.get(position..)?.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let mut cursor = Cursor(header);
        let content_bytes = u32::from_be_bytes(cursor.array().ok()?) as usize;
        if content_bytes == 0 || content_bytes > rest.len() {
            return None;
        }
        let sequence = u64::from_be_bytes(cursor.array().ok()?);
        let content_checksum = u32::from_be_bytes(cursor.array().ok()?);
        let is_valid = u32::from_be_bytes(cursor.array().ok()?) == header_checksum(header, position as u64);
        is_valid.then_some(Self { content_bytes, sequence, content_checksum })
    }

    /// Returns the entries of this header's frame, unless `content` is damaged.
    pub fn parse_content(self, content: &[u8]) -> Option<Vec<Entry<'_>>> {
        if checksum(content) != self.content_checksum {
            return None;
        }
        let mut cursor = Cursor(content);
        let mut entries = Vec::new();
        while cursor.remaining() > 0 {
            entries.push(parse_entry(&mut cursor).ok()?);
        }
        Some(entries)
    }
}

/// Covers the frame's position too, so that a copy of a frame inside a record is not mistaken for a frame.
fn header_checksum(header: &[u8; FRAME_HEADER_BYTES], position: u64) -> u32 {
    let mut covered = [0; FRAME_HEADER_BYTES + 4];
    let mut fields = &mut covered[..];
    fields.put_slice(&header[..FRAME_HEADER_BYTES - 4]);
    fields.put_u64(position);
    checksum(&covered)
}

pub(super) fn encode_write(out: &mut Vec<u8>, name: &LogName, at: SegmentPosition, batches: &[Batch]) {
    let end_offset = batches.last().map_or(at.segment, |last| last.header().end_offset());
    let size = batches.iter().map(|batch| batch.header().size).sum();
    encode_write_header(out, name, at, end_offset, size);
    for part in batches.iter().flat_map(Batch::parts) {
        out.put_slice(part);
    }
}

/// Encodes all of a write but its `size` bytes of batches.
pub(super) fn encode_write_header(
    out: &mut Vec<u8>,
    name: &LogName,
    at: SegmentPosition,
    end_offset: Offset,
    size: usize,
) {
    encode_tag_and_id(out, WRITE_TAG, name.id);
    out.put_i16(name.topic.len() as i16);
    out.put_slice(name.topic.as_bytes());
    out.put_i64(at.segment.0);
    out.put_u64(at.position);
    out.put_i64(end_offset.0);
    out.put_i32(size as i32);
}

pub(super) fn encode_void(out: &mut Vec<u8>, id: PartitionId, before_segment: Offset) {
    encode_tag_and_id(out, VOID_TAG, id);
    out.put_i64(before_segment.0);
}

fn encode_tag_and_id(out: &mut Vec<u8>, tag: i8, id: PartitionId) {
    out.put_i8(tag);
    out.put_u128(id.topic.0);
    out.put_i32(id.index);
}

fn parse_entry<'a>(cursor: &mut Cursor<'a>) -> Result<Entry<'a>, Malformed> {
    let tag = cursor.i8()?;
    let topic_id = TopicId(u128::from_be_bytes(cursor.array()?));
    let id = PartitionId::new(topic_id, cursor.i32()?);
    if tag == VOID_TAG {
        return Ok(Entry::Void { id, before_segment: Offset(cursor.i64()?) });
    }
    let topic = cursor.string()?;
    let segment = Offset(cursor.i64()?);
    let position = u64::from_be_bytes(cursor.array()?);
    let end_offset = Offset(cursor.i64()?);
    let bytes = cursor.bytes()?;
    // The topic's name becomes part of a path.
    let is_valid_name = topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let are_valid_numbers = id.index >= 0 && segment >= Offset(0) && position <= u32::MAX.into();
    if tag != WRITE_TAG || !is_valid_name || !(1..=249).contains(&topic.len()) || !are_valid_numbers {
        return Err(Malformed::new("an entry of the write-ahead log is invalid"));
    }
    Ok(Entry::Write { id, topic, at: SegmentPosition { segment, position }, end_offset, bytes })
}
