//! What a node's disk would hold if its power went now.
//!
//! This is as strict as POSIX allows: syncing a file saves its content and not its name, and syncing a directory saves
//! its names and not their content. All else may be dropped, torn, or kept while something earlier is not.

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

pub struct ShadowDisk {
    root: PathBuf,
    state: Mutex<ShadowState>,
}

#[derive(Default)]
struct ShadowState {
    inodes: BTreeMap<u64, Inode>,
    fsyncs_begun: u64,
}

struct Inode {
    /// While it is open its number is not reused, and a deletion can be undone.
    file: File,
    flushed: Content,
    /// Which sync that came from. They may end out of order.
    fsync_number: u64,
}

#[derive(Clone, PartialEq)]
enum Content {
    /// Zeros follow the bytes up to the length, so that a large sparse index is cheap to copy.
    File {
        bytes: Vec<u8>,
        length: u64,
    },
    Directory(BTreeMap<OsString, u64>),
}

/// What a sync will have saved, if it succeeds.
pub struct PendingFsync {
    inode: u64,
    content: Content,
    fsync_number: u64,
}

impl ShadowDisk {
    pub fn new(root: &Path) -> io::Result<Self> {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        Ok(Self { root: root.canonicalize()?, state: Mutex::default() })
    }

    /// `None` for a file that is not on this disk.
    pub fn begin_fsync(&self, path: &Path) -> io::Result<Option<PendingFsync>> {
        let (file, mut state) = (File::open(path)?, self.state.lock());
        if !fs::read_link(path_of(&file))?.starts_with(&self.root) {
            return Ok(None);
        }
        state.fsyncs_begun += 1;
        let inode = state.keep_open(file)?;
        Ok(Some(PendingFsync { inode, content: state.current_content(inode)?, fsync_number: state.fsyncs_begun }))
    }

    pub fn end_fsync(&self, PendingFsync { inode, content, fsync_number: sync }: PendingFsync) {
        if let Some(inode) = self.state.lock().inodes.get_mut(&inode).filter(|inode| inode.fsync_number < sync) {
            (inode.flushed, inode.fsync_number) = (content, sync);
        }
    }

    pub fn has_seen_an_fsync(&self) -> bool {
        self.state.lock().fsyncs_begun > 0
    }

    /// For when the harness itself has laid out the files.
    pub fn mark_all_flushed(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.inodes.clear();
        let mut due = vec![state.keep_open(File::open(&self.root)?)?];
        while let Some(number) = due.pop() {
            let (content, sync) = (state.current_content(number)?, state.fsyncs_begun);
            if let Content::Directory(entries) = &content {
                due.extend(entries.values());
            }
            state.inodes.entry(number).and_modify(|inode| (inode.flushed, inode.fsync_number) = (content, sync));
        }
        Ok(())
    }

    /// Makes damage to a file last through a power cut, where that part has been synced.
    pub fn persist_damage(&self, path: &Path, position: usize, byte: u8) -> io::Result<()> {
        if let Some(Inode { flushed: Content::File { bytes, .. }, .. }) =
            self.state.lock().inodes.get_mut(&fs::metadata(path)?.ino())
        {
            bytes.get_mut(position).into_iter().for_each(|synced| *synced = byte);
        }
        Ok(())
    }

    /// Replaces the files of a dead node with what might be left of them. Returns by how many bytes they have shrunk.
    pub fn lose_power(&self, rng: &mut Rng) -> io::Result<u64> {
        let (before, remains) = (size_of_tree(&self.root)?, self.root.with_extension("remains"));
        self.state.lock().write_surviving_content(fs::metadata(&self.root)?.ino(), &remains, rng)?;
        fs::remove_dir_all(&self.root)?;
        fs::rename(&remains, &self.root)?;
        self.mark_all_flushed()?;
        Ok(before.saturating_sub(size_of_tree(&self.root)?))
    }
}

