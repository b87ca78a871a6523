//! A write-ahead log's files: `<serial>.wal`, and the `wal-manifest` that says which of those should exist.

use std::io::IoSlice;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::{Disk, DiskError, DiskResult, File, FileId, IoContext, is_disk_full};
use floodmark_wire::Offset;

use super::contents::WalContents;
use super::format::{FRAME_HEADER_BYTES, FrameHeader};
use crate::checkpoint::MAX_FILE_BYTES;
use crate::checksummed;
use crate::directory::check_is_present;
use crate::segment::{offset_file, offsets_of_files};

const EXTENSION: &str = "wal";
const MANIFEST_FILE: &str = "wal-manifest";
/// A file grows by its own size at a time, within these limits.
const MIN_GROWTH_BYTES: u64 = 64 << 10;
const MAX_GROWTH_BYTES: u64 = 512 << 10;
static ZEROS: [u8; MIN_GROWTH_BYTES as usize] = [0; _];
/// The room that writes leave at the end of a file, so that logs can be deleted and truncated on a full disk.
const VOID_RESERVE_BYTES: u64 = 48 << 10;

/// A file that frames are written to.
///
/// It is filled with zeros ahead of the frames. An fsync after overwriting those changes no metadata in the file
/// system, and takes half as long as one after an append.
pub(super) struct WalFile {
    pub serial: i64,
    path: PathBuf,
    file: Arc<dyn File>,
    id: FileId,
    /// The end of the last frame.
    pub used_bytes: u64,
    size: u64,
}

