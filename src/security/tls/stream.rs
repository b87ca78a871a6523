//! A TLS socket layered over another socket. It holds no buffers while it is idle.

use std::io::{self, BufRead, IoSlice, Write};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use floodmark_host::{Payload, Socket, SocketReader, SocketWriter};
use parking_lot::Mutex;
use rustls::Connection;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

const MIN_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 64 << 10;
/// How much plaintext is encrypted and sent at a time. This bounds the memory that a slow reader can tie up.
const PIECE_BYTES: usize = 128 << 10;

/// Performs the TLS handshake. Returns the encrypted socket, and the remote end's certificate if it presented one.
pub async fn handshake(mut tls: Connection, socket: Socket) -> io::Result<(Socket, Option<CertificateDer<'static>>)> {
    let Socket { mut reader, mut writer, remote } = socket;
    let mut unread = Bytes::new();
    tls.set_buffer_limit(None);
    loop {
        writer.send(take_encrypted_output(&mut tls, 0)?).await?;
        if !tls.is_handshaking() {
            break;
        }
        if unread.is_empty() {
            let mut buffer = Vec::with_capacity(MIN_READ_BYTES);
            if reader.read_buf(&mut buffer).await? == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the connection was closed in the TLS handshake",
                ));
            }
            unread = buffer.into();
        }
        match feed_encrypted(&mut tls, &unread) {
            Ok(count) => unread.advance(count),
            Err(error) => {
                // Try to send the alert that tells the other end why. The handshake's error is the one to report.
                let _ = writer.send(take_encrypted_output(&mut tls, 0)?).await;
                return Err(error);
            }
        }
    }
    let certificate = tls.peer_certificates().and_then(<[_]>::first).cloned();
    let tls = Arc::new(Mutex::new(tls));
    // Copy what is left, so that the handshake's buffer is freed.
    let unread = Bytes::copy_from_slice(&unread);
    let reader = Box::new(TlsReader { tls: tls.clone(), socket: reader, unread });
    Ok((Socket { reader, writer: Box::new(TlsWriter { tls, socket: writer }), remote }, certificate))
}

/// Passes bytes from the socket to rustls, and returns how many it consumed.
fn feed_encrypted(tls: &mut Connection, mut encrypted: &[u8]) -> io::Result<usize> {
    let count = tls.read_tls(&mut encrypted)?;
    tls.process_new_packets().map_err(|error| match error {
        rustls::Error::InvalidMessage(_) if tls.is_handshaking() => {
            invalid("the other end does not speak TLS".to_owned())
        }
        rustls::Error::General(problem) => invalid(problem),
        error => invalid(format!("TLS failed: {error}")),
    })?;
    // rustls consumes nothing more once it has received close_notify.
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

/// Takes everything that rustls has to send. `plain_bytes` is only a hint for the size of the buffer.
fn take_encrypted_output(tls: &mut Connection, plain_bytes: usize) -> io::Result<Payload> {
    let mut encrypted = Vec::with_capacity(plain_bytes + plain_bytes / 256 + 64);
    while tls.wants_write() {
        tls.write_tls(&mut encrypted)?;
    }
    Ok(Bytes::from(encrypted).into())
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// The reading half of a TLS socket.
struct TlsReader {
    tls: Arc<Mutex<Connection>>,
    socket: SocketReader,
    /// Encrypted bytes that were read from the socket, but did not fit into the last caller's buffer.
    unread: Bytes,
}

impl AsyncRead for TlsReader {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let capacity = out.remaining();
        let unread = std::mem::take(&mut this.unread);
        let mut is_closed = this.decrypt(&unread, out)?;
        while out.remaining() == capacity && capacity > 0 && !is_closed {
            let mut space = [MaybeUninit::uninit(); MAX_READ_BYTES];
            let mut encrypted = ReadBuf::uninit(&mut space[..capacity.clamp(MIN_READ_BYTES, MAX_READ_BYTES)]);
            ready!(Pin::new(&mut this.socket).poll_read(context, &mut encrypted))?;
            // Treat an end of stream without close_notify as a normal close. That is safe because frames carry their
            // size, so a truncated frame cannot be mistaken for a whole one.
            is_closed = encrypted.filled().is_empty() || this.decrypt(encrypted.filled(), out)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl TlsReader {
    /// Decrypts as much as fits into `out`, and keeps the rest of `encrypted` for later. Returns whether the other end
    /// has sent close_notify.
    fn decrypt(&mut self, mut encrypted: &[u8], out: &mut ReadBuf<'_>) -> io::Result<bool> {
        let tls = &mut *self.tls.lock();
        while out.remaining() > 0 {
            let mut plain = tls.reader();
            match plain.fill_buf() {
                Ok([]) => return Ok(true),
                Ok(ready) => {
                    let count = ready.len().min(out.remaining());
                    out.put_slice(&ready[..count]);
                    plain.consume(count);
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if encrypted.is_empty() => break,
                Err(_) => encrypted.advance(feed_encrypted(tls, encrypted)?),
            }
        }
        self.unread = Bytes::copy_from_slice(encrypted);
        Ok(false)
    }
}

/// The writing half of a TLS socket.
struct TlsWriter {
    tls: Arc<Mutex<Connection>>,
    socket: Box<dyn SocketWriter>,
}

#[async_trait]
impl SocketWriter for TlsWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        let mut piece = Vec::new();
        let mut capacity = PIECE_BYTES;
        for chunk in payload.chunks() {
            let mut done = 0;
            while done < chunk.size() {
                let part = chunk.read(done..chunk.size().min(done + capacity))?;
                done += part.len();
                capacity -= part.len();
                piece.push(part);
                if capacity == 0 {
                    self.send_piece(std::mem::take(&mut piece)).await?;
                    capacity = PIECE_BYTES;
                }
            }
        }
        self.send_piece(piece).await
    }

    fn reset(self: Box<Self>) {
        self.socket.reset();
    }
}

impl TlsWriter {
    async fn send_piece(&mut self, piece: Vec<Bytes>) -> io::Result<()> {
        let encrypted = {
            let tls = &mut *self.tls.lock();
            let slices = Vec::from_iter(piece.iter().map(|part| IoSlice::new(part)));
            let written = tls.writer().write_vectored(&slices)?;
            if written < piece.iter().map(Bytes::len).sum() {
                return Err(io::ErrorKind::WriteZero.into());
            }
            take_encrypted_output(tls, written)?
        };
        // Free the plaintext before waiting for the socket.
        drop(piece);
        self.socket.send(encrypted).await
    }
}
