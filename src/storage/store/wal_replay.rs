//! Replays a directory's write-ahead log at startup, into the folders that its writes belong to.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use floodmark_bugs::Bug;
use floodmark_host::{DiskResult, IoContext, try_map_in_parallel};
use floodmark_wire::Offset;

use super::LogStore;
use super::identify::KnownLogs;
use crate::checkpoint::Checkpoints;
use crate::directory::create_folder;
use crate::files::LazyFile;
use crate::folder::{TOPIC_ID_FILE, parse_topic_id, render_topic_id};
use crate::wal::{LeftoverFiles, SegmentPosition, WalWrite, replay_writes};
use crate::{LogName, ShutdownKind};

impl LogStore {
    /// Replays and removes the write-ahead log in `directory`. Returns false if it was needed, and not whole.
    pub(super) fn replay_wal(
        &self,
        directory: &Path,
        checkpoints: &Checkpoints,
        known: &KnownLogs,
        last_shutdown: Option<ShutdownKind>,
    ) -> DiskResult<bool> {
        let disk = &*self.resources.disk;
        let names = disk.list(directory).during("list", directory)?;
        let files = LeftoverFiles::find(disk, directory, &names)?;
        let contents = files.read(disk, directory)?;
        // A running broker has a manifest unless its disk is full.
        let is_whole = !contents.is_damaged && (files.has_manifest() || last_shutdown != Some(ShutdownKind::Rebooted));
        if !is_whole {
            tracing::error!(
                "the write-ahead log in {} is damaged, or one of its files is missing",
                directory.display()
            );
        }
        let has_writes = !contents.logs.is_empty();
        // Two logs have the same folder if a topic was deleted and created again, and one thread must replay both.
        let mut logs_by_folder = BTreeMap::<_, Vec<_>>::new();
        for (name, mut writes) in contents.logs.into_values() {
            let recovery_point = checkpoints.get(&name).map(|checkpoint| checkpoint.recovery_point());
            writes.retain(|write| Some(write.end_offset) > recovery_point);
            logs_by_folder.entry(name.to_string()).or_default().push((name, writes));
        }
        let replay = |logs: Vec<(LogName, Vec<WalWrite>)>| {
            logs.iter().try_for_each(|(name, writes)| self.replay_log(directory, name, writes, known))
        };
        try_map_in_parallel(logs_by_folder.into_values().collect(), self.recovery_threads(), replay).map_err(
            |error| {
                if error.is_full() {
                    error.with_advice("free some space, so that the records in the write-ahead log can be put back")
                } else {
                    error
                }
            },
        )?;
        if has_writes {
            disk.fsync_dir(directory).during_fsync(directory)?;
        }
        files.remove(disk, directory)?;
        let has_all_in_segments = matches!(last_shutdown, Some(ShutdownKind::Clean | ShutdownKind::Killed));
        Ok(is_whole || has_all_in_segments)
    }

    fn replay_log(&self, directory: &Path, name: &LogName, writes: &[WalWrite], known: &KnownLogs) -> DiskResult<()> {
        let Some(first) = writes.first() else { return Ok(()) };
        let disk = &*self.resources.disk;
        let folder = directory.join(name.to_string());
        let topic_id_file = folder.join(TOPIC_ID_FILE);
        let content = match disk.read(&topic_id_file, 1 << 16) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(()),
            content => content?,
        };
        let claimed = content.and_then(|content| parse_topic_id(&content));
        let begins_log = first.at == SegmentPosition { segment: Offset(0), position: 0 };
        if claimed.is_none() && begins_log {
            // The log is so new that its folder was never flushed.
            create_folder(disk, &folder)?;
            disk.replace(&topic_id_file, render_topic_id(name.id.topic).as_bytes())?;
        } else {
            let owner = known.resolve_topic_id(&name.topic, name.id.index, claimed);
            let is_own_folder = claimed == Some(name.id.topic) || owner == Ok(name.id.topic);
            if !is_own_folder && !self.resources.planted_bugs.has(Bug::ReplaysIntoRecreatedTopic) {
                return Ok(());
            }
            if claimed.is_some() {
                LazyFile::new(&self.resources, topic_id_file).flush()?;
            }
        }
        replay_writes(&self.resources, &folder, writes)?;
        match disk.fsync_dir(&folder).during_fsync(&folder) {
            // Recovery reports the missing folder.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            flushed => flushed,
        }
    }
}
