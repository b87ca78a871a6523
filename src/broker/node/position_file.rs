//! The file in each log directory that notes the newest metadata which the broker has acted on.
//!
//! It is overwritten in place after each change, so that it survives a kill and costs no sync on the way of any
//! decision. It is synced every few seconds and at a stop. A file that is behind only refuses fewer quorums, and one that
//! is missing or torn leaves the judgement to the broker's last registration.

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

/// The position that each of `directories` has noted, if any. Blocks.
pub fn load_positions(disk: &(dyn Disk + 'static), directories: &[PathBuf]) -> BTreeMap<PathBuf, MetadataPosition> {
    let note_of = |directory: &PathBuf| Some((directory.clone(), read_position(disk, &directory.join(FILE_NAME))?));
    directories.iter().filter_map(note_of).collect()
}

/// The newest metadata that the log directories of broker `id` show it to have acted on. Blocks.
pub fn newest_acted_on(
    disk: &(dyn Disk + 'static),
    directories: &[PathBuf],
    noted: &BTreeMap<PathBuf, MetadataPosition>,
    id: Option<NodeId>,
) -> Option<AppliedMetadata> {
    if let Some(&newest) = noted.values().max_by_key(|position| (position.restored_ms, position.version)) {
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
    let is_whole = rest.starts_with(&checksum(content).to_be_bytes());
    native::decode_prefix(content).ok().filter(|_| is_whole).map(|(position, _)| position)
}

pub struct MetadataPositionFiles {
    host: Host,
    metadata_publisher: Arc<MetadataPublisher>,
    paths: Vec<PathBuf>,
    /// Held while the files are written, so that an older position never replaces a newer one.
    write_lock: Mutex<()>,
}

impl MetadataPositionFiles {
    pub fn new(host: &Host, feed: Arc<MetadataPublisher>, directories: &[PathBuf]) -> Arc<Self> {
        let paths = directories.iter().map(|directory| directory.join(FILE_NAME)).collect();
        Arc::new(Self { host: host.clone(), metadata_publisher: feed, paths, write_lock: Mutex::default() })
    }

    /// Keeps the files up to date, for as long as it runs.
    pub async fn keep_saved(self: Arc<Self>) {
        let mut images = self.metadata_publisher.watch_image();
        loop {
            let sync_due = Instant::now() + FLUSH_INTERVAL;
            let mut must_sync = false;
            while !must_sync {
                drop(images.borrow_and_update());
                self.save(false).await;
                tokio::select! {
                    biased;
                    () = sleep_until(sync_due) => must_sync = true,
                    () = images.next_change() => {}
                }
            }
            self.save(true).await;
            images.next_change().await;
        }
    }

    /// A directory that cannot be written keeps an older position. It is for the logs in it to report the fault.
    pub async fn save(self: &Arc<Self>, with_sync: bool) {
        let files = self.clone();
        let save = move || {
            let _writing = files.write_lock.lock();
            let Some(AppliedMetadata::Position(position)) = files.metadata_publisher.applied_metadata() else { return };
            for path in &files.paths {
                if let Err(error) = write_position(&*files.host.disk, path, position, with_sync) {
                    tracing::debug!("the metadata's position is not saved: {error}");
                }
            }
        };
        self.host.blocking(save).await;
    }
}

fn write_position(
    disk: &(dyn Disk + 'static),
    path: &Path,
    position: MetadataPosition,
    with_sync: bool,
) -> DiskResult<()> {
    let file = disk.open(path, OpenMode::CreateIfMissing).during("open", path)?;
    file.write_all_at(&mut [IoSlice::new(&encode(position))], 0).during("write", path)?;
    if with_sync {
        file.fsync().during("sync", path)?;
        disk.fsync_parent(path)?;
    }
    Ok(())
}
