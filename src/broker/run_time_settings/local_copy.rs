//! A node's own copy of the run-time settings of its listeners. A starting node needs their credentials to reach the
//! quorum, so it cannot wait to read them from the metadata.

use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::table::CORDONED_LOG_DIRS;
use floodmark_config::{NodeConfig, Overrides, Properties};
use floodmark_host::{DiskResult, Host, IoContext};

use super::{HOW_TO_MEND, check_credentials, is_per_broker};

const MAX_FILE_BYTES: u64 = 16 << 20;

fn folder(config: &NodeConfig) -> PathBuf {
    config.metadata_dir.join("settings")
}

fn file(config: &NodeConfig) -> PathBuf {
    folder(config).join("run-time.properties")
}

/// Returns the settings that a node starts with: `config`, overridden by the copy. This blocks.
pub fn apply_local_copy(host: &Host, config: &Arc<NodeConfig>) -> Result<Arc<NodeConfig>, String> {
    let path = file(config);
    // A broker can run without a directory that has failed, and serves no client until it has read the metadata.
    let Ok(Some(content)) = host.disk.read(&path, MAX_FILE_BYTES) else { return Ok(config.clone()) };
    let refuse = |problem: String| format!("with the settings in {}: {problem}. {HOW_TO_MEND}", path.display());
    let copy = Properties::parse(&content, &path.display().to_string()).map_err(|error| refuse(error.0))?;
    let overrides: Overrides = copy.iter().map(|property| (property.key.clone(), property.value.clone())).collect();
    let config = config.with_overrides(&Overrides::new(), &overrides).map_err(|error| refuse(error.0))?;
    if let Some(problem) = check_credentials(host, &config).into_iter().next() {
        return Err(refuse(problem));
    }
    let keys = Vec::from_iter(overrides.into_keys()).join(", ");
    tracing::info!("{} overrides these settings: {}. {HOW_TO_MEND}", path.display(), keys.escape_debug());
    Ok(Arc::new(config))
}

/// Brings the copy up to date with the node's `overrides`. This blocks.
pub fn save_local_copy(host: &Host, config: &NodeConfig, overrides: &Overrides) -> DiskResult<()> {
    let mut copy = Properties::default();
    for (key, value) in overrides.iter().filter(|(key, _)| is_about_listeners(key)) {
        copy.set(key, value, "");
    }
    let content = copy.to_file_text().into_bytes();
    let folder = folder(config);
    let path = file(config);
    if host.disk.read(&path, MAX_FILE_BYTES)?.unwrap_or_default() == content {
        return Ok(());
    }
    if content.is_empty() {
        host.disk.remove_if_exists(&path)?;
        return host.disk.fsync_parent(&path);
    }
    host.disk.create_dir_all(&folder).during("create", &folder)?;
    host.disk.keep_others_out(&folder).during("protect", &folder)?;
    host.disk.fsync_parent(&folder)?;
    host.disk.replace(&path, &content)
}

fn is_about_listeners(key: &str) -> bool {
    is_per_broker(key) && key != CORDONED_LOG_DIRS.name
}
