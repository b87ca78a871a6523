//! Frames: a four-byte size, then that many bytes. Clients and nodes both use them.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use floodmark_host::{Payload, SocketReader};
use tokio::io::AsyncReadExt;

use crate::{MemoryBudget, MemoryReservation};

/// Small frames are read several at a time into a shared buffer of this size. A larger one gets its own.
const SHARED_BUFFER_BYTES: usize = 8 << 10;
/// How much memory a size prefix alone can claim. Beyond it, the buffer grows only as bytes really arrive.
const MAX_PREALLOCATED_BYTES: usize = 8 << 20;

pub struct FrameReader {
    socket: SocketReader,
    buffer: BytesMut,
    max_frame_bytes: usize,
    budget: Option<Arc<MemoryBudget>>,
    /// For the large frame that is being read, or has just been.
    reservation: Option<MemoryReservation>,
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("a frame claims {size} bytes, and the limit is {limit}")]
    BadSize { size: i32, limit: usize },
    #[error("it sat on a large request or reply while others waited for memory (queued.max.request.bytes)")]
    Evicted,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameReader {
    pub fn new(socket: SocketReader, max_frame_bytes: usize) -> Self {
        Self { socket, buffer: BytesMut::new(), max_frame_bytes, budget: None, reservation: None }
    }

    /// With a budget, each large frame is followed by a call to [`Self::take_claim`].
    pub fn set_budget(&mut self, budget: Option<Arc<MemoryBudget>>) {
        self.budget = budget;
    }

    /// What the last frame holds of the budget.
    pub fn take_reservation(&mut self) -> Option<MemoryReservation> {
        self.reservation.take()
    }

    /// Ends when a frame that is partly read has had its memory for too long.
    pub async fn wait_until_overdue(&mut self) {
        match &self.reservation {
            Some(claim) => claim.wait_until_overdue().await,
            None => std::future::pending().await,
        }
    }

    /// Gives up any frame that is partly read. No other can follow.
    pub fn discard_partial_frame(&mut self) {
        (self.buffer, self.reservation) = Default::default();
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
        let is_full = self.buffer.len() == self.buffer.capacity();
        if is_full || self.reservation.is_none() && self.buffer.capacity() < wanted.min(MAX_PREALLOCATED_BYTES) {
            let mut larger = BytesMut::with_capacity(self.next_capacity(wanted).await);
            larger.put_slice(&self.buffer);
            self.buffer = larger;
        }
        let read = self.socket.read_buf(&mut self.buffer);
        let count = match &self.reservation {
            None => read.await?,
            // The claim comes first, or a steady trickle would never be looked at.
            Some(claim) => tokio::select! {
                biased;
                () = claim.wait_until_overdue() => return Err(FrameError::Evicted),
                count = read => count?,
            },
        };
        if count == 0 { Err(FrameError::Closed) } else { Ok(()) }
    }

    async fn next_capacity(&mut self, wanted: usize) -> usize {
        let earned = wanted.min(2 * self.buffer.len()).max(SHARED_BUFFER_BYTES);
        let trusted = earned.max(wanted.min(MAX_PREALLOCATED_BYTES));
        let Some(budget) = self.budget.as_ref().filter(|_| wanted > SHARED_BUFFER_BYTES) else { return trusted };
        let claim = self.reservation.get_or_insert_with(|| budget.reserve_now(0));
        if claim.grow_if_half_free(trusted) {
            return trusted;
        }
        claim.grow(earned).await;
        earned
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
            self.close_chunk();
            self.rest.append(records);
        }
    }

    pub fn finish(mut self) -> Payload {
        self.close_chunk();
        let mut head = self.size_and_head.unwrap_or_default();
        let size = (head.len() - 4 + self.rest.len()) as u32;
        head[..4].copy_from_slice(&size.to_be_bytes());
        let mut frame = Payload::from(head.freeze());
        frame.append(self.rest);
        frame
    }

    fn close_chunk(&mut self) {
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
        let sizes = [0, 1, 5000, 5000, SHARED_BUFFER_BYTES - 4, 100_000, 3, 2 * MAX_PREALLOCATED_BYTES + 1, 7];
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
        assert!(reader.buffer.capacity() <= MAX_PREALLOCATED_BYTES);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_frame_keeps_its_memory_only_until_another_needs_it() {
        use tokio::io::AsyncWriteExt;
        let (budget, size) = (MemoryBudget::new(1 << 20), 3 << 20);
        let connect = async |sent: usize| {
            let (mut client, server) = tokio::io::duplex(2 * size);
            client.write_all(&[&(size as i32).to_be_bytes()[..], &vec![7; sent]].concat()).await.unwrap();
            let mut reader = FrameReader::new(Box::new(server), usize::MAX);
            reader.set_budget(Some(budget.clone()));
            (client, tokio::spawn(async move { reader.next().await }))
        };
        let (_open, stalled) = connect(size - 1).await;
        tokio::time::sleep(std::time::Duration::from_secs(60)).await;
        assert!(!stalled.is_finished());

        let others = [connect(size).await, connect(size).await, connect(size).await];
        for (_, whole) in others {
            assert_eq!(whole.await.unwrap().unwrap().len(), size);
        }
        assert!(matches!(stalled.await.unwrap(), Err(FrameError::Evicted)));
    }

    #[tokio::test]
    async fn negative_and_oversized_frames_are_refused() {
        for size in [-1i32, 101] {
            assert!(matches!(reader(size.to_be_bytes().to_vec(), 100).next().await, Err(FrameError::BadSize { .. })));
        }
    }
}
