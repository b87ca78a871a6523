//! Observes and delays a node's fsyncs from outside, through the library `sync_shim.c`, which is preloaded into the
//! node.
//!
//! For each fsync, the library connects to a Unix socket, names the file, and waits while the harness copies it. It
//! sends a second line if the real call succeeds, and only then does the copy count as flushed.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::power::ShadowDisk;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sync_shim.so"));

/// The harness's end of the preloaded library, for one node.
pub struct FsyncShim {
    library: PathBuf,
    socket: String,
    /// The first error that made the harness miss an fsync.
    failure: Arc<OnceLock<io::Error>>,
    delay: Arc<FsyncDelay>,
}

/// The delay that is added to each fsync of one node.
#[derive(Default)]
struct FsyncDelay {
    /// The sum of the slowdowns that are in force.
    ms: AtomicU64,
    delayed_fsyncs: AtomicU64,
}

/// A delay of a node's fsyncs, which ends when this is dropped.
pub struct Slowdown {
    delay: Arc<FsyncDelay>,
    ms: u64,
    /// The node's count of delayed fsyncs when this slowdown began.
    delayed_before: u64,
}

impl FsyncShim {
    /// Writes the library into `scratch`, and starts a thread that serves its socket.
    pub fn install(scratch: &Path, name: &str, disk: Option<Arc<ShadowDisk>>) -> Result<Self> {
        let library = scratch.join(format!("{name}.so"));
        let socket = scratch.join(format!("{name}.socket"));
        let can_be_preloaded = !library.to_string_lossy().contains([' ', ':']);
        ensure!(
            can_be_preloaded,
            "nothing can be preloaded from {}: set TMPDIR to a path with no space or colon",
            scratch.display()
        );
        fs::write(&library, LIBRARY)?;
        let shim =
            Self { library, socket: socket.display().to_string(), failure: Arc::default(), delay: Arc::default() };
        let delay = shim.delay.clone();
        let listener = UnixListener::bind(&shim.socket)?;
        let failure = shim.failure.clone();
        thread::spawn(move || accept_connections(&listener, disk, &delay, &failure));
        Ok(shim)
    }

    pub fn preload_into(&self, command: &mut Command) {
        command.env("LD_PRELOAD", &self.library).env("JEPSEN_SYNC_SOCKET", &self.socket);
    }

    pub fn slow_down(&self, ms: u64) -> Slowdown {
        let delayed_before = self.delay.delayed_fsyncs.load(Relaxed);
        self.delay.ms.fetch_add(ms, Relaxed);
        Slowdown { delay: self.delay.clone(), ms, delayed_before }
    }

    /// Fails if the harness has missed an fsync.
    pub fn check(&self) -> Result<()> {
        if let Some(error) = self.failure.get() {
            bail!(
                "an fsync could not be observed: {error}. Each file of each node is kept open, so a long run may need \
                 a higher ulimit -n"
            );
        }
        Ok(())
    }
}

impl Slowdown {
    /// How many fsyncs have been delayed since this slowdown began.
    pub fn delayed_fsyncs(&self) -> u64 {
        self.delay.delayed_fsyncs.load(Relaxed) - self.delayed_before
    }
}

impl Drop for Slowdown {
    fn drop(&mut self) {
        self.delay.ms.fetch_sub(self.ms, Relaxed);
    }
}

impl FsyncDelay {
    fn wait(&self) {
        let ms = self.ms.load(Relaxed);
        if ms > 0 {
            self.delayed_fsyncs.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(ms));
        }
    }
}

/// Serves each connection on a thread of its own, and stores the first error in `failure`.
fn accept_connections(
    listener: &UnixListener,
    disk: Option<Arc<ShadowDisk>>,
    delay: &Arc<FsyncDelay>,
    failure: &Arc<OnceLock<io::Error>>,
) {
    loop {
        let node = match listener.accept() {
            Ok((node, _)) => node,
            Err(error) => {
                failure.get_or_init(|| error);
                return;
            }
        };
        let disk = disk.clone();
        let failure = failure.clone();
        let delay = delay.clone();
        thread::spawn(move || {
            if let Err(error) = observe_fsync(&node, disk.as_deref(), &delay) {
                failure.get_or_init(|| error);
            }
        });
    }
}

/// Serves one fsync. The node may be killed at any point, which is not an error: its fsync then never returned.
fn observe_fsync(mut node: &UnixStream, disk: Option<&ShadowDisk>, delay: &FsyncDelay) -> io::Result<()> {
    let mut lines = BufReader::new(node).lines().map_while(Result::ok);
    let Some(request) = lines.next() else { return Ok(()) };
    // An error counts only if the node confirms the fsync below, since killing the node also makes the copy fail.
    let copy = path_of(&request).and_then(|path| match (path, disk) {
        (Some(path), Some(disk)) => disk.begin_fsync(&path),
        _ => Ok(None),
    });
    // Wait after the copy, since a slow fsync need not save what is written while it lasts.
    delay.wait();
    if node.write_all(b".").is_ok() && lines.next().is_some() {
        if let Some((copy, disk)) = copy?.zip(disk) {
            disk.end_fsync(copy);
        }
        // This fails only if the node has died, and the fsync has succeeded all the same.
        let _ = node.write_all(b".");
    }
    Ok(())
}

/// Finds the file that a request is about. A request is `file <pid> <descriptor>` or `mapping <pid> <address>`, with
/// the last number in hex.
fn path_of(request: &str) -> io::Result<Option<PathBuf>> {
    let hex = |digits| u64::from_str_radix(digits, 16).map_err(io::Error::other);
    match request.split(' ').collect::<Vec<_>>()[..] {
        ["file", process, descriptor] => Ok(Some(format!("/proc/{process}/fd/{}", hex(descriptor)?).into())),
        ["mapping", process, address] => {
            let address = hex(address)?;
            let mappings = fs::read_to_string(format!("/proc/{process}/maps"))?;
            let holds_address = |mapping: &&str| {
                let mut bounds = mapping.split(['-', ' ']).map_while(|bound| u64::from_str_radix(bound, 16).ok());
                bounds.next().zip(bounds.next()).is_some_and(|(start, end)| (start..end).contains(&address))
            };
            let path =
                mappings.lines().find(holds_address).and_then(|mapping| mapping.find('/').map(|at| &mapping[at..]));
            Ok(path.map(PathBuf::from).filter(|path| path.exists()))
        }
        _ => Err(io::Error::other(format!("the preloaded library sent the malformed request {request:?}"))),
    }
}
