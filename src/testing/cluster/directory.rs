//! The directory in which a local cluster keeps its nodes' settings, logs and data.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const LOCK_FILE: &str = "cluster.lock";
/// The file that a node locks in its data directory.
const NODE_LOCK_FILE: &str = ".lock";
const CHAOS_DIRECTORY: &str = ".floodmark-chaos";
const TEMPORARY_PREFIX: &str = "floodmark-cluster-";
/// The file that marks a directory as temporary. It holds the directory's path, so a copy of the directory is not
/// marked.
const TEMPORARY_MARK: &str = "temporary";

/// A cluster's directory, locked against other clusters.
///
/// The nodes watch the lock and stop when it is released, so none of them outlives this process.
pub struct ClusterDirectory {
    path: PathBuf,
    is_temporary: bool,
    _lock: File,
}

impl ClusterDirectory {
    /// Opens a directory that is kept from one run to the next. It must be new, or hold a cluster of `node_count` nodes.
    pub fn open(path: &Path, node_count: u16) -> Result<Self> {
        let path = std::path::absolute(path)?;
        require_valid_in_settings(&path)?;
        let cannot_use = || format!("cannot use the data directory {}", path.display());
        fs::create_dir_all(&path).with_context(cannot_use)?;
        let lock = File::create(path.join(LOCK_FILE)).with_context(cannot_use)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "the data directory {} is in use by another cluster; stop it, or pass --temp or another --data-dir",
                path.display()
            ),
            locked => locked.with_context(cannot_use)?,
        }
        // Someone who names the directory of a killed temporary cluster wants its data.
        if is_marked_temporary(&path) {
            fs::remove_file(path.join(TEMPORARY_MARK)).with_context(cannot_use)?;
        }

        let directory = Self { path, is_temporary: false, _lock: lock };
        let existing = (1..).take_while(|&id| directory.settings_file(id).exists()).count();
        ensure!(
            existing == 0 || existing == usize::from(node_count),
            "the data directory {} holds a cluster of {existing} nodes; use --nodes {existing}, or another --data-dir",
            directory.path.display()
        );
        Ok(directory)
    }

    /// Creates a directory that only this user can enter, and that is removed at the end. Also removes the directories
    /// of earlier temporary clusters that were killed before they could do so.
    pub fn create_temporary() -> Result<Self> {
        let mut parent = std::env::temp_dir();
        // Other programs take an empty `TMPDIR` as unset.
        if parent.as_os_str().is_empty() {
            parent = PathBuf::from("/tmp");
        }
        let cannot_create = || format!("cannot create a temporary directory in {}", parent.display());
        let parent = parent.canonicalize().with_context(cannot_create)?;
        require_valid_in_settings(&parent)?;
        remove_abandoned_directories(&parent);

        let create = || -> io::Result<Self> {
            let mut builder = tempfile::Builder::new();
            let created =
                builder.prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(&parent)?;
            let lock = File::create(created.path().join(LOCK_FILE))?;
            // Lock before marking: another cluster removes a directory that is marked and not locked.
            lock.lock()?;
            fs::write(created.path().join(TEMPORARY_MARK), created.path().as_os_str().as_encoded_bytes())?;
            Ok(Self { path: created.keep(), is_temporary: true, _lock: lock })
        };
        create().with_context(cannot_create)
    }

    /// Removes a temporary directory, and from any other what only a running cluster needs. The nodes must have stopped.
    pub fn clean_up(&self) -> Result<()> {
        if self.is_temporary { remove_if_exists(&self.path) } else { self.remove_chaos_directory() }
    }

    pub fn remove_chaos_directory(&self) -> Result<()> {
        remove_if_exists(&chaos_directory(&self.path))
    }

    /// Whether some process runs a node in this node's data directory. The check takes the lock for a moment, so the
    /// node must not be started meanwhile.
    pub fn is_node_locked(&self, id: u16) -> bool {
        let lock = File::open(self.data_directory(id).join(NODE_LOCK_FILE));
        lock.is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Deletes all the data of a node that is down.
    pub fn wipe_data_directory(&self, id: u16) -> Result<()> {
        let path = self.data_directory(id);
        // The lock is held until the data is gone.
        let lock = File::open(path.join(NODE_LOCK_FILE));
        let is_in_use = lock.as_ref().is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)));
        ensure!(!is_in_use, "{} is in use by a node that was started by hand; stop that first", path.display());
        remove_if_exists(&path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_temporary(&self) -> bool {
        self.is_temporary
    }

    pub fn lock_file(&self) -> PathBuf {
        self.path.join(LOCK_FILE)
    }

    pub fn settings_file(&self, id: u16) -> PathBuf {
        self.path.join(format!("node-{id}.properties"))
    }

    /// The file that receives a node's output.
    pub fn log_file(&self, id: u16) -> PathBuf {
        self.path.join(format!("node-{id}.log"))
    }

    /// A node's `log.dirs`.
    pub fn data_directory(&self, id: u16) -> PathBuf {
        self.path.join(format!("node-{id}"))
    }
}

impl Drop for ClusterDirectory {
    /// This covers a cluster that fails before it has started.
    fn drop(&mut self) {
        if self.is_temporary {
            // The error that is being reported matters more. The next temporary cluster removes what is left.
            let _ = self.clean_up();
        }
    }
}

/// The directory for the chaos controls' secret and counters, within a cluster's directory.
pub fn chaos_directory(cluster_directory: &Path) -> PathBuf {
    cluster_directory.join(CHAOS_DIRECTORY)
}

fn remove_if_exists(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", directory.display())),
    }
}

/// `log.dirs` is text, and a comma in it separates two directories.
fn require_valid_in_settings(path: &Path) -> Result<()> {
    let is_valid = path.to_str().is_some_and(|path| !path.contains(','));
    ensure!(is_valid, "{} must be UTF-8 and have no comma", path.display());
    Ok(())
}

fn is_marked_temporary(directory: &Path) -> bool {
    let Ok(real_path) = directory.canonicalize() else { return false };
    fs::read(directory.join(TEMPORARY_MARK)).is_ok_and(|mark| mark == real_path.as_os_str().as_encoded_bytes())
}

/// Removes this user's temporary cluster directories whose cluster is gone.
fn remove_abandoned_directories(parent: &Path) {
    // No error here is a reason not to start a cluster. Another new cluster may be removing the same directory.
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let _ = remove_if_abandoned(&entry);
    }
}

fn remove_if_abandoned(entry: &fs::DirEntry) -> io::Result<()> {
    if !entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()) {
        return Ok(());
    }
    // This does not follow a symbolic link.
    let metadata = entry.metadata()?;
    if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let path = entry.path();
    // A directory that is not temporary is never locked from here, since that could keep its own cluster from starting.
    if !is_marked_temporary(&path) {
        return Ok(());
    }
    let lock = File::options().write(true).open(path.join(LOCK_FILE))?;
    // The mark is read again, because `ClusterDirectory::open` may have removed it while it had the lock.
    if lock.try_lock().is_ok() && is_marked_temporary(&path) {
        fs::remove_dir_all(&path)?;
    }
    Ok(())
}
