//! Sees and delays a node's syncs from outside, through a library that is preloaded into it.
//!
//! For each sync the node connects and names what it is about to sync, and waits while that is copied. It says so again
//! if the real call has succeeded, and only then does the copy count as being on the disk.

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

pub struct FsyncShim {
    library: PathBuf,
    socket: String,
    failure: Arc<OnceLock<io::Error>>,
    delay: Arc<FsyncDelay>,
}

#[derive(Default)]
struct FsyncDelay {
    /// The sum of the slowdowns that are in force.
    ms: AtomicU64,
    delayed_fsyncs: AtomicU64,
}

/// It ends when this is dropped.
pub struct Slowdown {
    delay: Arc<FsyncDelay>,
    ms: u64,
    delayed_before: u64,
}

impl FsyncShim {
    pub fn install(scratch: &Path, name: &str, disk: Option<Arc<ShadowDisk>>) -> Result<Self> {
        let (library, socket) = (scratch.join(format!("{name}.so")), scratch.join(format!("{name}.socket")));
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
        let (listener, failure) = (UnixListener::bind(&shim.socket)?, shim.failure.clone());
        thread::spawn(move || {
            loop {
                match listener.accept() {
                    Ok((node, _)) => {
                        let (disk, failure) = (disk.clone(), failure.clone());
                        let delay = delay.clone();
                        thread::spawn(move || {
                            observe_fsync(&node, disk.as_deref(), &delay).map_err(|error| failure.set(error))
                        });
                    }
                    Err(error) => return failure.set(error),
                }
            }
        });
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

    /// Fails if a sync has been missed.
    pub fn check(&self) -> Result<()> {
        if let Some(error) = self.failure.get() {
            bail!(
                "a sync could not be observed: {error}. Each file of each node is kept open, so a long run may need a higher ulimit -n"
            );
        }
        Ok(())
    }
}

impl Slowdown {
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

/// The node may be killed at any point, which is no failure: its sync then never returned.
fn observe_fsync(mut node: &UnixStream, disk: Option<&ShadowDisk>, delay: &FsyncDelay) -> io::Result<()> {
    let mut lines = BufReader::new(node).lines().map_while(Result::ok);
    let Some(request) = lines.next() else { return Ok(()) };
    let copy =
        path_of(&request).and_then(|path| path.zip(disk).map_or(Ok(None), |(path, disk)| disk.begin_fsync(&path)));
    // After the copy, since a slow sync need not save what is written while it lasts.
    delay.wait();
    if node.write_all(b".").is_ok() && lines.next().is_some() {
        if let Some((copy, disk)) = copy?.zip(disk) {
            disk.end_fsync(copy);
        }
        let _ = node.write_all(b".");
    }
    Ok(())
}

/// `request` is `file`, a process and a descriptor, or `mapping`, a process and an address.
fn path_of(request: &str) -> io::Result<Option<PathBuf>> {
    let hex = |digits| u64::from_str_radix(digits, 16).map_err(io::Error::other);
    match request.split(' ').collect::<Vec<_>>()[..] {
        ["file", process, descriptor] => Ok(Some(format!("/proc/{process}/fd/{}", hex(descriptor)?).into())),
        ["mapping", process, address] => {
            let (address, mappings) = (hex(address)?, fs::read_to_string(format!("/proc/{process}/maps"))?);
            let holds_address = |mapping: &&str| {
                let mut bounds = mapping.split(['-', ' ']).map_while(|bound| u64::from_str_radix(bound, 16).ok());
                bounds.next().zip(bounds.next()).is_some_and(|(start, end)| (start..end).contains(&address))
            };
            let path =
                mappings.lines().find(holds_address).and_then(|mapping| mapping.find('/').map(|at| &mapping[at..]));
            Ok(path.map(PathBuf::from).filter(|path| path.exists()))
        }
        _ => Err(io::Error::other(format!("the shim said {request:?}"))),
    }
}
