//! Bytes on their way to a socket, gathered without copying.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;

use crate::File;

#[derive(Clone, Default)]
pub struct Payload {
    chunks: Vec<Chunk>,
    len: usize,
}

#[derive(Clone)]
pub enum Chunk {
    Memory(Bytes),
    /// Read by the kernel as it is sent.
    File(FileRange),
}

#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<dyn File>,
    pub position: u64,
    pub len: usize,
    pub guard: SendfileGuard,
}

/// The terms on which ranges of a file wait to be sent. The file's owner recalls them before it changes their bytes.
#[derive(Clone, Default)]
pub struct SendfileGuard(Arc<AtomicBool>);

impl SendfileGuard {
    /// Voids every range that was lent so far.
    pub fn revoke(&mut self) {
        std::mem::take(self).0.store(true, SeqCst);
    }

    pub(crate) fn check_not_revoked(&self) -> io::Result<()> {
        if self.0.load(SeqCst) {
            Err(io::Error::other("records were cut while they waited to be sent"))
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

    /// A part of it, in memory. It may wait for the disk.
    pub fn read(&self, part: std::ops::Range<usize>) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(part)),
            Self::File(range) => {
                let mut content = vec![0; part.len()];
                range.read_at(&mut content, part.start).map(|()| content.into())
            }
        }
    }
}

impl FileRange {
    pub(crate) fn read_at(&self, buffer: &mut [u8], skipped: usize) -> io::Result<()> {
        self.file.read_exact_at(buffer, self.position + skipped as u64)?;
        self.guard.check_not_revoked()
    }
}

impl Payload {
    /// How much of it is not in files.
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

    /// Everything in one buffer. This copies, and may wait for the disk.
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
