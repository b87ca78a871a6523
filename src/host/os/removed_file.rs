//! Frees the space of a large removed file a little at a time.
//!
//! The kernel frees a removed file when its last descriptor is closed, in one go. That takes long, and on a file system
//! that discards freed blocks, every other fsync on the device waits for it. So the file is first shortened in steps,
//! between which the other fsyncs get their turn.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};

use crate::without_stalling_runtime;

/// The largest folio in the page cache, in pages. Truncating a file inside a folio zeroes the rest of that folio, which
/// sendfile may still be sending. So a file is only truncated at multiples of this.
const STEP_PAGES: u64 = 2048;
/// Each file that waits to be freed holds a descriptor. Any further file is freed by whoever closes it.
const MAX_QUEUED_FILES: usize = 8;
/// The `fcntl` command that chooses the signal for a lease. The `libc` crate lacks it on most targets.
const F_SETSIG: i32 = 10;

static QUEUE: LazyLock<SyncSender<File>> = LazyLock::new(|| {
    let (sender, files) = sync_channel(MAX_QUEUED_FILES);
    // Without the thread every send fails, as if the queue were full.
    drop(std::thread::Builder::new().name("free-space".to_owned()).spawn(|| files.into_iter().for_each(free_in_steps)));
    sender
});

/// Call this before closing `file`. If that would free much space, another thread does so instead.
pub(super) fn before_close(file: &File) {
    let is_large_and_removed = file.metadata().is_ok_and(|metadata| metadata.nlink() == 0 && is_large(&metadata));
    if is_large_and_removed
        && let Ok(duplicate) = file.try_clone()
        && let Err(TrySendError::Full(duplicate) | TrySendError::Disconnected(duplicate)) = QUEUE.try_send(duplicate)
    {
        without_stalling_runtime(|| free_in_steps(duplicate));
    }
}

/// Like [`fs::remove_file`], but frees a large file in steps.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    let is_large = fs::symlink_metadata(path).is_ok_and(|metadata| is_large(&metadata));
    let file = is_large.then(|| OpenOptions::new().write(true).open(path));
    fs::remove_file(path)?;
    if let Some(Ok(file)) = file {
        free_in_steps(file);
    }
    Ok(())
}

/// Removes the large files in `folder`, and frees them in steps. A link to a folder is not followed.
pub(super) fn remove_large_files(folder: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(folder)?.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.metadata().is_ok_and(|metadata| is_large(&metadata)) {
            remove(&entry.path())?;
        }
    }
    Ok(())
}

fn step_bytes() -> u64 {
    STEP_PAGES * rustix::param::page_size() as u64
}

fn is_large(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.len() > step_bytes()
}

/// Shortens and closes `file`. A file that anybody could still read, through a hard link or another descriptor, is
/// closed without being shortened.
fn free_in_steps(file: File) {
    let Ok(metadata) = file.metadata() else { return };
    if metadata.nlink() > 0 || !is_only_open_here(&file) {
        return;
    }
    for step in (1..metadata.len().div_ceil(step_bytes())).rev() {
        // After an error, closing the file frees the rest.
        if file.set_len(step * step_bytes()).is_err() {
            return;
        }
    }
}

/// The kernel grants a write lease only on a file that nobody else has open, in this process or any other.
#[allow(unsafe_code, reason = "neither the standard library nor rustix has leases")]
fn is_only_open_here(file: &File) -> bool {
    // SAFETY: The descriptor is open, and each of the commands below takes an integer and touches no memory.
    let fcntl = |command, argument: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // Opening a leased file signals the holder. The default, SIGIO, would end the process, but SIGURG is ignored.
    fcntl(F_SETSIG, libc::SIGURG) && fcntl(libc::F_SETLEASE, libc::F_WRLCK) && fcntl(libc::F_SETLEASE, libc::F_UNLCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn large_file(path: &Path) -> File {
        let file = File::create(path).unwrap();
        file.set_len(3 * step_bytes() + 1).unwrap();
        file
    }

    /// Frees `file`, and returns the size that it had when it was closed.
    fn size_after_freeing(file: File) -> u64 {
        let duplicate = file.try_clone().unwrap();
        free_in_steps(file);
        duplicate.metadata().unwrap().len()
    }

    #[test]
    fn a_removed_file_is_shortened_before_it_is_closed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("segment");
        let file = large_file(&path);
        fs::remove_file(path).unwrap();
        assert_eq!(size_after_freeing(file), step_bytes());
    }

    #[test]
    fn a_file_that_is_being_read_or_has_a_hard_link_stays_whole() {
        let directory = tempfile::tempdir().unwrap();
        let [read, linked, link] = ["read", "linked", "link"].map(|name| directory.path().join(name));
        let size = large_file(&read).metadata().unwrap().len();
        let reader = File::open(&read).unwrap();
        remove(&read).unwrap();
        assert_eq!(reader.metadata().unwrap().len(), size);

        drop(large_file(&linked));
        fs::hard_link(&linked, &link).unwrap();
        remove(&linked).unwrap();
        assert_eq!(fs::metadata(link).unwrap().len(), size);
    }
}
