//! A log's manifest: a description of its files, against which recovery checks the disk.
//!
//! A segment that does not match is not necessarily damaged, since a crash can leave the manifest out of date. Recovery
//! then checks that segment batch by batch. Losing the manifest loses no data.

use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{Offset, native};
use serde::{Deserialize, Serialize};

use crate::checkpoint::MAX_FILE_BYTES;
use crate::segment::Segment;
use crate::{Log, checksummed};

pub(crate) const FILE_NAME: &str = "manifest";

/// The content of the file `manifest`. The encoding is positional, so any change needs a new variant of
/// [`VersionedManifest`].
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// All but the active segment, oldest first.
    pub segments: Vec<RolledSegment>,
    /// The base offsets of the segments in which damage has been found.
    pub damaged_segments: Vec<Offset>,
    /// The marker of the last abort in each `.txnindex` file.
    pub last_abort_markers: Vec<Offset>,
}

/// What the manifest records about a segment that is no longer active.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RolledSegment {
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub size: u64,
    pub index_bytes: u64,
    pub max_timestamp: i64,
    pub last_append_ms: i64,
    /// How many records compaction left in the segment, if compaction wrote it.
    pub compacted_records: Option<u64>,
}

#[derive(Serialize, Deserialize)]
enum VersionedManifest {
    Version1(Manifest),
}

impl Manifest {
    pub fn describe(log: &Log) -> Self {
        let damaged = log.segments.iter().filter(|segment| segment.damaged_offsets.is_some());
        Self {
            segments: log.segments.rolled().iter().map(RolledSegment::from).collect(),
            damaged_segments: damaged.map(|segment| segment.base_offset).collect(),
            last_abort_markers: log.transactions.aborts.last_marker_of_each_file(),
        }
    }

    /// Returns `None` if the file is missing or damaged.
    pub fn load(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Option<Self>> {
        let path = directory.join(FILE_NAME);
        let Some(content) = disk.read(&path, MAX_FILE_BYTES)? else { return Ok(None) };
        let Some(Ok(VersionedManifest::Version1(manifest))) = checksummed::verify(&content).map(native::decode) else {
            tracing::warn!("{} is damaged, and will be rewritten", path.display());
            return Ok(None);
        };
        Ok(Some(manifest))
    }

    pub fn encode(self) -> Vec<u8> {
        checksummed::append_checksum(&native::encode(&VersionedManifest::Version1(self)))
    }

    pub fn segment(&self, base_offset: Offset) -> Option<RolledSegment> {
        let index = self.segments.binary_search_by_key(&base_offset, |segment| segment.base_offset).ok()?;
        Some(self.segments[index])
    }
}

impl From<&Segment> for RolledSegment {
    fn from(segment: &Segment) -> Self {
        Self {
            base_offset: segment.base_offset,
            end_offset: segment.end_offset,
            size: segment.size,
            index_bytes: segment.offset_index.size_bytes(),
            max_timestamp: segment.max_timestamp(),
            last_append_ms: segment.last_append_ms,
            compacted_records: segment.compacted_records,
        }
    }
}
