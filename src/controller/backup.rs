//! Backing up the metadata, and restoring a backup as a new quorum.

use std::path::{Path, PathBuf};

use floodmark_config::NodeConfig;
use floodmark_host::{Disk, DiskError, DiskResult, Host, IoContext};
use floodmark_metadata::{CounterAdvance, MetadataImage};
use floodmark_raft::{Backup, OpenStore, QuorumId, VoterId, quarantine_quorum_directory};
use floodmark_wire::{ClusterId, FormatLevel};

use crate::metadata_publisher::{decode_image, encode_image};
use crate::voter::QUORUM_FOLDER;

/// A copy of the whole metadata, held outside any running node.
pub struct MetadataBackup {
    pub image: MetadataImage,
    pub cluster_id: ClusterId,
    /// The same metadata as `image`, in the form that the quorum stores.
    stored: Backup,
}

impl MetadataBackup {
    /// Reads a file that [`Self::save`] wrote, or a controller's `metadata.log.dir`, even while that controller runs.
    pub fn read(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Self> {
        let stored = match disk.list(path) {
            Ok(_) => Backup::read_from_voter(disk, &quorum_folder(disk, path)),
            Err(_) => Backup::load(disk, path),
        }?;
        Self::decode(stored, path)
    }

    /// Reads a backup file, or recovers what it can from the directory of a stopped controller whose files may be
    /// damaged or missing.
    pub fn salvage(disk: &(dyn Disk + 'static), path: &Path, open_store: &OpenStore) -> DiskResult<Self> {
        if disk.list(path).is_err() {
            return Self::read(disk, path);
        }
        let salvaged = Backup::salvage(disk, &quorum_folder(disk, path), open_store);
        salvaged.and_then(|stored| Self::decode(stored, path)).map_err(|error| {
            error.with_advice(
                "check the path; --from takes a backup, or a folder quorum.old.<n> in which former files are kept",
            )
        })
    }

    fn decode(stored: Backup, path: &Path) -> DiskResult<Self> {
        let unusable = |problem: String| DiskError::damaged(path, problem);
        let image = decode_image(stored.version, &stored.records).map_err(unusable)?;
        image.format_level.check_supported(FormatLevel::NEWEST).map_err(unusable)?;
        let cluster_id = image.cluster_id.ok_or_else(|| unusable("it holds no metadata of a cluster".to_owned()))?;
        Ok(Self { image, cluster_id, stored })
    }

    pub fn save(self, disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<()> {
        self.stored.save(disk, path)
    }

    /// Makes the stopped node that `config` describes the only voter of a new quorum with this metadata. Returns where
    /// its former quorum files are quarantined, if it had any.
    pub fn restore(
        mut self,
        host: &Host,
        config: &NodeConfig,
        voter: VoterId,
        address: String,
    ) -> DiskResult<Option<PathBuf>> {
        let disk = &*host.disk;
        let now_ms = host.wall_clock_ms();
        let image = self.image.restored(now_ms, host.random());
        self.stored.version = image.version;
        self.stored.records = encode_image(&image);
        let quorum = QuorumId { restored_ms: image.controller_history.restored_ms(), random: host.random() };
        // The voter needs a new identity: its old one's journal is on record as longer than the new journal, which
        // would look like a rollback.
        let voter = voter.with_new_identity(host.random());
        let folder = config.metadata_dir.join(QUORUM_FOLDER);
        let new_folder = folder.with_extension("new");
        let advance_counter = |old, per_second| CounterAdvance::at(now_ms).advance(old, per_second);
        self.stored.create_quorum(disk, &new_folder, quorum, voter, address, advance_counter)?;
        let quarantined = quarantine_quorum_directory(disk, &folder)?;
        disk.rename(&new_folder, &folder).during("rename", &new_folder)?;
        disk.fsync_parent(&folder)?;
        Ok(quarantined)
    }
}

/// Finds the quorum's folder. `path` is a metadata directory, the quorum's folder in one, or a quarantined such folder.
fn quorum_folder(disk: &(dyn Disk + 'static), path: &Path) -> PathBuf {
    let inner = path.join(QUORUM_FOLDER);
    let is_named_like_quorum_folder = path.file_prefix().is_some_and(|name| name == QUORUM_FOLDER);
    if is_named_like_quorum_folder && disk.list(&inner).is_err() { path.to_owned() } else { inner }
}
