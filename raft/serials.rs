//! Noticing that a voter's journal has gone back.
//!
//! Each write to a journal has a serial number. The newest one is noted in two places that a fault in the journal does
//! not reach: a file outside the quorum's folder, and the same file on the other voters, who exchange what they know
//! with every Raft message. A voter whose journal is behind either has forgotten a vote or an entry that was counted.
//!
//! A serial is noted only once its write is synced. So the notes may be stale or missing without harm, and the file
//! needs no sync of its own.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Bug, Disk, DiskResult, File, Host, IoContext, OpenMode, watch};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{QuorumStatus, VoterId, format};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The file is padded to one sector, so that it can be overwritten on a full disk.
const MIN_FILE_BYTES: usize = 512;

/// The newest serial that each voter's journal is known to have reached.
pub type SerialMap = BTreeMap<VoterId, u64>;

pub struct JournalSerials {
    host: Host,
    path: PathBuf,
    voter: VoterId,
    state: Mutex<SerialsState>,
    /// Held while the file is written.
    file_lock: Mutex<()>,
    others_advanced: Notify,
    /// Becomes true once another voter knows of a later write than this voter's journal holds.
    pub rolled_back: watch::Sender<bool>,
}

struct SerialsState {
    known: SerialMap,
    /// The serial that the journal had when it was opened, until this voter first follows a leader or becomes one.
    ///
    /// Until then the voter announces no later serial, so any later one that it hears of is from a past that it has
    /// lost. From then on it ignores what others say of it, so that a copy of it cannot push it out.
    unconfirmed_serial: Option<u64>,
}

/// A file that is missing or unreadable says nothing.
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

    /// What to tell another voter.
    pub fn serials_to_announce(&self) -> SerialMap {
        let state = self.state.lock();
        let mut announced = state.known.clone();
        if let Some(serial) = state.unconfirmed_serial {
            announced.insert(self.voter, serial);
        }
        announced
    }

    /// Takes in another voter's announcement. Only the serials of the quorum's members are kept.
    pub fn merge(&self, announced: &SerialMap, status: &QuorumStatus) {
        if self.host.planted_bugs().has(Bug::VoterKeepsIdentity) {
            return;
        }
        let mut state = self.state.lock();
        let own = announced.get(&self.voter).copied();
        let went_back = state.unconfirmed_serial.zip(own).is_some_and(|(opened_at, reached)| reached > opened_at);
        let mut has_advanced = false;
        for (&voter, &serial) in announced {
            let is_kept = if voter == self.voter { went_back } else { status.addresses.contains_key(&voter) };
            if is_kept && state.known.get(&voter).is_none_or(|&known| serial > known) {
                state.known.insert(voter, serial);
                has_advanced = true;
            }
        }
        if status.addresses.contains_key(&self.voter) {
            state.known.retain(|voter, _| status.addresses.contains_key(voter));
        }
        drop(state);
        if went_back {
            self.rolled_back.send_if_different(true);
        }
        if has_advanced {
            self.others_advanced.notify_one();
        }
    }

    /// Fails once this voter's journal is known to have gone back, after which it takes part in nothing.
    pub fn require_intact(&self) -> io::Result<()> {
        if *self.rolled_back.borrow() { Err(io::Error::other("the voter's journal has gone back")) } else { Ok(()) }
    }

    /// For when this voter follows a leader or is one. Returns whether that is the first time since it was opened.
    pub fn confirm(&self) -> bool {
        self.state.lock().unconfirmed_serial.take().is_some()
    }

    /// For when a write to this voter's journal has been synced, and before it is acknowledged. Blocks.
    pub fn record_own_serial(&self, serial: u64) {
        self.state.lock().known.entry(self.voter).and_modify(|known| *known = serial.max(*known));
        self.save();
    }

    /// Writes down what is learnt of the other voters, for as long as it runs.
    pub async fn run_save_loop(self: Arc<Self>) {
        loop {
            self.others_advanced.notified().await;
            let serials = self.clone();
            self.host.blocking(move || serials.save()).await;
        }
    }

    /// Blocks.
    pub fn close(&self) {
        let synced = self.write().and_then(|file| file.fsync().during("sync", &self.path));
        if let Err(error) = synced.and_then(|()| self.host.disk.fsync_parent(&self.path)) {
            tracing::debug!("the journals' serials are not saved: {error}");
        }
    }

    /// After a failure the file is stale, and the next write tries again.
    fn save(&self) {
        if let Err(error) = self.write() {
            tracing::debug!("the journals' serials are not saved: {error}");
        }
    }

    fn write(&self) -> DiskResult<Arc<dyn File>> {
        let _saving = self.file_lock.lock();
        let mut bytes = format::frame(&self.known());
        bytes.resize(bytes.len().max(MIN_FILE_BYTES), 0);
        let file = self.host.disk.open(&self.path, OpenMode::CreateIfMissing).during("open", &self.path)?;
        file.write_all_at(&mut [IoSlice::new(&bytes)], 0).during("write", &self.path)?;
        Ok(file)
    }
}
