//! The [`AppliedStore`] that keeps the applied map in sled.
//!
//! sled's flush does not survive a power failure, and on damaged files sled may panic or allocate without bound. So
//! sled is only given files that are exactly as a clean close left them. The file `seal`, a checksum of all the other
//! files, proves that. A folder without a valid seal is deleted.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "sled uses the real disk and real threads")]

use std::path::{Path, PathBuf};
use std::{fs, io};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use crate::{AppliedStore, KeyChange};

const SEAL_FILE: &str = "seal";
/// The subscriber holds the map in memory already; sled is read only at start.
const CACHE_BYTES: u64 = 1 << 20;

/// A sled database in a folder of its own.
pub struct SledStore {
    database: sled::Db,
    folder: PathBuf,
}

impl SledStore {
    /// Opens the store in `folder`, or creates an empty one if the folder is missing or not sealed.
    pub fn open(folder: &Path) -> io::Result<Box<dyn AppliedStore>> {
        let seal = folder.join(SEAL_FILE);
        let is_sealed = || -> io::Result<bool> {
            Ok(fs::metadata(&seal)?.len() == 8 && fs::read(&seal)? == checksum_of(folder)?.to_be_bytes())
        };
        // A seal that cannot be read is as good as none. A valid one is removed, because the files are about to change.
        if is_sealed().unwrap_or(false) {
            fs::remove_file(&seal)?;
        } else if folder.is_dir() {
            fs::remove_dir_all(folder)?;
        } else if folder.is_file() {
            fs::remove_file(folder)?;
        }
        let database = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        Ok(Box::new(Self { database, folder: folder.to_owned() }))
    }
}

impl AppliedStore for SledStore {
    fn records(&self) -> io::Result<Vec<KeyChange>> {
        let record = |(key, value): (sled::IVec, sled::IVec)| KeyChange {
            key: Bytes::copy_from_slice(&key),
            value: Some(Bytes::copy_from_slice(&value)),
        };
        self.database.iter().map(|pair| Ok(record(pair?))).collect()
    }

    fn apply(&mut self, changes: &[KeyChange]) -> io::Result<()> {
        for KeyChange { key, value } in changes {
            match value {
                Some(value) => {
                    self.database.insert(key, &value[..])?;
                }
                None => {
                    for stored_key in self.database.scan_prefix(key).keys() {
                        self.database.remove(stored_key?)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        let Self { database, folder } = *self;
        database.flush()?;
        drop(database);
        fs::write(folder.join(SEAL_FILE), checksum_of(&folder)?.to_be_bytes())
    }
}

/// A checksum of the name and content of every file under `folder`, except the seal.
fn checksum_of(folder: &Path) -> io::Result<u64> {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries.iter().filter(|entry| entry.file_name() != SEAL_FILE) {
        digest.update(entry.file_name().as_encoded_bytes());
        if entry.file_type()?.is_dir() {
            digest.update(&checksum_of(&entry.path())?.to_be_bytes());
        } else {
            io::copy(&mut fs::File::open(entry.path())?, &mut digest)?;
        }
    }
    Ok(digest.finalize())
}
