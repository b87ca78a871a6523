//! Walking the batch headers of a segment's file.

use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::records::{BatchHeader, HEADER_BYTES};

use crate::files::{LazyFile, ReadMode};

/// A scan reads this much at a time: by default, all the headers between two index entries.
const WINDOW_BYTES: u64 = 4096 + 2 * HEADER_BYTES as u64;

pub(crate) fn damaged_at(file: &LazyFile, position: u64, problem: impl std::fmt::Display) -> DiskError {
    DiskError::damaged(file.path(), format!("at byte {position}, {problem}"))
}

/// The position and header of each batch in part of a file. An error is the last item.
pub(crate) struct HeaderScan<'a> {
    file: &'a LazyFile,
    position: u64,
    end: u64,
    access: ReadMode,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> HeaderScan<'a> {
    pub fn new(file: &'a LazyFile, position: u64, end: u64, access: ReadMode) -> Self {
        Self { file, position, end, access, window: Vec::new(), window_start: position }
    }

    /// The next header, without moving on. `None` at the end, and where there is no well-formed header.
    pub fn peek(&mut self) -> DiskResult<Option<BatchHeader>> {
        if self.position >= self.end {
            return Ok(None);
        }
        match self.read_header() {
            Err(error) if error.is_damage() => Ok(None),
            header => header.map(Some),
        }
    }

    fn read_header(&mut self) -> DiskResult<BatchHeader> {
        let left = self.end - self.position;
        if self.position + HEADER_BYTES as u64 > self.window_start + self.window.len() as u64 {
            self.window = self.file.read(self.position, left.min(WINDOW_BYTES) as usize, self.access)?;
            self.window_start = self.position;
        }
        match BatchHeader::parse(&self.window[(self.position - self.window_start) as usize..]) {
            Ok(header) if header.size as u64 <= left => Ok(header),
            Ok(header) => {
                Err(damaged_at(self.file, self.position, format!("a batch of {} bytes is cut off", header.size)))
            }
            Err(problem) => Err(damaged_at(self.file, self.position, problem)),
        }
    }
}

impl Iterator for HeaderScan<'_> {
    type Item = DiskResult<(u64, BatchHeader)>;

    fn next(&mut self) -> Option<Self::Item> {
        let position = self.position;
        (position < self.end).then(|| {
            let header = self.read_header();
            self.position = header.as_ref().map_or(self.end, |header| position + header.size as u64);
            Ok((position, header?))
        })
    }
}
