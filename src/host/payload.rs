//! Bytes on their way to a socket, gathered without copying.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;

use crate::File;

/// A sequence of memory buffers and file ranges, to be sent in order.
#[derive(Clone, Default)]
pub struct Payload {
    chunks: Vec<Chunk>,
    len: usize,
}

/// One piece of a [`Payload`].
#[derive(Clone)]
pub enum Chunk {
    Memory(Bytes),
    /// Bytes that are read from a file only as they are sent, by sendfile where possible.
    File(FileRange),
}

/// A range of a file that is waiting to be sent.
#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<dyn File>,
    pub position: u64,
    pub len: usize,
    pub guard: SendfileGuard,
}

/// Lets a file's owner cancel the [`FileRange`]s that are still waiting to be sent. The owner revokes the guard before
/// it changes their bytes, as in a truncation, so that sending fails instead of delivering the wrong data.
#[derive(Clone, Default)]
pub struct SendfileGuard(Arc<AtomicBool>);

impl SendfileGuard {
    /// Invalidates every range that holds a clone of this guard, and replaces `self` with a fresh guard for later
    /// ranges.
    pub fn revoke(&mut self) {
        std::mem::take(self).0.store(true, SeqCst);
    }

    pub(crate) fn check_not_revoked(&self) -> io::Result<()> {
        if self.0.load(SeqCst) {
            Err(io::Error::other("the log was truncated while its records were waiting to be sent"))
        } else {
            Ok(())
        }
    }
}

impl Chunk {
    pub fn size(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(range) => range.len,
        }
    }

    /// Returns part of this chunk in memory. This may block on the disk.
    pub fn read(&self, part: std::ops::Range<usize>) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(part)),
            Self::File(range) => {
                let mut content = vec![0; part.len()];
                range.read_at(&mut content, part.start)?;
                Ok(content.into())
            }
        }
    }
}

impl FileRange {
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset_in_range: usize) -> io::Result<()> {
        self.file.read_exact_at(buffer, self.position + offset_in_range as u64)?;
        // Check after the read, since the file may have been truncated during it.
        self.guard.check_not_revoked()
    }
}

impl Payload {
    /// How many of the payload's bytes are held in memory, as opposed to in files.
    pub fn memory_bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| if let Chunk::Memory(bytes) = chunk { bytes.len() } else { 0 }).sum()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.len += bytes.len();
            self.chunks.push(Chunk::Memory(bytes));
        }
    }

    pub fn push_file(&mut self, range: FileRange) {
        self.len += range.len;
        self.chunks.push(Chunk::File(range));
    }

    pub fn append(&mut self, mut other: Self) {
        self.len += other.len;
        self.chunks.append(&mut other.chunks);
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// Returns the whole payload in one buffer. This may copy, and may block on the disk.
    pub fn to_bytes(&self) -> io::Result<Bytes> {
        if let [Chunk::Memory(only)] = self.chunks() {
            return Ok(only.clone());
        }
        let mut all = Vec::with_capacity(self.len);
        for chunk in &self.chunks {
            match chunk {
                Chunk::Memory(bytes) => all.extend_from_slice(bytes),
                Chunk::File(range) => {
                    let start = all.len();
                    all.resize(start + range.len, 0);
                    range.read_at(&mut all[start..], 0)?;
                }
            }
        }
        Ok(all.into())
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        let mut payload = Self::default();
        payload.push(bytes);
        payload
    }
}
