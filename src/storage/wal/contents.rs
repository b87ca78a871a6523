//! Reads a write-ahead log's files, and works out which writes they still stand for.

use std::collections::BTreeMap;

use floodmark_wire::{Offset, PartitionId};

use super::format::{Entry, FRAME_HEADER_BYTES, FrameHeader, SegmentPosition, encode_write_header};
use crate::LogName;

/// A log's name, and its writes in the order in which they were made.
pub type LogWrites = (LogName, Vec<WalWrite>);

/// The writes in a write-ahead log that no later entry has voided.
#[derive(Default)]
pub struct WalContents {
    pub logs: BTreeMap<PartitionId, LogWrites>,
    /// Whether any frame that had been flushed is missing or unreadable.
    pub is_damaged: bool,
    last_sequence: Option<u64>,
}

/// Consecutive appends to one segment.
pub struct WalWrite {
    pub at: SegmentPosition,
    pub bytes: Vec<u8>,
    /// The log end offset after the last of them.
    pub end_offset: Offset,
}

impl WalContents {
    /// Adds the frames of one file. Files must be added oldest first. Returns the position of the file's last frame.
    pub fn add_file(&mut self, file: &[u8]) -> usize {
        let mut last_frame = 0;
        let mut position = 0;
        let mut follows_bad_frame = false;
        while let Some(header) = FrameHeader::parse(file, position) {
            self.is_damaged |= follows_bad_frame;
            last_frame = position;
            let content = &file[position + FRAME_HEADER_BYTES..][..header.content_bytes];
            position += FRAME_HEADER_BYTES + content.len();
            let Some(entries) = header.parse_content(content) else {
                follows_bad_frame = true;
                continue;
            };
            self.is_damaged |= self.last_sequence.is_some_and(|last| last.wrapping_add(1) != header.sequence);
            self.last_sequence = Some(header.sequence);
            for entry in entries {
                self.add_entry(entry);
            }
        }
        // A frame that only this search finds is not replayed. It could be a forgery, inside a record of a torn frame.
        let used_bytes = file.len() - count_trailing_zeros(file);
        self.is_damaged |= (position + 1..used_bytes).any(|later| FrameHeader::parse(file, later).is_some());
        last_frame
    }

    fn add_entry(&mut self, entry: Entry<'_>) {
        match entry {
            Entry::Write { id, topic, at, end_offset, bytes } => {
                let (_, writes) =
                    self.logs.entry(id).or_insert_with(|| (LogName { id, topic: topic.into() }, Vec::new()));
                match writes.last_mut().filter(|last| last.end() == at) {
                    Some(last) => {
                        last.bytes.extend_from_slice(bytes);
                        last.end_offset = end_offset;
                    }
                    None => writes.push(WalWrite { at, bytes: bytes.to_vec(), end_offset }),
                }
            }
            Entry::Void { id, before_segment } => {
                if let Some((_, writes)) = self.logs.get_mut(&id) {
                    writes.retain(|write| write.at.segment >= before_segment);
                }
            }
        }
    }
}

/// Encodes a file that stands for the writes of `logs`, with a frame for each log.
pub(crate) fn encode_file(logs: &[&LogWrites]) -> Vec<u8> {
    let mut file = Vec::new();
    for (sequence, (name, writes)) in (0..).zip(logs) {
        let mut content = Vec::new();
        for write in writes {
            encode_write_header(&mut content, name, write.at, write.end_offset, write.bytes.len());
            content.extend_from_slice(&write.bytes);
        }
        file.extend(FrameHeader::encode(&content, sequence, file.len() as u64));
        file.append(&mut content);
    }
    file
}

impl WalWrite {
    fn end(&self) -> SegmentPosition {
        SegmentPosition { position: self.at.position + self.bytes.len() as u64, ..self.at }
    }
}

fn count_trailing_zeros(file: &[u8]) -> usize {
    const BLOCK: [u8; 512] = [0; 512];
    let in_blocks = file.rchunks_exact(BLOCK.len()).take_while(|block| *block == BLOCK).count() * BLOCK.len();
    in_blocks + file[..file.len() - in_blocks].iter().rev().take_while(|&&byte| byte == 0).count()
}
