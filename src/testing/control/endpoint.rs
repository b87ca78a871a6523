//! Where a cluster's chaos controls listen, and the secret that they ask for.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use floodmark_host::Host;
use serde::{Deserialize, Serialize};

use crate::cluster::{ClusterDirectory, chaos_directory};

const FILE_NAME: &str = "control.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct ControlEndpoint {
    pub url: String,
    /// Every request must have this as its bearer token. It is new for each run of a cluster.
    pub token: String,
}

impl ControlEndpoint {
    pub(crate) fn generate(host: &Host, port: u16) -> Self {
        Self { url: format!("http://127.0.0.1:{port}"), token: format!("{:032x}", host.random_u128()) }
    }

    /// The link that opens the controls in a browser, which sends the part after `#` to no server.
    pub fn page_url(&self) -> String {
        format!("{}/#{}", self.url, self.token)
    }

    /// Saves this in a new directory that only this user can enter.
    pub(crate) fn save(&self, cluster_directory: &ClusterDirectory) -> Result<()> {
        cluster_directory.remove_chaos_directory()?;
        let directory = chaos_directory(cluster_directory.path());
        let content = serde_json::to_vec(self)?;
        let create = DirBuilder::new().mode(0o700).create(&directory);
        let saved = create.and_then(|()| fs::write(directory.join(FILE_NAME), content));
        saved.with_context(|| format!("cannot write to {}", directory.display()))
    }

    /// Finds the controls of the cluster that runs in `data_dir`.
    pub fn load(data_dir: &Path) -> Result<Self> {
        let path = chaos_directory(data_dir).join(FILE_NAME);
        let content = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("no `floodmark cluster` is running in {}; start one, or pass its --data-dir", data_dir.display())
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        serde_json::from_slice(&content).with_context(|| format!("{} is damaged", path.display()))
    }
}
