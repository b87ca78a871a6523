//! A node's data directories: their locks, and the `meta.properties` that says which node and cluster each belongs to.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use floodmark_config::Properties;
use floodmark_host::{Disk, DiskError, DiskResult, FileLock, Host, IoContext, OpenMode};
use floodmark_wire::{ClusterId, DirectoryId, NodeId};

use crate::{checksummed, formatted, parse_log_directory};

const IDENTITY_FILE: &str = "meta.properties";
/// The key for the version of the directory's layout and of every file in it. Kafka's own directories lack this key.
const FORMAT_KEY: &str = "floodmark.format";
const FORMAT: &str = "3";
/// A directory of an earlier format only lacks files that it gains as it is used, so it needs no migration beyond being
/// opened.
const READABLE_FORMATS: [&str; 3] = ["1", "2", FORMAT];
/// A copy of `meta.properties` with a checksum. Without it, one damaged character in an id would make the directory
/// look like another node's, or like a new disk.
const IDENTITY_COPY_FILE: &str = "meta.properties.copy";

/// Every directory that a node uses. They stay locked until this value is dropped.
pub struct DataDirs {
    disk: Arc<dyn Disk>,
    directories: Vec<(PathBuf, DirectoryId)>,
    /// The directories that the node can run without.
    optional: Vec<PathBuf>,
    failed: Vec<PathBuf>,
    /// The directories that a format step has prepared and nothing has used, each with its `meta.properties`.
    only_formatted: BTreeMap<PathBuf, Vec<u8>>,
    node_id: Option<NodeId>,
    cluster_id: Option<ClusterId>,
    _locks: Vec<FileLock>,
}

/// Why a node cannot use its data directories.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("the data directory {} is in use by another process; stop that, or set another log.dirs", .0.display())]
    Locked(PathBuf),
    #[error("the data directory {} {problem}; nothing in it was changed", path.display())]
    Foreign { path: PathBuf, problem: String },
    #[error(
        "the log directories {} and {} have the same directory.id, so one is a copy of the other; keep only one of them \
         in log.dirs, and start any new directory empty",
        first.display(),
        second.display()
    )]
    SameId { first: PathBuf, second: PathBuf },
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// Fails with [`ErrorKind::NotFound`] unless `path` is still a data directory. Either identity file is enough, since
/// the next startup restores one from the other.
pub(crate) fn check_is_present(disk: &dyn Disk, path: &Path) -> DiskResult<()> {
    let find = |name| {
        let file = path.join(name);
        disk.open(&file, OpenMode::Existing).during("open", &file).map(drop)
    };
    match find(IDENTITY_COPY_FILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => find(IDENTITY_FILE),
        found => found,
    }
}

/// Creates a folder in a data directory. It fails if that directory has been removed or unmounted, because the folder
/// would then be on another disk, where no startup would look for it.
pub(crate) fn create_folder(disk: &dyn Disk, folder: &Path) -> DiskResult<()> {
    check_is_present(disk, folder.parent().unwrap_or(folder))?;
    disk.create_dir_all(folder).during("create", folder)
}

