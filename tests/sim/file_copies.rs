//! Copies of a node's files, as an operator or a backup tool makes them and puts them back.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::{Path, PathBuf};

use floodmark_host::{Disk, OpenMode};

use crate::Cluster;

/// An in-memory copy of a file, or of a folder with everything in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileCopy {
    root: PathBuf,
    /// The content of each file, and `None` for each folder. A folder sorts before what it holds.
    entries: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

impl Cluster {
    /// Copies the file or folder at `path`. The node may be running.
    pub fn copy_files(&self, id: i32, path: &str) -> FileCopy {
        let mut copy = FileCopy { root: path.into(), entries: BTreeMap::new() };
        copy.add_recursively(&*self.disk(id), Path::new(path));
        copy
    }

    /// Durably removes the file or folder at `path`, if there is one.
    pub fn remove_files(&self, id: i32, path: impl AsRef<Path>) {
        let disk = self.disk(id);
        disk.remove_if_exists(path.as_ref()).unwrap();
        disk.fsync_parent(path.as_ref()).unwrap();
    }

    /// Durably replaces whatever a stopped node has at the copy's path with the copy, which may come from another node.
    pub fn put_back(&self, id: i32, copy: &FileCopy) {
        self.remove_files(id, &copy.root);
        let disk = self.disk(id);
        for (path, content) in &copy.entries {
            match content {
                None => disk.create_dir_all(path).unwrap(),
                Some(content) => {
                    let file = disk.open(path, OpenMode::Replace).unwrap();
                    file.write_all_at(&mut [IoSlice::new(content)], 0).unwrap();
                    file.fsync().unwrap();
                }
            }
            disk.fsync_parent(path).unwrap();
        }
    }

    /// Durably replaces a file with an edited copy. A node that has the file open keeps the old one.
    pub fn edit_file(&self, id: i32, path: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let disk = self.disk(id);
        let mut content = disk.read(Path::new(path), u64::MAX).unwrap().unwrap();
        edit(&mut content);
        disk.replace(Path::new(path), &content).unwrap();
    }
}

impl FileCopy {
    fn add_recursively(&mut self, disk: &(dyn Disk + 'static), path: &Path) {
        if let Ok(names) = disk.list(path) {
            self.entries.insert(path.to_owned(), None);
            for name in &names {
                self.add_recursively(disk, &path.join(name));
            }
        } else if let Some(content) = disk.read(path, u64::MAX).unwrap() {
            self.entries.insert(path.to_owned(), Some(content));
        }
    }
}