impl ShadowState {
    fn keep_open(&mut self, file: File) -> io::Result<u64> {
        let metadata = file.metadata()?;
        let synced = if metadata.is_dir() {
            Content::Directory(BTreeMap::new())
        } else {
            Content::File { bytes: Vec::new(), length: 0 }
        };
        self.inodes.entry(metadata.ino()).or_insert(Inode { file, flushed: synced, fsync_number: 0 });
        Ok(metadata.ino())
    }

    fn current_content(&mut self, inode: u64) -> io::Result<Content> {
        let file = &self.inodes[&inode].file;
        if file.metadata()?.is_file() {
            return read_sparse(file);
        }
        // A listing is not atomic, and one that overlaps a rename could miss both names.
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

    fn write_surviving_content(&mut self, inode: u64, path: &Path, rng: &mut Rng) -> io::Result<()> {
        match surviving_content(self.current_content(inode)?, self.inodes[&inode].flushed.clone(), rng) {
            Content::File { bytes, length } => {
                let file = File::create_new(path)?;
                file.write_all_at(&bytes, 0).and_then(|()| file.set_len(length))
            }
            Content::Directory(entries) => {
                fs::create_dir(path)?;
                entries
                    .into_iter()
                    .try_for_each(|(name, inode)| self.write_surviving_content(inode, &path.join(name), rng))
            }
        }
    }
}

/// Mostly all that was unsynced is gone. A directory changes as a whole, so that a rename stays atomic.
fn surviving_content(current: Content, synced: Content, rng: &mut Rng) -> Content {
    match (rng.u8(..10), current, &synced) {
        (0..6, ..) => synced,
        (fate @ 6..9, Content::File { mut bytes, length }, Content::File { bytes: old, length: old_length })
            if bytes.len() > old.len() && bytes.starts_with(old) =>
        {
            let tear = rng.usize(old.len()..bytes.len());
            if fate == 6 {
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

fn read_sparse(file: &File) -> io::Result<Content> {
    let mut end = 0;
    while let Ok(hole) = seek(file, SeekFrom::Data(end)).and_then(|data| seek(file, SeekFrom::Hole(data))) {
        end = hole;
    }
    let (mut bytes, mut read) = (vec![0; end as usize], 0);
    // It may be cut meanwhile.
    while let count @ 1.. = file.read_at(&mut bytes[read..], read as u64)? {
        read += count;
    }
    bytes.truncate(read);
    // Only a file that ends in a hole is longer than this. One that has grown since must not seem to end in zeros.
    let length = file.metadata()?.len();
    let ends_in_hole = seek(file, SeekFrom::Data(read as u64)).is_err();
    Ok(Content::File { bytes, length: if ends_in_hole { length.max(read as u64) } else { read as u64 } })
}

/// Nothing, for a directory that has been removed.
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

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Every way in which the file `a` is found after the script and a power cut.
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

    fn some(contents: &[&str]) -> BTreeSet<Option<String>> {
        contents.iter().map(|content| Some(content.to_string())).collect()
    }

    #[test]
    fn flushed_bytes_stay_and_later_ones_are_dropped_torn_zeroed_or_kept() {
        let found = outcomes(|root, sync| {
            fs::write(root.join("a"), "12").unwrap();
            ["a", "."].into_iter().for_each(sync);
            fs::write(root.join("a"), "1234").unwrap();
        });
        assert_eq!(found, some(&["12", "123", "1234", "12\0\0"]));
    }

    #[test]
    fn a_flushed_file_may_lose_its_name() {
        let found = outcomes(|root, sync| {
            fs::write(root.join("a"), "1").unwrap();
            sync("a");
        });
        assert_eq!(found, BTreeSet::from([None, Some("1".to_owned())]));
    }

    #[test]
    fn a_rename_is_atomic_and_lasts_once_its_directory_is_flushed() {
        for (last_synced, expected) in [("a", some(&["old", "new"])), (".", some(&["new"]))] {
            let found = outcomes(|root, sync| {
                fs::write(root.join("a"), "old").unwrap();
                ["a", "."].into_iter().for_each(sync);
                fs::write(root.join("b"), "new").unwrap();
                sync("b");
                fs::rename(root.join("b"), root.join("a")).unwrap();
                sync(last_synced);
            });
            assert_eq!(found, expected);
        }
    }
}
