//! The metadata outside a running node: a copy of it, and a new quorum made from that.

use std::path::{Path, PathBuf};

use floodmark_config::NodeConfig;
use floodmark_host::{Disk, DiskError, DiskResult, Host, IoContext};
use floodmark_metadata::{Image, Leap};
use floodmark_raft::{Backup, VoterId};
use floodmark_wire::{ClusterId, FormatLevel};

use crate::feed::{decode_all, encode_all};
use crate::voter::QUORUM_FOLDER;

pub struct MetadataBackup {
    pub image: Image,
    pub cluster_id: ClusterId,
    stored: Backup,
}

impl MetadataBackup {
    /// From a file that [`Self::save`] wrote, or from a controller's `metadata.log.dir`, even while that runs.
    pub fn read(disk: &(dyn Disk + 'static), path: &Path) -> DiskResult<Self> {
        let stored = match disk.list(path) {
            Ok(_) if path.ends_with(QUORUM_FOLDER) => Backup::of_voter(disk, path),
            Ok(_) => Backup::of_voter(disk, &path.join(QUORUM_FOLDER)),
            Err(_) => Backup::load(disk, path),
        }?;
        let unusable = |problem: String| DiskError::damaged(path, problem);
        let image = decode_all(stored.version, &stored.records).map_err(unusable)?;
        image.format_level.check(FormatLevel::NEWEST).map_err(unusable)?;
        let cluster_id = image.cluster_id.ok_or_else(|| unusable("it has never been part of a cluster".to_owned()))?;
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
        let (disk, leap) = (&*host.disk, Leap::at(host.wall_clock_ms()));
        let (directory, image) = (&config.metadata_dir, self.image.restored(leap));
        let (folder, new) = (directory.join(QUORUM_FOLDER), directory.join(format!("{QUORUM_FOLDER}.new")));
        (self.stored.version, self.stored.records) = (image.version, encode_all(&image));
        self.stored.found_quorum(disk, &new, voter, address, |old, per_second| leap.past(old, per_second))?;
        let names = disk.list(directory).during("list", directory)?;
        let free = (1..).map(|number| format!("{QUORUM_FOLDER}.old.{number}")).find(|name| !names.contains(name));
        let kept = free.filter(|_| names.iter().any(|name| name == QUORUM_FOLDER)).map(|name| directory.join(name));
        kept.iter().try_for_each(|kept| disk.rename(&folder, kept).during("rename", &folder))?;
        disk.rename(&new, &folder).during("rename", &new)?;
        disk.sync_parent(&folder).map(|()| kept)
    }
}
