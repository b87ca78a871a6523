//! Frames: a four-byte size, then that many bytes. Clients and nodes both use them.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use floodmark_host::{Payload, SocketReader};
use tokio::io::AsyncReadExt;

use crate::{MemoryBudget, MemoryReservation};

/// Small frames are read several at a time into a shared buffer of this size. A larger frame gets a buffer of its own.
const SHARED_BUFFER_BYTES: usize = 8 << 10;
/// The most memory that is allocated on the word of a size prefix. Beyond this, the buffer grows only as bytes arrive.
const MAX_PREALLOCATED_BYTES: usize = 8 << 20;

/// Reads frames from a socket, with a limit on their size and, optionally, a shared memory budget.
pub struct FrameReader {
    socket: SocketReader,
    buffer: BytesMut,
    max_frame_bytes: usize,
    budget: Option<Arc<MemoryBudget>>,
    /// The memory reserved for the large frame that is being read, or has just been returned.
    reservation: Option<MemoryReservation>,
}

/// Why no further frame can be read from a connection.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("a frame claims {size} bytes, and the limit is {limit}")]
    BadSize { size: i32, limit: usize },
    #[error(
        "it held a large request or response for too long while other connections waited for memory \
         (queued.max.request.bytes)"
    )]
    Evicted,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameReader {
    pub fn new(socket: SocketReader, max_frame_bytes: usize) -> Self {
        Self { socket, buffer: BytesMut::new(), max_frame_bytes, budget: None, reservation: None }
    }

    /// Goes on reading from whatever `wrap` makes of the socket.
    pub fn map_socket(self, wrap: impl FnOnce(SocketReader) -> SocketReader) -> Self {
        Self { socket: wrap(self.socket), ..self }
    }

    /// Sets the budget that large frames are charged to. With a budget, the caller must call [`Self::take_reservation`]
    /// after each frame.
    pub fn set_budget(&mut self, budget: Option<Arc<MemoryBudget>>) {
        self.budget = budget;
    }

    /// Takes the last frame's memory reservation, if it was large enough to need one. Keep it for as long as the frame
    /// is in use.
    pub fn take_reservation(&mut self) -> Option<MemoryReservation> {
        self.reservation.take()
    }

    /// Waits until a partly read frame has held its memory for too long while other connections wait for some.
    pub async fn wait_until_overdue(&mut self) {
        match &self.reservation {
            Some(reservation) => reservation.wait_until_overdue().await,
            None => std::future::pending().await,
        }
    }

    /// Frees any partly read frame. The position in the stream is lost, so no more frames may be read.
    pub fn discard_partial_frame(&mut self) {
        self.buffer = BytesMut::new();
        self.reservation = None;
    }

    pub fn set_max_frame_bytes(&mut self, max_frame_bytes: usize) {
        self.max_frame_bytes = max_frame_bytes;
    }

    /// Returns the next frame, without its size prefix. This is cancel-safe: a partly read frame is kept for the next
    /// call.
    pub async fn next(&mut self) -> Result<Bytes, FrameError> {
        loop {
            let wanted_bytes = match self.buffer.first_chunk().copied().map(i32::from_be_bytes) {
                None => 4,
                Some(size) => match usize::try_from(size) {
                    Ok(size) if size <= self.max_frame_bytes => 4 + size,
                    _ => return Err(FrameError::BadSize { size, limit: self.max_frame_bytes }),
                },
            };
            if self.buffer.len() >= wanted_bytes {
                return Ok(self.split_frame(wanted_bytes));
            }
            self.fill(wanted_bytes).await?;
        }
    }

    /// Waits until the other side closes the connection. If it sends more data first, this never returns.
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

    /// Reads from the socket once, first growing the buffer towards `wanted_bytes` if necessary.
    async fn fill(&mut self, wanted_bytes: usize) -> Result<(), FrameError> {
        let is_full = self.buffer.len() == self.buffer.capacity();
        let should_preallocate =
            self.reservation.is_none() && self.buffer.capacity() < wanted_bytes.min(MAX_PREALLOCATED_BYTES);
        if is_full || should_preallocate {
            let mut larger = BytesMut::with_capacity(self.next_capacity(wanted_bytes).await);
            larger.put_slice(&self.buffer);
            self.buffer = larger;
        }
        let read = self.socket.read_buf(&mut self.buffer);
        let count = match &self.reservation {
            None => read.await?,
            // Check the reservation first, or a client that sends a steady trickle would never be evicted.
            Some(reservation) => tokio::select! {
                biased;
                () = reservation.wait_until_overdue() => return Err(FrameError::Evicted),
                count = read => count?,
            },
        };
        if count == 0 { Err(FrameError::Closed) } else { Ok(()) }
    }

    /// Chooses the buffer's next size, and reserves that much from the budget. The whole frame is preallocated if
    /// memory is plentiful. Otherwise the buffer only doubles, so that a client must send bytes to be given memory.
    async fn next_capacity(&mut self, wanted_bytes: usize) -> usize {
        let doubled = wanted_bytes.min(2 * self.buffer.len()).max(SHARED_BUFFER_BYTES);
        let preallocated = doubled.max(wanted_bytes.min(MAX_PREALLOCATED_BYTES));
        let Some(budget) = self.budget.as_ref().filter(|_| wanted_bytes > SHARED_BUFFER_BYTES) else {
            return preallocated;
        };
        let reservation = self.reservation.get_or_insert_with(|| budget.reserve_now(0));
        if reservation.grow_if_half_free(preallocated) {
            return preallocated;
        }
        reservation.grow(doubled).await;
        doubled
    }
}

/// Builds a frame from small fields, which are written to [`Self::fields`], and records, which are not copied.
pub struct FrameWriter {
    pub fields: BytesMut,
    /// The first chunk, once it is closed. It stays writable so that [`Self::finish`] can fill in the size prefix.
    size_and_head: Option<BytesMut>,
    /// The closed chunks after the first.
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
    /// Appends `records` after the fields written so far, without copying them.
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

    /// Moves the fields written so far into the frame.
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
        let budget = MemoryBudget::new(1 << 20);
        let size = 3 << 20;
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
