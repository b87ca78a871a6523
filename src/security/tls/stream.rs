//! A socket inside a socket. It keeps no buffer while it is idle.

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
/// This much is encrypted and sent at a time, which bounds what a slow reader can have waiting in memory.
const PIECE_BYTES: usize = 128 << 10;

/// Also returns the certificate of the other end.
pub async fn handshake(mut tls: Connection, socket: Socket) -> io::Result<(Socket, Option<CertificateDer<'static>>)> {
    let (Socket { mut reader, mut writer, remote }, mut unread) = (socket, Bytes::new());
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
                // The alert that tells the other end why.
                let _ = writer.send(take_encrypted_output(&mut tls, 0)?).await;
                return Err(error);
            }
        }
    }
    let certificate = tls.peer_certificates().and_then(<[_]>::first).cloned();
    let (tls, unread) = (Arc::new(Mutex::new(tls)), Bytes::copy_from_slice(&unread));
    let reader = Box::new(TlsReader { tls: tls.clone(), socket: reader, unread });
    Ok((Socket { reader, writer: Box::new(TlsWriter { tls, socket: writer }), remote }, certificate))
}

/// Returns how much of `encrypted` it has taken.
fn feed_encrypted(tls: &mut Connection, mut encrypted: &[u8]) -> io::Result<usize> {
    let count = tls.read_tls(&mut encrypted)?;
    tls.process_new_packets().map_err(|error| match error {
        rustls::Error::InvalidMessage(_) if tls.is_handshaking() => {
            invalid("the other end does not speak TLS".to_owned())
        }
        rustls::Error::General(problem) => invalid(problem),
        error => invalid(format!("TLS failed: {error}")),
    })?;
    // Nothing more is taken after the other end has said goodbye.
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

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

struct TlsReader {
    tls: Arc<Mutex<Connection>>,
    socket: SocketReader,
    /// What has come from the socket, and was more than the last caller had room for.
    unread: Bytes,
}

impl AsyncRead for TlsReader {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, room) = (self.get_mut(), out.remaining());
        let unread = std::mem::take(&mut this.unread);
        let mut is_over = this.decrypt(&unread, out)?;
        while out.remaining() == room && room > 0 && !is_over {
            let mut space = [MaybeUninit::uninit(); MAX_READ_BYTES];
            let mut encrypted = ReadBuf::uninit(&mut space[..room.clamp(MIN_READ_BYTES, MAX_READ_BYTES)]);
            ready!(Pin::new(&mut this.socket).poll_read(context, &mut encrypted))?;
            // Frames carry their size, so an end without a goodbye cannot pass for the end of one.
            is_over = encrypted.filled().is_empty() || this.decrypt(encrypted.filled(), out)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl TlsReader {
    /// Fills `out` as far as it can, and keeps the rest. Returns whether the other end has said goodbye.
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

struct TlsWriter {
    tls: Arc<Mutex<Connection>>,
    socket: Box<dyn SocketWriter>,
}

#[async_trait]
impl SocketWriter for TlsWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        let (mut piece, mut room) = (Vec::new(), PIECE_BYTES);
        for chunk in payload.chunks() {
            let mut done = 0;
            while done < chunk.size() {
                let part = chunk.read(done..chunk.size().min(done + room))?;
                (done, room) = (done + part.len(), room - part.len());
                piece.push(part);
                if room == 0 {
                    self.send_piece(std::mem::take(&mut piece)).await?;
                    room = PIECE_BYTES;
                }
            }
        }
        self.send_piece(piece).await
    }
}

impl TlsWriter {
    async fn send_piece(&mut self, piece: Vec<Bytes>) -> io::Result<()> {
        let encrypted = {
            let (tls, slices) = (&mut *self.tls.lock(), Vec::from_iter(piece.iter().map(|part| IoSlice::new(part))));
            let written = tls.writer().write_vectored(&slices)?;
            if written < piece.iter().map(Bytes::len).sum() {
                return Err(io::ErrorKind::WriteZero.into());
            }
            take_encrypted_output(tls, written)?
        };
        drop(piece);
        self.socket.send(encrypted).await
    }
}
