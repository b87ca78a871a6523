//! The `metadata-lineage` file in each log directory, which records the newest metadata that the broker has acted on.
//! After a restart, the broker refuses a quorum whose history lacks that position.
//!
//! The file is overwritten in place after each metadata change, so it survives a killed process without putting an
//! fsync in the way of any decision. It is flushed every few seconds and at shutdown. A file that is out of date only
//! makes the broker refuse fewer quorums. If it is missing or torn, the broker checks its last registration instead.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use floodmark_controller::MetadataPublisher;
use floodmark_host::{Disk, DiskResult, Host, IoContext, OpenMode};
use floodmark_metadata::{AppliedMetadata, MetadataPosition};
use floodmark_storage::{last_broker_epoch, parse_log_directory};
use floodmark_wire::records::checksum;
use floodmark_wire::{NodeId, native};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const FILE_NAME: &str = "metadata-lineage";
/// The position is padded to this size, and followed by its CRC-32C.
const CONTENT_BYTES: usize = 60;
const FLUSH_INTERVAL: Duration = Duration::from_secs(5);

/// The position saved in each of `directories` that has one. This does blocking I/O.
pub fn load_positions(disk: &(dyn Disk + 'static), directories: &[PathBuf]) -> BTreeMap<PathBuf, MetadataPosition> {
    let position_of = |directory: &PathBuf| Some((directory.clone(), read_position(disk, &directory.join(FILE_NAME))?));
    directories.iter().filter_map(position_of).collect()
}

/// The newest metadata that the log directories show broker `id` to have acted on: a saved position, or failing that,
/// its last registration. This does blocking I/O.
pub fn newest_acted_on(
    disk: &(dyn Disk + 'static),
    directories: &[PathBuf],
    saved_positions: &BTreeMap<PathBuf, MetadataPosition>,
    id: Option<NodeId>,
) -> Option<AppliedMetadata> {
    if let Some(&newest) = saved_positions.values().max_by_key(|position| (position.restored_ms, position.version)) {
        return Some(AppliedMetadata::Position(newest));
    }
    let epoch = directories.iter().filter_map(|directory| last_broker_epoch(disk, directory)).max();
    let has_logs = |directory: &PathBuf| {
        disk.list(directory).is_ok_and(|names| names.iter().any(|name| parse_log_directory(name).is_some()))
    };
    let was_registered = epoch.is_some() || directories.iter().any(has_logs);
    id.filter(|_| was_registered).map(|id| AppliedMetadata::Registration(id, epoch.unwrap_or_default()))
}

fn read_position(disk: &(dyn Disk + 'static), path: &Path) -> Option<MetadataPosition> {
    // An unreadable file is treated like a missing one.
    let bytes = disk.read(path, 1 << 16).ok()??;
    let position = decode(&bytes);
    if position.is_none() {
        tracing::info!("{} is damaged, and will be written again", path.display());
    }
    position
}

fn encode(position: MetadataPosition) -> Vec<u8> {
    let mut bytes = native::encode(&position);
    bytes.resize(CONTENT_BYTES, 0);
    bytes.extend(checksum(&bytes).to_be_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<MetadataPosition> {
    let (content, rest) = bytes.split_at_checked(CONTENT_BYTES)?;
    let has_valid_checksum = rest.starts_with(&checksum(content).to_be_bytes());
    native::decode_prefix(content).ok().filter(|_| has_valid_checksum).map(|(position, _)| position)
}

/// Writes the position file of every working log directory.
pub struct MetadataPositionFiles {
    host: Host,
    metadata_publisher: Arc<MetadataPublisher>,
    paths: Vec<PathBuf>,
    /// Held while the files are written, so that an older position never replaces a newer one.
    write_lock: Mutex<()>,
}

impl MetadataPositionFiles {
    pub fn new(host: &Host, metadata_publisher: Arc<MetadataPublisher>, directories: &[PathBuf]) -> Arc<Self> {
        let paths = directories.iter().map(|directory| directory.join(FILE_NAME)).collect();
        Arc::new(Self { host: host.clone(), metadata_publisher, paths, write_lock: Mutex::default() })
    }

    /// Saves the position after each metadata change, and flushes it within [`FLUSH_INTERVAL`]. Never returns.
    pub async fn keep_saved(self: Arc<Self>) {
        let mut images = self.metadata_publisher.watch_image();
        loop {
            let flush_deadline = Instant::now() + FLUSH_INTERVAL;
            let mut must_flush = false;
            while !must_flush {
                // Mark the current image as seen, so that `next_change` waits for a newer one.
                drop(images.borrow_and_update());
                self.save(false).await;
                tokio::select! {
                    biased;
                    () = sleep_until(flush_deadline) => must_flush = true,
                    () = images.next_change() => {}
                }
            }
            self.save(true).await;
            images.next_change().await;
        }
    }

    /// Writes the current position to each file. A directory that cannot be written keeps its older position; reporting
    /// the disk fault is left to the logs in it.
    pub async fn save(self: &Arc<Self>, flush: bool) {
        let files = self.clone();
        let save = move || {
            let _writing = files.write_lock.lock();
            let Some(AppliedMetadata::Position(position)) = files.metadata_publisher.applied_metadata() else { return };
            for path in &files.paths {
                if let Err(error) = write_position(&*files.host.disk, path, position, flush) {
                    tracing::debug!("could not save the metadata position: {error}");
                }
            }
        };
        self.host.blocking(save).await;
    }
}

fn write_position(disk: &(dyn Disk + 'static), path: &Path, position: MetadataPosition, flush: bool) -> DiskResult<()> {
    let file = disk.open(path, OpenMode::CreateIfMissing).during("open", path)?;
    file.write_all_at(&mut [IoSlice::new(&encode(position))], 0).during("write", path)?;
    if flush {
        file.fsync().during_fsync(path)?;
        disk.fsync_parent(path)?;
    }
    Ok(())
}
