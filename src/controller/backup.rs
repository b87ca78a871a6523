//! The metadata outside a running node: a copy of it, and a new quorum made from that.

use std::path::{Path, PathBuf};

use floodmark_config::NodeConfig;
use floodmark_host::{Disk, DiskError, DiskResult, Host, IoContext};
use floodmark_metadata::{CounterAdvance, MetadataImage};
use floodmark_raft::{Backup, OpenStore, QuorumId, VoterId, quarantine_quorum_directory};
use floodmark_wire::{ClusterId, FormatLevel};

use crate::metadata_publisher::{decode_image, encode_image};
use crate::voter::QUORUM_FOLDER;

pub struct MetadataBackup {
    pub image: MetadataImage,
    pub cluster_id: ClusterId,
    stored: Backup,
}

impl MetadataBackup {
    /// From a file that [`Self::save`] wrote, or from a controller's `metadata.log.dir`, even while that runs.
    pub fn read(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Self> {
        let stored = match disk.list(path) {
            Ok(_) => Backup::read_from_voter(disk, &quorum_folder(disk, path)),
            Err(_) => Backup::load(disk, path),
        }?;
        Self::decode(stored, path)
    }

    /// Like [`Self::read`], for a controller that is stopped. It makes the best of files that are damaged or missing.
    pub fn salvage(disk: &(dyn Disk + 'static), path: &Path, open_store: &OpenStore) -> DiskResult<Self> {
        if disk.list(path).is_err() {
            return Self::read(disk, path);
        }
        let salvaged = Backup::salvage(disk, &quorum_folder(disk, path), open_store);
        salvaged.and_then(|stored| Self::decode(stored, path)).map_err(|error| {
            error.with_advice("--from takes a backup, or a folder quorum.old.<n> in which former files are kept")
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

    /// Makes the stopped node of `config` the only voter of a quorum with this metadata. Returns where its former
    /// quorum files are kept, if it had any.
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
        // The old identity's journal is known to have come further than the new journal has.
        let voter = voter.with_new_identity(host.random());
        let folder = config.metadata_dir.join(QUORUM_FOLDER);
        let new = folder.with_extension("new");
        let leap = |old, per_second| CounterAdvance::at(now_ms).advance(old, per_second);
        self.stored.create_quorum(disk, &new, quorum, voter, address, leap)?;
        let kept = quarantine_quorum_directory(disk, &folder)?;
        disk.rename(&new, &folder).during("rename", &new)?;
        disk.fsync_parent(&folder).map(|()| kept)
    }
}

/// `path` is a metadata directory, the quorum's folder in one, or a former such folder.
fn quorum_folder(disk: &(dyn Disk + 'static), path: &Path) -> PathBuf {
    let inner = path.join(QUORUM_FOLDER);
    let is_named_like_one = path.file_prefix().is_some_and(|name| name == QUORUM_FOLDER);
    if is_named_like_one && disk.list(&inner).is_err() { path.to_owned() } else { inner }
}
