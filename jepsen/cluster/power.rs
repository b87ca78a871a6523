//! Simulates a power loss, by tracking what a node has flushed to its disk.
//!
//! The model is as strict as POSIX allows: an fsync of a file saves its content but not its name, and an fsync of a
//! directory saves its names but not their content. Everything else may be dropped, torn, or kept while an earlier
//! write is not.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SECTOR: usize = 512;

/// A copy in memory of what has been flushed in one node's data directory.
pub struct ShadowDisk {
    root: PathBuf,
    state: Mutex<ShadowState>,
}

#[derive(Default)]
struct ShadowState {
    /// By inode number.
    inodes: BTreeMap<u64, Inode>,
    fsyncs_begun: u64,
}

struct Inode {
    /// Keeping the file open keeps its inode number from being reused, and lets a deletion be undone.
    file: File,
    flushed: Content,
    /// The number of the fsync that `flushed` came from. Concurrent fsyncs may end out of order.
    fsync_number: u64,
}

/// The content of a file, or the inode number of each name in a directory.
#[derive(Clone, PartialEq)]
enum Content {
    /// `bytes` is followed by zeros up to `length`, so that a large sparse index is cheap to copy.
    File {
        bytes: Vec<u8>,
        length: u64,
    },
    Directory(BTreeMap<OsString, u64>),
}

/// What an fsync in progress will have saved if it succeeds.
pub struct PendingFsync {
    inode: u64,
    content: Content,
    fsync_number: u64,
}

impl ShadowDisk {
    pub fn new(root: &Path) -> io::Result<Self> {
        // Every file of every node is kept open, so raise the limit on open files as far as possible.
        let hard_limit = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
        Ok(Self { root: root.canonicalize()?, state: Mutex::default() })
    }

    /// Copies the current content of `path`, which is about to be flushed. Returns `None` if it is not on this disk.
    pub fn begin_fsync(&self, path: &Path) -> io::Result<Option<PendingFsync>> {
        let file = File::open(path)?;
        let mut state = self.state.lock();
        if !fs::read_link(path_of(&file))?.starts_with(&self.root) {
            return Ok(None);
        }
        state.fsyncs_begun += 1;
        let inode = state.keep_open(file)?;
        Ok(Some(PendingFsync { inode, content: state.current_content(inode)?, fsync_number: state.fsyncs_begun }))
    }

    /// Counts the copy as flushed, unless a later fsync of the same inode has already ended.
    pub fn end_fsync(&self, PendingFsync { inode, content, fsync_number }: PendingFsync) {
        if let Some(inode) = self.state.lock().inodes.get_mut(&inode).filter(|inode| inode.fsync_number < fsync_number)
        {
            inode.flushed = content;
            inode.fsync_number = fsync_number;
        }
    }

    pub fn has_seen_an_fsync(&self) -> bool {
        self.state.lock().fsyncs_begun > 0
    }

    /// Counts everything on the disk as flushed. Call this when the harness itself has laid out the files.
    pub fn mark_all_flushed(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.inodes.clear();
        let mut unvisited = vec![state.keep_open(File::open(&self.root)?)?];
        while let Some(number) = unvisited.pop() {
            let content = state.current_content(number)?;
            let fsync_number = state.fsyncs_begun;
            if let Content::Directory(entries) = &content {
                unvisited.extend(entries.values());
            }
            if let Some(inode) = state.inodes.get_mut(&number) {
                inode.flushed = content;
                inode.fsync_number = fsync_number;
            }
        }
        Ok(())
    }

    /// Applies a damaged byte to the flushed copy of a file too, so that a power loss does not undo the damage.
    pub fn persist_damage(&self, path: &Path, position: usize, byte: u8) -> io::Result<()> {
        let mut state = self.state.lock();
        let inode = state.inodes.get_mut(&fs::metadata(path)?.ino());
        if let Some(Inode { flushed: Content::File { bytes, .. }, .. }) = inode
            && let Some(flushed_byte) = bytes.get_mut(position)
        {
            *flushed_byte = byte;
        }
        Ok(())
    }

    /// Replaces the files of a dead node with what might survive a power loss. Returns by how many bytes they shrank.
    pub fn lose_power(&self, rng: &mut Rng) -> io::Result<u64> {
        let before = size_of_tree(&self.root)?;
        let survivors = self.root.with_extension("remains");
        self.state.lock().write_surviving_content(fs::metadata(&self.root)?.ino(), &survivors, rng)?;
        fs::remove_dir_all(&self.root)?;
        fs::rename(&survivors, &self.root)?;
        self.mark_all_flushed()?;
        Ok(before.saturating_sub(size_of_tree(&self.root)?))
    }
}

impl ShadowState {
    /// Starts tracking `file`, with nothing flushed, unless it is already tracked. Returns its inode number.
    fn keep_open(&mut self, file: File) -> io::Result<u64> {
        let metadata = file.metadata()?;
        let flushed = if metadata.is_dir() {
            Content::Directory(BTreeMap::new())
        } else {
            Content::File { bytes: Vec::new(), length: 0 }
        };
        self.inodes.entry(metadata.ino()).or_insert(Inode { file, flushed, fsync_number: 0 });
        Ok(metadata.ino())
    }

