//! The folder that holds one log's files, and the `partition.metadata` that says whose they are.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_host::{Disk, DiskResult, IoContext, OpenMode};
use floodmark_wire::{Offset, TopicId};

use crate::LogResources;
use crate::directory::create_folder;
use crate::segment::{Segment, offset_file};

pub(crate) const TOPIC_ID_FILE: &str = "partition.metadata";
const TOPIC_ID_PREFIX: &str = "version: 0\ntopic_id: ";

/// Where a log's files are, or will be.
#[derive(Clone)]
pub(crate) struct LogFolder {
    pub resources: Arc<LogResources>,
    pub path: PathBuf,
}

impl LogFolder {
    pub fn disk(&self) -> &(dyn Disk + 'static) {
        &*self.resources.disk
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn offset_file(&self, offset: Offset, extension: &str) -> PathBuf {
        offset_file(&self.path, offset, extension)
    }

    /// An empty segment in this folder. This neither creates nor reads its files.
    pub fn segment(&self, base_offset: Offset) -> Segment {
        Segment::new(&self.resources, &self.path, base_offset)
    }

    pub fn file_names(&self) -> DiskResult<Vec<String>> {
        self.disk().list(&self.path).during("list", &self.path)
    }

    /// Makes the creation, renaming and removal of the folder's files durable.
    pub fn fsync(&self) -> DiskResult<()> {
        self.disk().fsync_dir(&self.path).during_fsync(&self.path)
    }

    /// Creates the folder and its `partition.metadata`, without making them durable.
    pub fn create(&self, topic: TopicId) -> DiskResult<()> {
        let path = self.file(TOPIC_ID_FILE);
        create_folder(self.disk(), &self.path)?;
        let file = self.disk().open(&path, OpenMode::CreateIfMissing).during("create", &path)?;
        file.write_all_at(&mut [IoSlice::new(render_topic_id(topic).as_bytes())], 0).during("write", &path)
    }
}

pub(crate) fn render_topic_id(id: TopicId) -> String {
    format!("{TOPIC_ID_PREFIX}{id}")
}

pub(crate) fn parse_topic_id(content: &[u8]) -> Option<TopicId> {
    str::from_utf8(content).ok()?.strip_prefix(TOPIC_ID_PREFIX)?.trim_end().parse().ok()
}
