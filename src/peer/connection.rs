//! A connection that carries one message in each frame.

use bytes::BufMut;
use floodmark_host::SocketWriter;
use floodmark_wire::{FrameReader, FrameWriter, native};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::PeerError;

/// The two halves can be used apart, to read and write at the same time.
pub struct PeerConnection {
    pub frames: FrameReader,
    pub writer: Box<dyn SocketWriter>,
}

impl PeerConnection {
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), PeerError> {
        Ok(self.writer.send(message_frame(message).finish()).await?)
    }

    /// Nothing is lost if this is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, PeerError> {
        Ok(native::decode(&self.frames.next().await?)?)
    }
}

/// A frame that starts with `message`. Records may be spliced in after it.
pub fn message_frame(message: &impl Serialize) -> FrameWriter {
    let mut frame = FrameWriter::default();
    frame.fields.put_slice(&native::encode(message));
    frame
}