    /// Reads what an inode holds now, flushed or not.
    fn current_content(&mut self, inode: u64) -> io::Result<Content> {
        let file = &self.inodes[&inode].file;
        if file.metadata()?.is_file() {
            return read_sparse(file);
        }
        // Repeat until two listings agree. A listing is not atomic, and one that overlaps a rename could miss both
        // names.
        let directory = path_of(file);
        loop {
            let names = list_directory(&directory)?;
            let open = |name: &OsString| Ok((name.clone(), self.keep_open(File::open(directory.join(name))?)?));
            match names.keys().map(open).collect::<io::Result<_>>() {
                Ok(entries) if list_directory(&directory)? == names => return Ok(Content::Directory(entries)),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    /// Writes to `path` what survives of `inode` and, for a directory, of everything below it.
    fn write_surviving_content(&mut self, inode: u64, path: &Path, rng: &mut Rng) -> io::Result<()> {
        match surviving_content(self.current_content(inode)?, self.inodes[&inode].flushed.clone(), rng) {
            Content::File { bytes, length } => {
                let file = File::create_new(path)?;
                file.write_all_at(&bytes, 0)?;
                file.set_len(length)?;
            }
            Content::Directory(entries) => {
                fs::create_dir(path)?;
                for (name, inode) in entries {
                    self.write_surviving_content(inode, &path.join(name), rng)?;
                }
            }
        }
        Ok(())
    }
}

/// Decides what survives of one inode. Six times in ten, only the flushed content does. Otherwise, a file that was
/// appended to may get a zeroed sector (one in ten) or a torn tail (two in ten), and anything else is kept as it is. A
/// directory survives in one version or the other as a whole, so that a rename stays atomic.
fn surviving_content(current: Content, flushed: Content, rng: &mut Rng) -> Content {
    match (rng.u8(..10), current, &flushed) {
        (0..6, ..) => flushed,
        (roll @ 6..9, Content::File { mut bytes, length }, Content::File { bytes: old, length: old_length })
            if bytes.len() > old.len() && bytes.starts_with(old) =>
        {
            let tear = rng.usize(old.len()..bytes.len());
            if roll == 6 {
                let end = bytes.len().min((tear + 1).next_multiple_of(SECTOR));
                bytes[old.len().max(tear - tear % SECTOR)..end].fill(0);
                return Content::File { bytes, length };
            }
            bytes.truncate(tear);
            Content::File { bytes, length: (*old_length).max(tear as u64) }
        }
        (_, current, _) => current,
    }
}

/// Reads a file up to the end of its last data, leaving out a hole at its end.
fn read_sparse(file: &File) -> io::Result<Content> {
    let mut end = 0;
    while let Ok(hole) = seek(file, SeekFrom::Data(end)).and_then(|data| seek(file, SeekFrom::Hole(data))) {
        end = hole;
    }
    let mut bytes = vec![0; end as usize];
    let mut read = 0;
    // The node may truncate the file meanwhile, so the read can come up short.
    while let count @ 1.. = file.read_at(&mut bytes[read..], read as u64)? {
        read += count;
    }
    bytes.truncate(read);
    // Only a file that ends in a hole counts as longer than what was read. A file that has grown since the read must
    // not appear to end in zeros.
    let length = file.metadata()?.len();
    let ends_in_hole = seek(file, SeekFrom::Data(read as u64)).is_err();
    Ok(Content::File { bytes, length: if ends_in_hole { length.max(read as u64) } else { read as u64 } })
}

/// Returns the inode number of each name. The result is empty for a directory that has been removed.
fn list_directory(directory: &Path) -> io::Result<BTreeMap<OsString, u64>> {
    fs::read_dir(directory)?.map(|entry| entry.map(|entry| (entry.file_name(), entry.ino()))).collect()
}

fn size_of_tree(path: &Path) -> io::Result<u64> {
    if path.is_dir() {
        list_directory(path)?.keys().map(|name| size_of_tree(&path.join(name))).sum()
    } else {
        Ok(fs::metadata(path)?.len())
    }
}

/// A path that reaches an open file even after it has been renamed or deleted.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Runs `script` and a power loss with many seeds, and returns every content that the file `a` ends up with.
    fn outcomes(script: impl Fn(&Path, &dyn Fn(&str))) -> BTreeSet<Option<String>> {
        let outcome = |seed| {
            let scratch = tempfile::tempdir().unwrap();
            let root = scratch.path().join("node");
            fs::create_dir(&root).unwrap();
            let disk = ShadowDisk::new(&root).unwrap();
            disk.mark_all_flushed().unwrap();
            script(&root, &|name| disk.end_fsync(disk.begin_fsync(&root.join(name)).unwrap().unwrap()));
            disk.lose_power(&mut Rng::with_seed(seed)).unwrap();
            fs::read_to_string(root.join("a")).ok()
        };
        (0..200).map(outcome).collect()
    }

    fn existing(contents: &[&str]) -> BTreeSet<Option<String>> {
        contents.iter().map(|content| Some(content.to_string())).collect()
    }

    #[test]
    fn flushed_bytes_stay_and_later_ones_are_dropped_torn_zeroed_or_kept() {
        let found = outcomes(|root, fsync| {
            fs::write(root.join("a"), "12").unwrap();
            fsync("a");
            fsync(".");
            fs::write(root.join("a"), "1234").unwrap();
        });
        assert_eq!(found, existing(&["12", "123", "1234", "12\0\0"]));
    }

    #[test]
    fn a_flushed_file_may_lose_its_name() {
        let found = outcomes(|root, fsync| {
            fs::write(root.join("a"), "1").unwrap();
            fsync("a");
        });
        assert_eq!(found, BTreeSet::from([None, Some("1".to_owned())]));
    }

    #[test]
    fn a_rename_is_atomic_and_lasts_once_its_directory_is_flushed() {
        for (last_flushed, expected) in [("a", existing(&["old", "new"])), (".", existing(&["new"]))] {
            let found = outcomes(|root, fsync| {
                fs::write(root.join("a"), "old").unwrap();
                fsync("a");
                fsync(".");
                fs::write(root.join("b"), "new").unwrap();
                fsync("b");
                fs::rename(root.join("b"), root.join("a")).unwrap();
                fsync(last_flushed);
            });
            assert_eq!(found, expected);
        }
    }
}
