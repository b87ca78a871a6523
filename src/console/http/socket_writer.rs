//! Lets hyper write to a host's socket, which takes whole payloads instead of implementing [`AsyncWrite`].

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use floodmark_host::SocketWriter;
use futures_util::future::BoxFuture;
use tokio::io::AsyncWrite;
use tokio::time::{Instant, timeout_at};

/// The most that one write copies.
const MAX_WRITE_BYTES: usize = 64 << 10;

/// Accepts one write at a time, and sends it while the next write or a flush waits.
pub struct AsyncSocketWriter {
    state: WriterState,
    response_timeout: Duration,
    /// When everything that was written since the last flush must have been sent.
    deadline: Option<Instant>,
}

enum WriterState {
    Idle(Box<dyn SocketWriter>),
    /// The future gives the writer back.
    Sending(BoxFuture<'static, io::Result<Box<dyn SocketWriter>>>),
    Failed,
}

impl AsyncSocketWriter {
    pub fn new(writer: Box<dyn SocketWriter>, response_timeout: Duration) -> Self {
        Self { state: WriterState::Idle(writer), response_timeout, deadline: None }
    }

    fn poll_until_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let WriterState::Sending(sending) = &mut self.state {
            let sent = ready!(sending.as_mut().poll(context));
            self.state = WriterState::Failed;
            self.state = WriterState::Idle(sent?);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AsyncSocketWriter {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_until_sent(context))?;
        let WriterState::Idle(mut writer) = std::mem::replace(&mut this.state, WriterState::Failed) else {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        };
        let deadline = *this.deadline.get_or_insert(Instant::now() + this.response_timeout);
        let len = bytes.len().min(MAX_WRITE_BYTES);
        let payload = Bytes::copy_from_slice(&bytes[..len]).into();
        this.state = WriterState::Sending(Box::pin(async move {
            timeout_at(deadline, writer.send(payload)).await??;
            Ok(writer)
        }));
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_until_sent(context))?;
        self.deadline = None;
        Poll::Ready(Ok(()))
    }

    /// The socket closes when it is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
