//! A TCP proxy that adds a round-trip time to its connections, without limiting their throughput.
//!
//! Each direction of a connection has two threads. One reads and notes when each chunk is due, and the other writes
//! the chunk at that time, so any number of bytes can be under way. Tokio's timers are not used, because they round up
//! to a millisecond. Unlike a real link, the proxy acknowledges TCP segments at once, so no TCP window limits a sender.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const MAX_CHUNK_BYTES: usize = 120 << 10;
/// The proxy stops reading when this many chunks wait in one direction. Only a receiver that has stalled lets that
/// happen.
const MAX_WAITING_CHUNKS: usize = 4096;

/// A running proxy. Dropping it closes its listener, and each connection ends when one of its peers closes it.
pub struct DelayProxy {
    address: SocketAddr,
    shared: Arc<ProxyState>,
}

struct ProxyState {
    target: String,
    one_way_delay: Duration,
    forwarded_bytes: AtomicU64,
    is_closed: AtomicBool,
}

struct Chunk {
    due: Instant,
    bytes: Vec<u8>,
}

impl DelayProxy {
    /// Listens on `address`, and forwards each connection to `target`.
    pub fn start(address: &str, target: &str, round_trip: Duration) -> Result<Self> {
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let shared = Arc::new(ProxyState {
            target: target.to_owned(),
            one_way_delay: round_trip / 2,
            forwarded_bytes: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        });
        let proxy = Self { address: listener.local_addr()?, shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.is_closed.load(Relaxed)) {
                // This fails while the target is still starting. The client sees its connection close, and retries.
                let _ = client.and_then(|client| connect_to_target(&client, &shared));
            }
        });
        Ok(proxy)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The bytes that have entered the proxy so far, in both directions together.
    pub fn forwarded_bytes(&self) -> u64 {
        self.shared.forwarded_bytes.load(Relaxed)
    }
}

impl Drop for DelayProxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        // A connection wakes the listener's thread. If that fails, the thread sleeps on until the program ends.
        let _ = TcpStream::connect(self.address);
    }
}

fn connect_to_target(client: &TcpStream, shared: &Arc<ProxyState>) -> io::Result<()> {
    let target = TcpStream::connect(&shared.target)?;
    forward(client.try_clone()?, target.try_clone()?, shared.clone())?;
    forward(target, client.try_clone()?, shared.clone())
}

/// Starts the two threads of one direction.
fn forward(from: TcpStream, to: TcpStream, shared: Arc<ProxyState>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = sync_channel(MAX_WAITING_CHUNKS);
    thread::spawn(move || read_chunks(from, &sender, &shared));
    thread::spawn(move || write_chunks_when_due(to, receiver));
    Ok(())
}

/// Reads until the connection is closed or fails, or until the writing thread has ended.
fn read_chunks(mut from: TcpStream, chunks: &SyncSender<Chunk>, shared: &ProxyState) {
    let mut buffer = vec![0; MAX_CHUNK_BYTES];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let due = Instant::now() + shared.one_way_delay;
        shared.forwarded_bytes.fetch_add(length as u64, Relaxed);
        if chunks.send(Chunk { due, bytes: buffer[..length].to_vec() }).is_err() {
            return;
        }
    }
}

fn write_chunks_when_due(mut to: TcpStream, chunks: Receiver<Chunk>) {
    for chunk in chunks {
        thread::sleep(chunk.due.saturating_duration_since(Instant::now()));
        if to.write_all(&chunk.bytes).is_err() {
            break;
        }
    }
    // Pass the end of the stream on. This fails only if the peer is gone already.
    let _ = to.shutdown(Shutdown::Write);
}
