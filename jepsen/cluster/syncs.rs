//! Sees a node's syncs from outside, through a library that is preloaded into it.
//!
//! For each sync the node connects and names what it is about to sync, and waits while that is copied. It says so again
//! if the real call has succeeded, and only then does the copy count as being on the disk.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Result, bail, ensure};

use super::power::Disk;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sync_shim.so"));

pub struct Shim {
    library: PathBuf,
    socket: String,
    failure: Arc<OnceLock<io::Error>>,
}

impl Shim {
    pub fn install(scratch: &Path, name: &str, disk: Arc<Disk>) -> Result<Self> {
        let (library, socket) = (scratch.join(format!("{name}.so")), scratch.join(format!("{name}.socket")));
        let can_be_preloaded = !library.to_string_lossy().contains([' ', ':']);
        ensure!(
            can_be_preloaded,
            "nothing can be preloaded from {}: set TMPDIR to a path with no space or colon",
            scratch.display()
        );
        fs::write(&library, LIBRARY)?;
        let shim = Self { library, socket: socket.display().to_string(), failure: Arc::default() };
        let (listener, failure) = (UnixListener::bind(&shim.socket)?, shim.failure.clone());
        thread::spawn(move || {
            loop {
                match listener.accept() {
                    Ok((node, _)) => {
                        let (disk, failure) = (disk.clone(), failure.clone());
                        thread::spawn(move || observe(&node, &disk).map_err(|error| failure.set(error)));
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

/// The node may be killed at any point, which is no failure: its sync then never returned.
fn observe(mut node: &UnixStream, disk: &Disk) -> io::Result<()> {
    let mut lines = BufReader::new(node).lines().map_while(Result::ok);
    let Some(request) = lines.next() else { return Ok(()) };
    let copy = path_of(&request).and_then(|path| path.map_or(Ok(None), |path| disk.begin_sync(&path)));
    if node.write_all(b".").is_ok() && lines.next().is_some() {
        copy?.into_iter().for_each(|copy| disk.end_sync(copy));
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
