//! Detects that a voter's journal has rolled back: that it was truncated, or replaced by an older copy.
//!
//! Each write to a journal has a serial number. The newest is recorded in two places that a fault in the journal does
//! not reach: a file outside the quorum's folder, and the same file on the other voters, which exchange the serials
//! that they know in every Raft message. A voter whose journal is behind either record has forgotten a vote or an entry
//! that others have counted.
//!
//! A serial is recorded only after its write is flushed. So a stale or missing record never raises a false alarm, and
//! the file needs no fsync of its own.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_host::{Disk, DiskResult, File, Host, IoContext, OpenMode, watch};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{QuorumStatus, VoterId, format};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The file is padded to one sector, so that it can be overwritten on a full disk.
const MIN_FILE_BYTES: usize = 512;

/// The newest serial that each voter's journal is known to have reached.
pub type SerialMap = BTreeMap<VoterId, u64>;

/// The serials that this voter knows, for itself and for the other members, and the file that stores them.
pub struct JournalSerials {
    host: Host,
    path: PathBuf,
    voter: VoterId,
    state: Mutex<SerialsState>,
    /// Held while the file is written.
    file_lock: Mutex<()>,
    /// Wakes [`Self::run_save_loop`] when another voter's announcement has raised a serial.
    others_advanced: Notify,
    /// Becomes true once another voter knows of a later write than this voter's journal holds.
    pub rolled_back: watch::Sender<bool>,
}

struct SerialsState {
    known: SerialMap,
    /// The serial that the journal had when it was opened. It is cleared when this voter first follows a leader or
    /// becomes one.
    ///
    /// Until then the voter announces no later serial, so any later one that it hears of must be from writes that it
    /// has lost. Afterwards it ignores what others say about its own serial, so that a second process running on a copy
    /// of its files cannot push it out of the quorum.
    unconfirmed_serial: Option<u64>,
}

/// Reads the serials file. A missing or unreadable file yields an empty map, which is safe.
pub fn load(disk: &(dyn Disk + 'static), path: &Path) -> SerialMap {
    let bytes = disk.read(path, MAX_FILE_BYTES).ok().flatten().unwrap_or_default();
    format::unframe(&bytes).and_then(|(content, _)| format::decode(content).ok()).unwrap_or_default()
}

impl JournalSerials {
    pub fn new(host: &Host, path: &Path, voter: VoterId, serial: u64, mut known: SerialMap) -> Arc<Self> {
        known.insert(voter, serial);
        Arc::new(Self {
            host: host.clone(),
            path: path.to_owned(),
            voter,
            state: Mutex::new(SerialsState { known, unconfirmed_serial: Some(serial) }),
            file_lock: Mutex::default(),
            others_advanced: Notify::new(),
            rolled_back: watch::Sender::new(false),
        })
    }

    pub fn known(&self) -> SerialMap {
        self.state.lock().known.clone()
    }

    /// The serials to send to another voter.
    pub fn serials_to_announce(&self) -> SerialMap {
        let state = self.state.lock();
        let mut announced = state.known.clone();
        if let Some(serial) = state.unconfirmed_serial {
            announced.insert(self.voter, serial);
        }
        announced
    }

    /// Merges in the serials that another voter has announced, and detects a rollback of this voter's journal. Only the
    /// serials of the quorum's members are kept.
    pub fn merge(&self, announced: &SerialMap, status: &QuorumStatus) {
        if self.host.planted_bugs().has(Bug::VoterKeepsIdentity) {
            return;
        }
        let mut state = self.state.lock();
        let announced_own = announced.get(&self.voter).copied();
        let has_rolled_back =
            state.unconfirmed_serial.zip(announced_own).is_some_and(|(opened_at, reached)| reached > opened_at);
        let mut has_advanced = false;
        for (&voter, &serial) in announced {
            let is_kept = if voter == self.voter { has_rolled_back } else { status.addresses.contains_key(&voter) };
            if is_kept && state.known.get(&voter).is_none_or(|&known| serial > known) {
                state.known.insert(voter, serial);
                has_advanced = true;
            }
        }
        if status.addresses.contains_key(&self.voter) {
            state.known.retain(|voter, _| status.addresses.contains_key(voter));
        }
        drop(state);
        if has_rolled_back {
            self.rolled_back.send_if_different(true);
        }
        if has_advanced {
            self.others_advanced.notify_one();
        }
    }

    /// Fails once this voter's journal is known to have rolled back. The voter must then take no part in the quorum.
    pub fn require_intact(&self) -> io::Result<()> {
        if *self.rolled_back.borrow() { Err(io::Error::other("the voter's journal has rolled back")) } else { Ok(()) }
    }

    /// Call this when this voter follows a leader or is one. Returns whether it is the first call since the journal was
    /// opened.
    pub fn confirm(&self) -> bool {
        self.state.lock().unconfirmed_serial.take().is_some()
    }

    /// Records and saves this voter's newest serial. Call this after the write is flushed, and before it is
    /// acknowledged. Blocks on the disk.
    pub fn record_own_serial(&self, serial: u64) {
        if let Some(known) = self.state.lock().known.get_mut(&self.voter) {
            *known = serial.max(*known);
        }
        self.save();
    }

    /// Saves the file whenever another voter's serial has risen. Never returns.
    pub async fn run_save_loop(self: Arc<Self>) {
        loop {
            self.others_advanced.notified().await;
            let serials = self.clone();
            self.host.blocking(move || serials.save()).await;
        }
    }

    /// Saves and fsyncs the file. Blocks on the disk.
    pub fn close(&self) {
        let flushed = self.write().and_then(|file| file.fsync().during_fsync(&self.path));
        if let Err(error) = flushed.and_then(|()| self.host.disk.fsync_parent(&self.path)) {
            tracing::debug!("could not save the journal serials: {error}");
        }
    }

    /// Saves the file without an fsync. After a failure it is merely stale, and the next save tries again.
    fn save(&self) {
        if let Err(error) = self.write() {
            tracing::debug!("could not save the journal serials: {error}");
        }
    }

    fn write(&self) -> DiskResult<Arc<dyn File>> {
        let _guard = self.file_lock.lock();
        let mut bytes = format::frame(&self.known());
        bytes.resize(bytes.len().max(MIN_FILE_BYTES), 0);
        let file = self.host.disk.open(&self.path, OpenMode::CreateIfMissing).during("open", &self.path)?;
        file.write_all_at(&mut [IoSlice::new(&bytes)], 0).during("write", &self.path)?;
        Ok(file)
    }
}
