//! The kinds of damage that a file or a folder can suffer while its node is down.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use floodmark_host::Disk;

/// The content of each file under a folder, by path.
pub type FileContents = BTreeMap<PathBuf, Vec<u8>>;

/// One way to damage a file or a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileDamage {
    Delete,
    Empty,
    OlderCopy,
    CutShort,
    FlipFirstByte,
    FlipMiddleByte,
    FlipLastByte,
}

impl FileDamage {
    pub const FOR_FOLDERS: &[Self] = &[Self::Delete, Self::Empty, Self::OlderCopy];
    pub const FOR_FILES: &[Self] = &[
        Self::Delete,
        Self::Empty,
        Self::OlderCopy,
        Self::CutShort,
        Self::FlipFirstByte,
        Self::FlipMiddleByte,
        Self::FlipLastByte,
    ];

    /// Damages the file or folder at `path`. `older` is what the data directory held some time ago, for `OlderCopy`.
    pub fn apply(self, disk: &(dyn Disk + 'static), path: &Path, older: &FileContents) {
        let is_folder = disk.list(path).is_ok();
        match self {
            Self::Delete if is_folder => disk.remove_dir_all(path).unwrap(),
            Self::Delete => disk.remove_if_exists(path).unwrap(),
            Self::Empty | Self::OlderCopy if is_folder => {
                disk.remove_dir_all(path).unwrap();
                disk.create_dir_all(path).unwrap();
            }
            Self::OlderCopy => {}
            _ => {
                let mut content = disk.read(path, u64::MAX).unwrap().unwrap_or_default();
                self.change_content(&mut content);
                disk.replace(path, &content).unwrap();
            }
        }
        if self == Self::OlderCopy {
            for (file, content) in older.iter().filter(|(file, _)| file.starts_with(path)) {
                disk.create_dir_all(file.parent().unwrap()).unwrap();
                disk.replace(file, content).unwrap();
            }
        }
    }

    fn change_content(self, content: &mut Vec<u8>) {
        let len = content.len();
        match self {
            Self::Empty => content.clear(),
            Self::CutShort => content.truncate(len / 2),
            // An empty file has no byte to flip, so it gains one instead.
            _ if len == 0 => content.push(1),
            Self::FlipFirstByte => content[0] ^= 1,
            Self::FlipMiddleByte => content[len / 2] ^= 1,
            Self::FlipLastByte => content[len - 1] ^= 1,
            Self::Delete | Self::OlderCopy => unreachable!("these change no content"),
        }
    }
}

/// Reads every file under `path`, recursively.
pub fn files_under(disk: &(dyn Disk + 'static), path: &Path) -> FileContents {
    match disk.list(path) {
        Ok(names) => names.iter().flat_map(|name| files_under(disk, &path.join(name))).collect(),
        Err(error) if error.kind() == ErrorKind::NotFound => FileContents::new(),
        Err(_) => [(path.to_owned(), disk.read(path, u64::MAX).unwrap().unwrap())].into(),
    }
}
