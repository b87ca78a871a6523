//! Sets up TLS on every connection: those of clients, of followers and of the quorum.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use floodmark_config::{ClientSecurity, Properties};
use floodmark_security::SecureConnector;
use tempfile::TempDir;

/// One self-signed certificate for 127.0.0.1, which every node presents and every peer trusts.
pub struct TlsSetup {
    /// Lines to add to each node's properties file.
    pub settings: String,
    /// The path of a properties file for Kafka's tools.
    pub client_file: PathBuf,
    pub connector: Arc<SecureConnector>,
    _directory: TempDir,
}

impl TlsSetup {
    pub fn new() -> Result<Self> {
        let directory = TempDir::new()?;
        let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let [key, trust, client_file] = ["key.pem", "trust.pem", "client"].map(|name| directory.path().join(name));
        fs::write(&key, certified.signing_key.serialize_pem() + &certified.cert.pem())?;
        fs::write(&trust, certified.cert.pem())?;
        let trust = format!("ssl.truststore.type=PEM\nssl.truststore.location={}\n", trust.display());
        let client = format!("security.protocol=SSL\n{trust}");
        fs::write(&client_file, &client)?;
        let security = ClientSecurity::from_client_properties(&Properties::parse(client.as_bytes(), "client")?)?.0;
        let settings = format!(
            "listener.security.protocol.map=PLAINTEXT:SSL,CONTROLLER:SSL\ninter.broker.listener.name=PLAINTEXT\n\
             ssl.keystore.type=PEM\nssl.keystore.location={}\n{trust}",
            key.display()
        );
        let connector = Arc::new(SecureConnector::open(&security).map_err(|problem| anyhow!(problem))?);
        Ok(Self { settings, client_file, connector, _directory: directory })
    }
}