impl WalFile {
    /// Creates the file, and makes it and its name durable.
    pub fn create(disk: &(dyn Disk + 'static), directory: &Path, serial: i64) -> DiskResult<Self> {
        check_is_present(disk, directory)?;
        let path = path_of(directory, serial);
        let file = disk.create_direct(&path).during("create", &path)?;
        let id = file.id().during("create", &path)?;
        let mut created = Self { serial, path, file, id, used_bytes: 0, size: 0 };
        if let Err(error) = created.make_room_for_writes(0) {
            disk.remove_if_exists(&created.path)?;
            return Err(error);
        }
        created.file.fsync().during_fsync(&created.path)?;
        disk.fsync_parent(&created.path)?;
        Ok(created)
    }

    /// Grows the file until a frame with `content_bytes` fits in front of the reserve.
    pub fn make_room_for_writes(&mut self, content_bytes: usize) -> DiskResult<()> {
        let frame_end = self.used_bytes + (FRAME_HEADER_BYTES + content_bytes) as u64;
        while self.size < frame_end + VOID_RESERVE_BYTES {
            let steps = self.size.clamp(MIN_GROWTH_BYTES, MAX_GROWTH_BYTES) / MIN_GROWTH_BYTES;
            let mut zeros = vec![IoSlice::new(&ZEROS); steps as usize];
            self.file.write_all_at(&mut zeros, self.size).during("write", &self.path)?;
            self.size += steps * MIN_GROWTH_BYTES;
        }
        Ok(())
    }

    /// Writes one frame, and flushes it.
    pub fn commit_frame(&mut self, content: &[u8], sequence: u64) -> DiskResult<()> {
        let header = FrameHeader::encode(content, sequence, self.used_bytes);
        let parts = &mut [IoSlice::new(&header), IoSlice::new(content)];
        match self.file.write_all_at(parts, self.used_bytes) {
            Err(error) if is_disk_full(error.kind()) => return Err(error).during("write", &self.path),
            // A direct write fails with the errors that a cached one leaves to its fsync, and may have spoiled the
            // earlier frames in its first block.
            written => written.during_fsync(&self.path)?,
        }
        self.file.fsync().during_fsync(&self.path)?;
        self.used_bytes += (header.len() + content.len()) as u64;
        self.size = self.size.max(self.used_bytes);
        Ok(())
    }

    /// Fails if somebody has removed or replaced the file. It would still take writes, which no startup would find.
    pub fn check_not_replaced(&self, disk: &dyn Disk) -> DiskResult<()> {
        if disk.file_id(&self.path).during("find", &self.path)? != self.id {
            return Err(DiskError::damaged(&self.path, "it was replaced by another file while in use"));
        }
        Ok(())
    }
}

fn path_of(directory: &Path, serial: i64) -> PathBuf {
    offset_file(directory, Offset(serial), EXTENSION)
}

/// Removes one file durably. Files must go oldest first, or a write could outlast the entry that voids it.
pub(super) fn remove(disk: &(dyn Disk + 'static), directory: &Path, serial: i64) -> DiskResult<()> {
    let path = path_of(directory, serial);
    disk.remove_if_exists(&path)?;
    disk.fsync_parent(&path)
}

/// Records that the files with these `serials` must exist. If there are none, or no space to say so, there is no
/// manifest.
pub(super) fn save_manifest(disk: &(dyn Disk + 'static), directory: &Path, serials: Range<i64>) -> DiskResult<()> {
    let path = directory.join(MANIFEST_FILE);
    if !serials.is_empty() {
        let content = format!("{} {}\n", serials.start, serials.end);
        match disk.replace(&path, &checksummed::append_checksum(content.as_bytes())) {
            Err(error) if error.is_full() && !error.is_failed_fsync() => {}
            saved => return saved,
        }
    }
    disk.remove_if_exists(&path)?;
    disk.fsync_parent(&path)
}

/// The files that a previous incarnation has left in a directory.
pub(crate) struct LeftoverFiles {
    serials: Vec<i64>,
    /// The serials that the manifest lists. It is empty if the manifest is missing or damaged.
    expected: Range<i64>,
    has_manifest: bool,
}

impl LeftoverFiles {
    /// Picks the files out of the directory's listing, `names`.
    pub fn find(disk: &(dyn Disk + 'static), directory: &Path, names: &[String]) -> DiskResult<Self> {
        let manifest = disk.read(&directory.join(MANIFEST_FILE), 1 << 16)?;
        let parse = || {
            let text = str::from_utf8(checksummed::verify(manifest.as_ref()?)?).ok()?;
            let (start, end) = text.trim_end().split_once(' ')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        Ok(Self {
            serials: offsets_of_files(names, EXTENSION).into_iter().map(|serial| serial.0).collect(),
            expected: parse().unwrap_or_default(),
            has_manifest: manifest.is_some(),
        })
    }

    pub fn has_manifest(&self) -> bool {
        self.has_manifest
    }

    /// Reads the files, apart from any that the manifest had already given up.
    pub fn read(&self, disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<WalContents> {
        let mut contents = WalContents::default();
        for &serial in self.serials.iter().filter(|&&serial| serial >= self.expected.start) {
            match disk.read(&path_of(directory, serial), MAX_FILE_BYTES) {
                Ok(file) => {
                    let file = file.unwrap_or_default();
                    let last_frame = contents.add_file(&file);
                    // The reserve was flushed before that frame was written, so no power loss can have taken it.
                    let is_cut_short = ((file.len() - last_frame) as u64) < VOID_RESERVE_BYTES;
                    contents.is_damaged |= is_cut_short && self.expected.contains(&serial);
                }
                Err(error) if error.is_damage() => {
                    tracing::error!("{error}");
                    contents.is_damaged = true;
                }
                Err(error) => return Err(error),
            }
        }
        contents.is_damaged |= self.expected.clone().any(|serial| self.serials.binary_search(&serial).is_err());
        Ok(contents)
    }

    /// Removes the files. Every write in them must have been replayed and flushed.
    pub fn remove(&self, disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
        if self.has_manifest {
            save_manifest(disk, directory, 0..0)?;
        }
        self.serials.iter().try_for_each(|&serial| remove(disk, directory, serial))
    }
}
