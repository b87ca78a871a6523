//! A connection between two nodes, which carries one bincode message in each frame.

use bytes::BufMut;
use floodmark_host::SocketWriter;
use floodmark_wire::{FrameReader, FrameWriter, native};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::PeerError;

/// A connection to another node, after the handshake. Its halves can be used separately, to read and write at the same
/// time.
pub struct PeerConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
}

impl PeerConnection {
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), PeerError> {
        Ok(self.writer.send(message_frame(message).finish()).await?)
    }

    /// Receives the next message. This is cancel-safe: a partly read frame is kept for the next call.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, PeerError> {
        Ok(native::decode(&self.frames.next().await?)?)
    }
}

/// Starts a frame with `message`. The caller may splice records in after it.
pub fn message_frame(message: &impl Serialize) -> FrameWriter {
    let mut frame = FrameWriter::default();
    frame.fields.put_slice(&native::encode(message));
    frame
}
