//! A node's data directories: their locks, and the `meta.properties` that says whose they are.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use floodmark_config::Properties;
use floodmark_host::{Disk, DiskError, FileLock, Host, IoContext};
use floodmark_wire::{ClusterId, DirectoryId, NodeId};

use crate::{checksummed, parse_log_directory};

pub(crate) const IDENTITY_FILE: &str = "meta.properties";
/// Covers the layout of a data directory and every file in it. Kafka's own directories lack the key.
const FORMAT_KEY: &str = "floodmark.format";
const FORMAT: &str = "2";
/// A directory of format 1 lacks files that it gains as it is used, so opening it is all the migration that it needs.
const READABLE_FORMATS: [&str; 2] = ["1", FORMAT];
/// The same lines with a checksum. One wrong character in an id would make the directory another node's, or a new disk.
pub(crate) const IDENTITY_COPY_FILE: &str = "meta.properties.copy";

/// Every directory that a node uses, locked for as long as this lives.
pub struct DataDirs {
    disk: Arc<dyn Disk>,
    directories: Vec<(PathBuf, DirectoryId)>,
    optional: Vec<PathBuf>,
    failed: Vec<PathBuf>,
    node_id: Option<NodeId>,
    cluster_id: Option<ClusterId>,
    _locks: Vec<FileLock>,
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("the data directory {} is in use by another process", .0.display())]
    Locked(PathBuf),
    #[error("the data directory {} {problem}; nothing in it was changed", path.display())]
    Foreign { path: PathBuf, problem: String },
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// One directory may lie inside another, but not in a folder that is named like a partition's.
fn refuse_nesting(paths: &[PathBuf]) -> Result<(), DirectoryError> {
    let is_named_as_log = |folder: &&Path| {
        let name = folder.file_name().and_then(|name| name.to_str());
        name.and_then(parse_log_directory).is_some()
    };
    let is_in_data_directory = |folder: &&Path| paths.iter().any(|outer| folder.parent() == Some(outer));
    for path in paths {
        if let Some(folder) = path.ancestors().filter(is_named_as_log).find(is_in_data_directory) {
            let problem = format!("lies inside another, where {} would be taken for a partition", folder.display());
            return Err(DirectoryError::Foreign { path: path.clone(), problem });
        }
    }
    Ok(())
}

impl DataDirs {
    /// Locks the directories, makes sure that they all belong to this node, and adopts those that are new. It does
    /// without those of `dispensable` that have failed, as long as another has not.
    pub fn open(
        host: &Host,
        paths: &[PathBuf],
        dispensable: &[PathBuf],
        node_id: Option<NodeId>,
    ) -> Result<Self, DirectoryError> {
        refuse_nesting(paths)?;
        let (disk, (directories, failed, _locks)) = (host.disk.clone(), Default::default());
        let dispensable = dispensable.to_vec();
        let mut all = Self { disk, directories, optional: dispensable, failed, node_id, cluster_id: None, _locks };
        for path in paths {
            all.lock_and_add(host, path).or_else(|error| all.skip_failed_directory(path, error, paths.len()))?;
        }
        for (path, id) in all.directories.clone() {
            all.write_identity_files(&path, id)
                .or_else(|error| all.skip_failed_directory(&path, error.into(), paths.len()))?;
        }
        Ok(all)
    }

    fn skip_failed_directory(
        &mut self,
        path: &Path,
        error: DirectoryError,
        in_all: usize,
    ) -> Result<(), DirectoryError> {
        match error {
            DirectoryError::Disk(error)
                if self.is_tolerable_failure(path, &error) && self.failed.len() + 1 < in_all =>
            {
                tracing::error!("this node starts without the directory {}: {error}", path.display());
                self.directories.retain(|(opened, _)| opened != path);
                self.failed.push(path.to_owned());
                Ok(())
            }
            error => Err(error),
        }
    }

    fn is_tolerable_failure(&self, path: &Path, error: &DiskError) -> bool {
        error.is_directory_failure() && self.optional.iter().any(|dispensable| dispensable == path)
    }

