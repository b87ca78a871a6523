//! Files and directories, as traits that both the real disk and the simulator implement.
//!
//! Every call may block. Run fsyncs off the async threads, in [`Host::blocking`](crate::Host::blocking) or a disk job.

use std::any::Any;
use std::fmt;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

/// A file system.
pub trait Disk: Send + Sync {
    /// Opens a file for reading and writing.
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Arc<dyn File>>;
    fn create_dir_all(&self, path: &Path) -> io::Result<()>;
    /// Returns the names in a directory, sorted.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn remove_dir_all(&self, path: &Path) -> io::Result<()>;
    /// Makes the creations, renames and removals in a directory durable.
    fn fsync_dir(&self, path: &Path) -> io::Result<()>;
    /// Makes `path`'s own entry in `parent` durable.
    fn fsync_entry(&self, parent: &Path, _path: &Path) -> io::Result<()> {
        self.fsync_dir(parent)
    }
    /// Takes an exclusive lock, or fails with [`io::ErrorKind::WouldBlock`] if another process holds it.
    fn lock(&self, path: &Path) -> io::Result<FileLock>;
    /// Returns the total and free space of the file system that holds `path`.
    fn space(&self, path: &Path) -> io::Result<DiskSpace>;
    /// Identifies the file that `path` currently names.
    fn file_id(&self, path: &Path) -> io::Result<FileId>;

    /// Identifies the mount that holds `path`, by a number that no other mount has had since the machine started.
    /// Returns `None` if the system has no such number.
    ///
    /// Remounting a file system loses its page cache, as a restart of the machine does.
    fn mount_id(&self, _path: &Path) -> Option<u64> {
        None
    }

    /// Creates or empties a file whose writes bypass the page cache where they can. They still need an fsync.
    ///
    /// A write may put zeros after its last byte, up to the next multiple of 4 KiB. No write may begin before the last
    /// one that had anything but zeros.
    fn create_direct(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.open(path, OpenMode::Replace)
    }

    /// How many threads should work on one directory at once, when nothing else needs the machine. The simulator has
    /// only one, so that its runs can be replayed.
    fn parallelism(&self) -> usize {
        1
    }

    /// Keeps users other than the owner and the group out of a directory.
    fn keep_others_out(&self, _directory: &Path) -> io::Result<()> {
        Ok(())
    }

    /// How many files and sockets the process may have open.
    fn max_descriptors(&self) -> usize {
        1 << 20
    }
}

/// The capacity of a file system, and how much of it this process can still use.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

/// Distinguishes a file from every other file that exists at the same time, whatever their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// An open file. Reads and writes name their position, so threads can share one handle.
pub trait File: Send + Sync {
    fn id(&self) -> io::Result<FileId>;
    fn size(&self) -> io::Result<u64>;
    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Like `read_exact_at`, but fails with [`io::ErrorKind::WouldBlock`] instead of waiting for the device.
    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn fsync(&self) -> io::Result<()>;
    /// Preallocates space so that the file can grow to `size` even on a full disk, where the system allows that.
    fn reserve(&self, size: u64) -> io::Result<()>;
    /// Evicts the file's clean pages from the page cache, so that the next read shows what the device really holds.
    fn drop_cache(&self) -> io::Result<()>;
    /// The descriptor that sendfile can read from, if the file has one.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Whether [`Disk::open`] creates or empties the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// Fails if the file does not exist.
    Existing,
    CreateIfMissing,
    /// Creates the file, or empties it.
    Replace,
}

/// An exclusive lock on a file, released when this value is dropped.
pub type FileLock = Box<dyn Any + Send + Sync>;

impl dyn Disk {
    /// Reads a whole file, or returns `None` if it does not exist. A file over `limit` bytes is reported as damaged.
    pub fn read(&self, path: &Path, limit: u64) -> DiskResult<Option<Vec<u8>>> {
        let file = match self.open(path, OpenMode::Existing) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.during("open", path)?,
        };
        let size = file.size().during("read", path)?;
        if size > limit {
            return Err(DiskError::damaged(path, format!("it holds {size} bytes, over the limit of {limit}")));
        }
        let mut content = vec![0; size as usize];
        file.read_exact_at(&mut content, 0).during("read", path)?;
        Ok(Some(content))
    }

    /// Replaces a file so that a crash at any point leaves either the old content or the new.
    pub fn replace(&self, path: &Path, content: &[u8]) -> DiskResult<()> {
        let mut temporary = path.as_os_str().to_owned();
        temporary.push(".tmp");
        let temporary = PathBuf::from(temporary);
        let file = self.open(&temporary, OpenMode::Replace).during("create", &temporary)?;
        file.write_all_at(&mut [IoSlice::new(content)], 0).during("write", &temporary)?;
        file.fsync().during_fsync(&temporary)?;
        self.rename(&temporary, path).during("replace", path)?;
        self.fsync_parent(path)
    }

    /// Removes a file that may not exist.
    pub fn remove_if_exists(&self, path: &Path) -> DiskResult<()> {
        match self.remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.during("remove", path),
        }
    }

    /// Fsyncs the directory that holds `path`, so that the file's creation, rename or removal survives a crash.
    pub fn fsync_parent(&self, path: &Path) -> DiskResult<()> {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        self.fsync_entry(parent, path).during_fsync(parent)
    }
}

