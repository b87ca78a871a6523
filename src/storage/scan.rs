//! Iterates over the batch headers in a segment's log file.

use floodmark_host::{DiskError, DiskResult};
use floodmark_wire::records::{BatchHeader, HEADER_BYTES};

use crate::files::{LazyFile, ReadMode};

/// How much a scan reads at a time. At the default `index.interval.bytes`, this covers all the headers between two
/// index entries.
const WINDOW_BYTES: u64 = 4096 + 2 * HEADER_BYTES as u64;

pub(crate) fn damaged_at(file: &LazyFile, position: u64, problem: impl std::fmt::Display) -> DiskError {
    DiskError::damaged(file.path(), format!("at byte {position}, {problem}"))
}

/// Yields the position and header of each batch in part of a file, without verifying checksums. Stops after an error.
pub(crate) struct HeaderScan<'a> {
    file: &'a LazyFile,
    position: u64,
    end: u64,
    mode: ReadMode,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> HeaderScan<'a> {
    pub fn new(file: &'a LazyFile, position: u64, end: u64, mode: ReadMode) -> Self {
        Self { file, position, end, mode, window: Vec::new(), window_start: position }
    }

    /// Returns the next header without advancing. Returns `None` at the end, or if the header is malformed.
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
        let remaining_bytes = self.end - self.position;
        if self.position + HEADER_BYTES as u64 > self.window_start + self.window.len() as u64 {
            self.window = self.file.read(self.position, remaining_bytes.min(WINDOW_BYTES) as usize, self.mode)?;
            self.window_start = self.position;
        }
        match BatchHeader::parse(&self.window[(self.position - self.window_start) as usize..]) {
            Ok(header) if header.size as u64 <= remaining_bytes => Ok(header),
            Ok(header) => {
                Err(damaged_at(self.file, self.position, format!("a batch of {} bytes is incomplete", header.size)))
            }
            Err(problem) => Err(damaged_at(self.file, self.position, problem)),
        }
    }
}

impl Iterator for HeaderScan<'_> {
    type Item = DiskResult<(u64, BatchHeader)>;

    fn next(&mut self) -> Option<Self::Item> {
        let position = self.position;
        if position >= self.end {
            return None;
        }
        match self.read_header() {
            Ok(header) => {
                self.position += header.size as u64;
                Some(Ok((position, header)))
            }
            Err(error) => {
                self.position = self.end;
                Some(Err(error))
            }
        }
    }
}
