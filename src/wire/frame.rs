//! Frames: a four-byte size, then that many bytes. Clients and nodes both use them.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use floodmark_host::{Payload, SocketReader};
use tokio::io::AsyncReadExt;

/// Small frames are read several at a time into a shared buffer of this size. A larger one gets its own.
const SHARED_BUFFER_BYTES: usize = 8 << 10;
/// How much memory a size prefix alone can claim. Beyond it, the buffer grows only as bytes really arrive.
const TRUSTED_BYTES: usize = 8 << 20;

pub struct FrameReader {
    socket: SocketReader,
    buffer: BytesMut,
    max_frame_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("a frame claims {size} bytes, and the limit is {limit}")]
    BadSize { size: i32, limit: usize },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameReader {
    pub fn new(socket: SocketReader, max_frame_bytes: usize) -> Self {
        Self { socket, buffer: BytesMut::new(), max_frame_bytes }
    }

    pub fn set_max_frame_bytes(&mut self, max_frame_bytes: usize) {
        self.max_frame_bytes = max_frame_bytes;
    }

    /// The next frame, without its size. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Bytes, FrameError> {
        loop {
            let wanted = match self.buffer.first_chunk().copied().map(i32::from_be_bytes) {
                None => 4,
                Some(size) => match usize::try_from(size) {
                    Ok(size) if size <= self.max_frame_bytes => 4 + size,
                    _ => return Err(FrameError::BadSize { size, limit: self.max_frame_bytes }),
                },
            };
            if self.buffer.len() >= wanted {
                return Ok(self.split_frame(wanted));
            }
            self.fill(wanted).await?;
        }
    }

    /// Ends when the other side has closed the connection, unless it first sends something more.
    pub async fn closed(&mut self) {
        if !self.buffer.is_empty() || self.fill(4).await.is_ok() {
            std::future::pending().await
        }
    }

    fn split_frame(&mut self, len: usize) -> Bytes {
        let mut frame = self.buffer.split_to(len);
        if self.buffer.capacity() == 0 {
            // Otherwise an idle connection would keep its last large frame alive.
            self.buffer = BytesMut::new();
        }
        frame.advance(4);
        frame.freeze()
    }

    async fn fill(&mut self, wanted: usize) -> Result<(), FrameError> {
        let capacity = wanted.min(TRUSTED_BYTES.max(2 * self.buffer.len())).max(SHARED_BUFFER_BYTES);
        let full = self.buffer.len() == self.buffer.capacity();
        if full || self.buffer.capacity() < wanted.min(TRUSTED_BYTES) {
            let mut larger = BytesMut::with_capacity(capacity);
            larger.put_slice(&self.buffer);
            self.buffer = larger;
        }
        match self.socket.read_buf(&mut self.buffer).await? {
            0 => Err(FrameError::Closed),
            _ => Ok(()),
        }
    }
}

/// Builds a frame from small fields, which are written to [`Self::fields`], and records, which are not copied.
pub struct FrameWriter {
    pub fields: BytesMut,
    size_and_head: Option<BytesMut>,
    rest: Payload,
}

impl Default for FrameWriter {
    fn default() -> Self {
        let mut fields = BytesMut::with_capacity(256);
        fields.put_i32(0);
        Self { fields, size_and_head: None, rest: Payload::default() }
    }
}

impl FrameWriter {
    pub fn splice(&mut self, records: Payload) {
        if !records.is_empty() {
            self.cut();
            self.rest.append(records);
        }
    }

    pub fn finish(mut self) -> Payload {
        self.cut();
        let mut head = self.size_and_head.unwrap_or_default();
        let size = (head.len() - 4 + self.rest.len()) as u32;
        head[..4].copy_from_slice(&size.to_be_bytes());
        let mut frame = Payload::from(head.freeze());
        frame.append(self.rest);
        frame
    }

    fn cut(&mut self) {
        let written = self.fields.split();
        match self.size_and_head {
            None => self.size_and_head = Some(written),
            Some(_) => self.rest.push(written.freeze()),
        }
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods, reason = "an async test blocks on its runtime")]
mod tests {
    use super::*;

    fn reader(bytes: Vec<u8>, limit: usize) -> FrameReader {
        FrameReader::new(Box::new(io::Cursor::new(bytes)), limit)
    }

    #[tokio::test]
    async fn frames_of_every_size_come_back_whole() {
        let sizes = [0, 1, 5000, 5000, SHARED_BUFFER_BYTES - 4, 100_000, 3, 2 * TRUSTED_BYTES + 1, 7];
        let mut stream = Vec::new();
        for size in sizes {
            let mut frame = FrameWriter::default();
            frame.fields.put_bytes(size as u8, size / 2);
            frame.splice(Bytes::from(vec![size as u8; size - size / 2]).into());
            stream.extend(frame.finish().to_bytes().unwrap());
        }
        let mut reader = reader(stream, usize::MAX);
        for size in sizes {
            assert!(reader.next().await.unwrap() == vec![size as u8; size], "{size}");
        }
        assert!(matches!(reader.next().await, Err(FrameError::Closed)));
    }

    #[tokio::test]
    async fn a_size_alone_claims_little_memory() {
        let mut reader = reader(i32::MAX.to_be_bytes().to_vec(), usize::MAX);
        assert!(matches!(reader.next().await, Err(FrameError::Closed)));
        assert!(reader.buffer.capacity() <= TRUSTED_BYTES);
    }

    #[tokio::test]
    async fn negative_and_oversized_frames_are_refused() {
        for size in [-1i32, 101] {
            assert!(matches!(reader(size.to_be_bytes().to_vec(), 100).next().await, Err(FrameError::BadSize { .. })));
        }
    }
}