/// Whether an error of this kind goes away once the disk has free space again.
pub fn is_disk_full(kind: io::ErrorKind) -> bool {
    matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// The errors by which a file system reports a failed device, or corruption of its own structures or checksums.
const CORRUPTION_ERRNOS: &[Errno] = &[
    Errno::IO,
    Errno::BADMSG,
    Errno::NODATA,
    #[cfg(target_os = "linux")]
    Errno::UCLEAN,
];

/// The errors that mean a directory can no longer be used: it is read-only, forbidden, unmounted, or on a lost server.
const UNREACHABLE_ERRNOS: &[Errno] = &[
    Errno::ROFS,
    Errno::ACCESS,
    Errno::PERM,
    Errno::NODEV,
    Errno::NXIO,
    Errno::NOTDIR,
    Errno::STALE,
    Errno::NOTCONN,
    Errno::SHUTDOWN,
    Errno::TIMEDOUT,
];

/// The action of a [`DiskError`] that comes from an fsync.
const FSYNC: &str = "sync";

pub type DiskResult<T> = Result<T, DiskError>;

/// A failed disk operation, with the path of the file involved.
#[derive(Clone, Debug)]
pub struct DiskError {
    /// The operation, as a verb that completes "cannot ...".
    action: &'static str,
    path: PathBuf,
    cause: Arc<io::Error>,
    /// What the operator can do about the error.
    advice: Option<String>,
}

impl DiskError {
    /// An error for a file that could be read, but does not hold what it should.
    pub fn damaged(path: &Path, problem: impl fmt::Display) -> Self {
        let cause = Arc::new(io::Error::new(io::ErrorKind::InvalidData, problem.to_string()));
        Self { action: "use", path: path.to_owned(), cause, advice: None }
    }

    /// Appends to the message what the operator can do about the error.
    #[must_use]
    pub fn with_advice(self, advice: &str) -> Self {
        Self { advice: Some(advice.to_owned()), ..self }
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_full(&self) -> bool {
        is_disk_full(self.kind())
    }

    /// Whether stored bytes are wrong, missing or unreadable, as opposed to the system being short of something.
    pub fn is_damage(&self) -> bool {
        matches!(self.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound)
            || self.has_errno_in(CORRUPTION_ERRNOS)
    }

    /// Whether the file is gone, or is not the one that was written.
    pub fn is_missing_or_replaced(&self) -> bool {
        matches!(self.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData)
    }

    /// Whether the directory as a whole has stopped working, as when its device has died or been made read-only.
    pub fn is_directory_failure(&self) -> bool {
        self.is_failed_fsync() || self.has_errno_in(CORRUPTION_ERRNOS) || self.has_errno_in(UNREACHABLE_ERRNOS)
    }

    fn has_errno_in(&self, errors: &[Errno]) -> bool {
        Errno::from_io_error(&self.cause).is_some_and(|errno| errors.contains(&errno))
    }

    /// Whether an fsync itself failed. That must never be retried: the kernel may have marked the pages clean, so a
    /// second fsync would succeed without writing them.
    pub fn is_failed_fsync(&self) -> bool {
        // An fsync of a directory begins by opening it. If that step fails, no write has been lost.
        let open_failed = matches!(Errno::from_io_error(&self.cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOENT));
        self.action == FSYNC && !open_failed
    }
}

impl fmt::Display for DiskError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {} {}: {}", self.action, self.path.display(), self.cause)?;
        self.advice.as_ref().map_or(Ok(()), |advice| write!(formatter, "; {advice}"))
    }
}

impl std::error::Error for DiskError {}

impl From<DiskError> for io::Error {
    fn from(error: DiskError) -> Self {
        Self::new(error.kind(), error)
    }
}

/// Converts an [`io::Result`] into a [`DiskResult`].
pub trait IoContext<T> {
    /// Attaches the failed action (a verb, such as `"read"`) and the file's path to an error.
    fn during(self, action: &'static str, path: &Path) -> DiskResult<T>;

    /// Marks an error as that of an fsync, so that [`DiskError::is_failed_fsync`] recognizes it.
    fn during_fsync(self, path: &Path) -> DiskResult<T>
    where
        Self: Sized,
    {
        self.during(FSYNC, path)
    }
}

impl<T> IoContext<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> DiskResult<T> {
        self.map_err(|cause| DiskError { action, path: path.to_owned(), cause: Arc::new(cause), advice: None })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_corrupt_or_lost_file_system_fails_the_directory_and_a_shortage_does_not() {
        let fails_directory = |errno: &Errno| {
            let failure: io::Result<()> = Err((*errno).into());
            failure.during("write", Path::new("file")).unwrap_err().is_directory_failure()
        };
        assert!([Errno::IO, Errno::UCLEAN, Errno::BADMSG, Errno::STALE, Errno::ROFS].iter().all(fails_directory));
        assert!(![Errno::NOSPC, Errno::DQUOT, Errno::MFILE, Errno::NOMEM].iter().any(fails_directory));
    }
}
