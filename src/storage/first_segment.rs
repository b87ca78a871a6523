//! The first-segment marker, which tells segments that were deleted on purpose from segments that have gone missing.
//!
//! The marker is an empty `.first` file, named for the base offset of the log's first segment. A log without one begins
//! at offset 0. Moving it is a rename, which works on a full disk, where deleting segments is the way to free space.

use std::io::ErrorKind;
use std::path::Path;

use floodmark_host::{Disk, DiskResult, IoContext, OpenMode};
use floodmark_wire::Offset;

use crate::segment::{offset_file, offsets_of_files};

const EXTENSION: &str = "first";

/// Finds the marker among a log's file names. If there are several, as after somebody restored old files, all but the
/// newest are removed.
pub(crate) fn load(disk: &(dyn Disk + 'static), directory: &Path, names: &[String]) -> DiskResult<Option<Offset>> {
    let mut markers = offsets_of_files(names, EXTENSION);
    let newest = markers.pop();
    for older in markers {
        disk.remove_if_exists(&offset_file(directory, older, EXTENSION))?;
    }
    Ok(newest)
}

/// Moves the marker from `old` to `new`, or creates it. The next fsync of the directory makes that durable.
pub(crate) fn set(disk: &(dyn Disk + 'static), directory: &Path, old: Option<Offset>, new: Offset) -> DiskResult<()> {
    let path = offset_file(directory, new, EXTENSION);
    let renamed = match old {
        Some(old) => disk.rename(&offset_file(directory, old, EXTENSION), &path),
        None => Err(ErrorKind::NotFound.into()),
    };
    let marked = match renamed {
        Err(error) if error.kind() == ErrorKind::NotFound => disk.open(&path, OpenMode::CreateIfMissing).map(drop),
        renamed => renamed,
    };
    match marked.during("create", &path) {
        // A full disk is tolerated. At worst, a startup after a crash then reports the deleted segments as missing.
        Err(error) if error.is_full() => Ok(()),
        marked => marked,
    }
}

pub(crate) fn remove(disk: &(dyn Disk + 'static), directory: &Path, marker: Offset) -> DiskResult<()> {
    let path = offset_file(directory, marker, EXTENSION);
    disk.remove_if_exists(&path)?;
    disk.fsync_parent(&path)
}