/// Fails if one data directory lies inside another, under a folder whose name looks like a partition's. Other nesting
/// is allowed.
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
    /// Locks the directories, checks that they all belong to this node, and initializes those that are new. A directory
    /// in `optional` that has failed is skipped, as long as some other directory works.
    pub fn open(
        host: &Host,
        paths: &[PathBuf],
        optional: &[PathBuf],
        node_id: Option<NodeId>,
    ) -> Result<Self, DirectoryError> {
        refuse_nesting(paths)?;
        let mut dirs = Self {
            disk: host.disk.clone(),
            directories: Vec::new(),
            optional: optional.to_vec(),
            failed: Vec::new(),
            only_formatted: BTreeMap::new(),
            node_id,
            cluster_id: None,
            _locks: Vec::new(),
        };
        for path in paths {
            if let Err(error) = dirs.lock_and_add(host, path) {
                dirs.skip_failed_directory(path, error, paths.len())?;
            }
        }
        // Write only after every directory has been checked, so that a refusal leaves the identity files unchanged.
        for (path, identity) in std::mem::take(&mut dirs.only_formatted) {
            formatted::take_over(&*dirs.disk, &path, &identity)?;
        }
        for (path, id) in dirs.directories.clone() {
            if let Err(error) = dirs.write_identity_files(&path, id) {
                dirs.skip_failed_directory(&path, error.into(), paths.len())?;
            }
        }
        Ok(dirs)
    }

    /// Continues without the directory at `path` if the node can, and otherwise returns `error`.
    fn skip_failed_directory(
        &mut self,
        path: &Path,
        error: DirectoryError,
        directory_count: usize,
    ) -> Result<(), DirectoryError> {
        match error {
            DirectoryError::Disk(error)
                if self.is_tolerable_failure(path, &error) && self.failed.len() + 1 < directory_count =>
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
        error.is_directory_failure() && self.optional.iter().any(|optional| optional == path)
    }

    fn lock_and_add(&mut self, host: &Host, path: &Path) -> Result<(), DirectoryError> {
        self.disk.create_dir_all(path).during("create", path).map_err(advise_on_path)?;
        // Check once before locking, so that no lock file is left in somebody else's directory, and again under the
        // lock.
        self.verify_identity(path)?;
        let lock = match self.disk.lock(&path.join(".lock")) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(DirectoryError::Locked(path.to_owned())),
            lock => lock.during("lock", path).map_err(advise_on_path)?,
        };
        self._locks.push(lock);
        let id = self.verify_identity(path)?.unwrap_or_else(|| DirectoryId::random(host));
        self.directories.push((path.to_owned(), id));
        Ok(())
    }

    /// The directories that failed while they were being opened.
    pub fn failed(&self) -> &[PathBuf] {
        &self.failed
    }

    pub fn node_id(&self) -> Option<NodeId> {
        self.node_id
    }

    /// The cluster's id, which is known once the node has been part of a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster_id
    }

    /// The id of the directory at `path`, or `None` if that directory has failed.
    pub fn id_of(&self, path: &Path) -> Option<DirectoryId> {
        self.directories.iter().find(|(opened, _)| opened == path).map(|&(_, id)| id)
    }

    /// Writes the node id and the cluster id to every directory. A cluster id that is already known is never replaced.
    pub fn save_identity(&mut self, node_id: NodeId, cluster_id: Option<ClusterId>) -> Result<(), DiskError> {
        self.node_id = Some(node_id);
        self.cluster_id = self.cluster_id.or(cluster_id);
        for (path, id) in &self.directories {
            match self.write_identity_files(path, *id) {
                // The directory's logs may be open by now, so it is left to the `LogStore` to take it offline.
                Err(error) if self.is_tolerable_failure(path, &error) => tracing::warn!("{error}"),
                saved => saved?,
            }
        }
        Ok(())
    }

    /// Checks that the directory belongs to this node and cluster. Returns its id, or `None` if it is new.
    fn verify_identity(&mut self, path: &Path) -> Result<Option<DirectoryId>, DirectoryError> {
        let foreign = |problem: String| DirectoryError::Foreign { path: path.to_owned(), problem };
        let Some(content) = self.read_identity(path)? else {
            // If the directory were adopted, a folder named like a partition could be mistaken for a stale log, and
            // deleted.
            let names = self.disk.list(path).during("list", path)?;
            return match names.iter().find(|name| crate::store::parse_log_directory(name).is_some()) {
                Some(name) => Err(foreign(format!(
                    "holds {name:?} but no {IDENTITY_FILE}, so its owner is unknown. Put that file back, or move the \
                     directory aside and start on an empty one. If the partitions come from another directory, bring \
                     all of its files: its write-ahead log may hold their newest records"
                ))),
                None => Ok(None),
            };
        };
        let identity =
            Properties::parse(&content, IDENTITY_FILE).map_err(|error| foreign(format!("is unreadable: {error}")))?;
        match identity.get(FORMAT_KEY) {
            Some(format) if READABLE_FORMATS.contains(&format) => {}
            Some(other) => return Err(foreign(format!("has format {other:?}, and this version reads up to {FORMAT}"))),
            None if formatted::is_only_formatted(&*self.disk, path)? => {}
            None => {
                let problem = "belongs to Apache Kafka, not to Floodmark. Give Floodmark an empty directory, and copy \
                               Kafka's topics with `floodmark mirror`";
                return Err(foreign(problem.to_owned()));
            }
        }
        let node_id = parse_field(&identity, "node.id").map_err(foreign)?.map(NodeId);
        adopt_or_match_id(&mut self.node_id, node_id, "node").map_err(foreign)?;
        if identity.get(FORMAT_KEY).is_none() {
            self.only_formatted.insert(path.to_owned(), content);
            return Ok(None);
        }
        let cluster_id = parse_field(&identity, "cluster.id").map_err(foreign)?;
        adopt_or_match_id(&mut self.cluster_id, cluster_id, "cluster").map_err(foreign)?;
        let id = parse_field(&identity, "directory.id").map_err(foreign)?;
        id.map(Some).ok_or_else(|| foreign(format!("has no directory.id in its {IDENTITY_FILE}")))
    }

    /// The content of `meta.properties`, or of its copy if the original is missing or contradicts the copy.
    fn read_identity(&self, path: &Path) -> Result<Option<Vec<u8>>, DiskError> {
        let original = self.disk.read(&path.join(IDENTITY_FILE), 1 << 16)?;
        let copy = self.disk.read(&path.join(IDENTITY_COPY_FILE), 1 << 16)?.unwrap_or_default();
        let Some(copy) = checksummed::verify(&copy) else { return Ok(original) };
        // Lines are only ever added, so an older copy is a prefix.
        let is_intact = original.as_ref().is_some_and(|original| original.starts_with(copy));
        Ok(if is_intact { original } else { Some(copy.to_vec()) })
    }

    /// Writes `meta.properties` and its copy, unless they are up to date.
    fn write_identity_files(&self, path: &Path, id: DirectoryId) -> Result<(), DiskError> {
        let mut content = format!("version=1\n{FORMAT_KEY}={FORMAT}\ndirectory.id={id}\n");
        content.extend(self.node_id.map(|id| format!("node.id={id}\n")));
        content.extend(self.cluster_id.map(|id| format!("cluster.id={id}\n")));
        let copy = path.join(IDENTITY_COPY_FILE);
        let with_checksum = checksummed::append_checksum(content.as_bytes());
        let has_copy = self.disk.read(&copy, 1 << 16)?.as_ref() == Some(&with_checksum);
        if !has_copy {
            self.disk.replace(&copy, &with_checksum)?;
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

/// Adds a next step to the errors that a wrong path in the settings causes.
fn advise_on_path(error: DiskError) -> DiskError {
    match error.kind() {
        ErrorKind::AlreadyExists => error.with_advice("a data directory must be a directory, so check log.dirs"),
        ErrorKind::PermissionDenied => error.with_advice("let this user write there, or check log.dirs"),
        _ => error,
    }
}

fn parse_field<T: FromStr>(identity: &Properties, key: &str) -> Result<Option<T>, String> {
    let parse =
        |text: &str| text.parse().map_err(|_| format!("has the unreadable {key} {text:?} in its {IDENTITY_FILE}"));
    identity.get(key).map(parse).transpose()
}

/// Fails if `found` differs from the `known` id. If no id is known yet, `found` becomes it.
fn adopt_or_match_id<T: Copy + PartialEq + std::fmt::Display>(
    known: &mut Option<T>,
    found: Option<T>,
    what: &str,
) -> Result<(), String> {
    match (*known, found) {
        (Some(known), Some(found)) if known != found => {
            Err(format!("belongs to {what} {found}, not to {what} {known}; check this node's settings"))
        }
        _ => {
            *known = known.or(found);
            Ok(())
        }
    }
}
