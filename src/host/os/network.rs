//! [`Network`] on real TCP, with vectored writes and sendfile.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use super::disk::MAX_SLICES;
use crate::{Address, Chunk, FileRange, Listener, Network, Payload, Socket, SocketWriter};

const BACKLOG: u32 = 4096;

pub(super) struct OsNetwork;

#[async_trait]
impl Network for OsNetwork {
    async fn listen(&self, address: &Address) -> io::Result<Box<dyn Listener>> {
        if address.host.is_empty() {
            // An IPv6 wildcard socket accepts IPv4 too. Fall back to IPv4 alone on a machine without IPv6.
            return match bind((Ipv6Addr::UNSPECIFIED, address.port).into()) {
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                    bind((Ipv4Addr::UNSPECIFIED, address.port).into())
                }
                both_families => both_families,
            };
        }
        // For a name with both kinds of address, such as localhost, Kafka listens on IPv4.
        let resolved = lookup_host((address.host.as_str(), address.port)).await?;
        bind(resolved.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?)
    }

    async fn look_up(&self, name: &str) -> io::Result<Vec<String>> {
        let as_text = |address: SocketAddr| match address {
            SocketAddr::V6(address) if address.scope_id() != 0 => format!("{}%{}", address.ip(), address.scope_id()),
            address => address.ip().to_string(),
        };
        Ok(lookup_host((name, 0)).await?.map(as_text).collect())
    }

    async fn connect(&self, address: &Address) -> io::Result<Socket> {
        let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
        let remote = stream.peer_addr()?;
        // When connecting to a closed local port, the kernel can pick that same port as the source. The socket is then
        // connected to itself, and would keep the port's real owner from binding it.
        if stream.local_addr()? == remote {
            stream.set_zero_linger()?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(socket(stream, remote))
    }
}

fn bind(address: SocketAddr) -> io::Result<Box<dyn Listener>> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.set_keepalive(true)?;
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.bind(address)?;
    let port = socket.local_addr()?.port();
    Ok(Box::new(OsListener { listener: socket.listen(BACKLOG)?, port }))
}

fn socket(stream: TcpStream, remote: SocketAddr) -> Socket {
    // This fails only on a connection that is already dead, which its first read will report.
    let _ = stream.set_nodelay(true);
    let (reader, writer) = stream.into_split();
    let remote = SocketAddr::new(remote.ip().to_canonical(), remote.port());
    Socket { reader: Box::new(reader), writer: Box::new(OsWriter(writer)), remote }
}

struct OsListener {
    listener: TcpListener,
    port: u16,
}

#[async_trait]
impl Listener for OsListener {
    async fn accept(&mut self) -> io::Result<Socket> {
        let (stream, remote) = self.listener.accept().await?;
        Ok(socket(stream, remote))
    }

    fn port(&self) -> u16 {
        self.port
    }
}

struct OsWriter(OwnedWriteHalf);

#[async_trait]
impl SocketWriter for OsWriter {
    async fn send(&mut self, payload: Payload) -> io::Result<()> {
        let mut gathered = Vec::with_capacity(payload.chunks().len());
        for chunk in payload.chunks() {
            match chunk {
                Chunk::Memory(bytes) => gathered.push(IoSlice::new(bytes)),
                Chunk::File(range) => {
                    self.send_slices(&mut gathered).await?;
                    gathered.clear();
                    self.send_file(range).await?;
                }
            }
        }
        self.send_slices(&mut gathered).await
    }

    fn reset(self: Box<Self>) {
        // This fails only on a connection that is already dead.
        let _ = self.0.as_ref().set_zero_linger();
        // Dropping this half would send a FIN ahead of the reset.
        self.0.forget();
    }
}

impl OsWriter {
    async fn send_slices(&mut self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        while !slices.is_empty() {
            match self.0.write_vectored(&slices[..slices.len().min(MAX_SLICES)]).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut slices, written),
            }
        }
        Ok(())
    }

    #[cfg(target_os = "linux")]
    async fn send_file(&mut self, range: &FileRange) -> io::Result<()> {
        let file = range.file.descriptor().ok_or(io::ErrorKind::Unsupported)?;
        let stream: &TcpStream = self.0.as_ref();
        let mut position = range.position;
        let mut left = range.len;
        while left > 0 {
            let send = || {
                range.guard.check_not_revoked()?;
                Ok(rustix::fs::sendfile(stream, file, Some(&mut position), left)?)
            };
            match stream.async_io(tokio::io::Interest::WRITABLE, send).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                sent => left -= sent,
            }
        }
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    async fn send_file(&mut self, range: &FileRange) -> io::Result<()> {
        const PIECE_BYTES: usize = 256 << 10;
        let mut buffer = vec![0; range.len.min(PIECE_BYTES)];
        for start in (0..range.len).step_by(PIECE_BYTES) {
            let piece = &mut buffer[..PIECE_BYTES.min(range.len - start)];
            range.read_at(piece, start as _)?;
            self.0.write_all(piece).await?;
        }
        Ok(())
    }
}