    fn lock_and_add(&mut self, host: &Host, path: &Path) -> Result<(), DirectoryError> {
        self.disk.create_dir_all(path).during("create", path)?;
        // Once before the lock, whose file does not belong in a stranger's directory, and once under it.
        self.verify_identity(path)?;
        self._locks.push(match self.disk.lock(&path.join(".lock")) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(DirectoryError::Locked(path.to_owned())),
            lock => lock.during("lock", path)?,
        });
        let id = self.verify_identity(path)?.unwrap_or_else(|| DirectoryId::random(host));
        self.directories.push((path.to_owned(), id));
        Ok(())
    }

    pub fn failed(&self) -> &[PathBuf] {
        &self.failed
    }

    pub fn node_id(&self) -> Option<NodeId> {
        self.node_id
    }

    /// Known once the node has been part of a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster_id
    }

    /// `None` for one that has failed.
    pub fn id_of(&self, path: &Path) -> Option<DirectoryId> {
        self.directories.iter().find(|(opened, _)| opened == path).map(|&(_, id)| id)
    }

    /// Writes down what the node has learnt about itself.
    pub fn save_identity(&mut self, node_id: NodeId, cluster_id: Option<ClusterId>) -> Result<(), DiskError> {
        self.node_id = Some(node_id);
        self.cluster_id = self.cluster_id.or(cluster_id);
        for (path, id) in &self.directories {
            match self.write_identity_files(path, *id) {
                // Its logs may be open by now, so it is for their store to give the directory up.
                Err(error) if self.is_tolerable_failure(path, &error) => tracing::warn!("{error}"),
                saved => saved?,
            }
        }
        Ok(())
    }

    /// The directory's id, or `None` if it is new.
    fn verify_identity(&mut self, path: &Path) -> Result<Option<DirectoryId>, DirectoryError> {
        let foreign = |problem: String| DirectoryError::Foreign { path: path.to_owned(), problem };
        let Some(content) = self.read_identity(path)? else {
            // A folder named like a partition would be taken for a stale one, and deleted.
            let names = self.disk.list(path).during("list", path)?;
            return match names.iter().find(|name| crate::store::parse_log_directory(name).is_some()) {
                Some(name) => Err(foreign(format!(
                    "holds {name:?} but no {IDENTITY_FILE}, so its owner is unknown. Put that file back, or move the \
                     directory aside and start on an empty one"
                ))),
                None => Ok(None),
            };
        };
        let identity =
            Properties::parse(&content, IDENTITY_FILE).map_err(|error| foreign(format!("is unreadable: {error}")))?;
        match identity.get(FORMAT_KEY) {
            Some(format) if READABLE_FORMATS.contains(&format) => {}
            Some(other) => return Err(foreign(format!("has format {other:?}, and this version reads up to {FORMAT}"))),
            None => return Err(foreign("belongs to Apache Kafka, not to Floodmark".to_owned())),
        }
        let node_id = parse_field(&identity, "node.id").map_err(foreign)?.map(NodeId);
        adopt_or_match_id(&mut self.node_id, node_id, "node").map_err(foreign)?;
        adopt_or_match_id(&mut self.cluster_id, parse_field(&identity, "cluster.id").map_err(foreign)?, "cluster")
            .map_err(foreign)?;
        let id = parse_field(&identity, "directory.id").map_err(foreign)?;
        id.map(Some).ok_or_else(|| foreign(format!("has no directory.id in its {IDENTITY_FILE}")))
    }

    /// The content of `meta.properties`, or of its copy if that shows it to be missing or damaged.
    fn read_identity(&self, path: &Path) -> Result<Option<Vec<u8>>, DiskError> {
        let original = self.disk.read(&path.join(IDENTITY_FILE), 1 << 16)?;
        let copy = self.disk.read(&path.join(IDENTITY_COPY_FILE), 1 << 16)?.unwrap_or_default();
        let Some(copy) = checksummed::verify(&copy) else { return Ok(original) };
        // Lines are only ever added, so an older copy is a prefix.
        let is_sound = original.as_ref().is_some_and(|original| original.starts_with(copy));
        Ok(if is_sound { original } else { Some(copy.to_vec()) })
    }

    fn write_identity_files(&self, path: &Path, id: DirectoryId) -> Result<(), DiskError> {
        let mut content = format!("version=1\n{FORMAT_KEY}={FORMAT}\ndirectory.id={id}\n");
        content.extend(self.node_id.map(|id| format!("node.id={id}\n")));
        content.extend(self.cluster_id.map(|id| format!("cluster.id={id}\n")));
        let copy = path.join(IDENTITY_COPY_FILE);
        let sealed = checksummed::append_checksum(content.as_bytes());
        let has_copy = self.disk.read(&copy, 1 << 16)?.as_ref() == Some(&sealed);
        if !has_copy {
            self.disk.replace(&copy, &sealed)?;
        }
        let file = path.join(IDENTITY_FILE);
        if self.disk.read(&file, 1 << 16)?.as_deref() != Some(content.as_bytes()) {
            if has_copy {
                tracing::warn!("{} was missing or changed, and is restored from its copy", file.display());
            }
            self.disk.replace(&file, content.as_bytes())?;
            self.disk.fsync_parent(path)?;
        }
        Ok(())
    }
}

fn parse_field<T: FromStr>(identity: &Properties, key: &str) -> Result<Option<T>, String> {
    let parse =
        |text: &str| text.parse().map_err(|_| format!("has the unreadable {key} {text:?} in its {IDENTITY_FILE}"));
    identity.get(key).map(parse).transpose()
}

fn adopt_or_match_id<T: Copy + PartialEq + std::fmt::Display>(
    ours: &mut Option<T>,
    found: Option<T>,
    what: &str,
) -> Result<(), String> {
    match (*ours, found) {
        (Some(ours), Some(found)) if ours != found => Err(format!("belongs to {what} {found}, not to {what} {ours}")),
        _ => {
            *ours = ours.or(found);
            Ok(())
        }
    }
}
