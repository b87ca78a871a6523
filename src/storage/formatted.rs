//! A data directory as `kafka-storage format` or `floodmark format` leaves it: no data, and the id and first users of
//! the cluster that is to be formed.

use std::path::Path;

use floodmark_config::Properties;
use floodmark_host::{Disk, DiskResult, IoContext};

/// Kafka's `meta.properties`, under the name that it gets when a node takes the directory over.
const FORMAT_STEP_FILE: &str = "meta.properties.formatted";
/// The file with the metadata records that a new cluster begins with.
pub const BOOTSTRAP_FILE: &str = "bootstrap.checkpoint";
/// Kafka keeps those records in the first snapshot in this folder instead, if its quorum is dynamic.
const KAFKA_METADATA_FOLDER: &str = "__cluster_metadata-0";
const FIRST_SNAPSHOT: &str = "00000000000000000000-0000000000.checkpoint";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// What a format step has asked for.
pub struct FormatStep {
    pub cluster_name: String,
    /// Record batches of Kafka's metadata records.
    pub bootstrap_batches: Vec<u8>,
}

/// Whether a directory with Kafka's `meta.properties` has never been used by Kafka.
pub(crate) fn is_only_formatted(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<bool> {
    let harmless = ["meta.properties", FORMAT_STEP_FILE, BOOTSTRAP_FILE, "lost+found"];
    for name in disk.list(path).during("list", path)? {
        let is_unused = if name == KAFKA_METADATA_FOLDER {
            let folder = path.join(&name);
            disk.list(&folder).during("list", &folder)?.iter().all(|name| name == FIRST_SNAPSHOT)
        } else {
            // A crash can leave a temporary copy of one of these files behind.
            name.starts_with('.') || harmless.iter().any(|harmless| name.starts_with(harmless))
        };
        if !is_unused {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Keeps what the format step has written, under names that a node neither overwrites nor takes for a partition.
pub(crate) fn take_over(disk: &(dyn Disk + 'static), path: &Path, identity: &[u8]) -> DiskResult<()> {
    disk.replace(&path.join(FORMAT_STEP_FILE), identity)?;
    let folder = path.join(KAFKA_METADATA_FOLDER);
    if let Some(snapshot) = disk.read(&folder.join(FIRST_SNAPSHOT), MAX_FILE_BYTES)? {
        disk.replace(&path.join(BOOTSTRAP_FILE), &snapshot)?;
    }
    if disk.list(&folder).is_ok() {
        disk.remove_dir_all(&folder).during("remove", &folder)?;
    }
    Ok(())
}

/// Reads what a format step has left in a directory that a node has taken over.
pub fn read_format_step(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Option<FormatStep>> {
    let Some(identity) = disk.read(&path.join(FORMAT_STEP_FILE), MAX_FILE_BYTES)? else { return Ok(None) };
    let (identity, _unreadable_lines) = Properties::parse_leniently(&identity, FORMAT_STEP_FILE);
    let bootstrap_batches = disk.read(&path.join(BOOTSTRAP_FILE), MAX_FILE_BYTES)?.unwrap_or_default();
    Ok(identity.get("cluster.id").map(|name| FormatStep { cluster_name: name.to_owned(), bootstrap_batches }))
}
