//! TLS on every connection: clients', followers' and the quorum's.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use floodmark_config::{ClientSecurity, Properties};
use floodmark_security::SecureConnector;
use tempfile::TempDir;

/// One certificate for 127.0.0.1, which every node shows and everybody trusts.
pub struct TlsSetup {
    /// Lines for a node's file.
    pub settings: String,
    /// A client's properties.
    pub client_file: PathBuf,
    pub connector: Arc<SecureConnector>,
    _directory: TempDir,
}

impl TlsSetup {
    pub fn new() -> Result<Self> {
        let (directory, made) = (TempDir::new()?, rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?);
        let [key, trust, client_file] = ["key.pem", "trust.pem", "client"].map(|name| directory.path().join(name));
        fs::write(&key, made.signing_key.serialize_pem() + &made.cert.pem())?;
        fs::write(&trust, made.cert.pem())?;
        let trust = format!("ssl.truststore.type=PEM\nssl.truststore.location={}\n", trust.display());
        let client = format!("security.protocol=SSL\n{trust}");
        fs::write(&client_file, &client)?;
        let security = ClientSecurity::from_client_properties(&Properties::parse(client.as_bytes(), "client")?)?.0;
        let settings = format!(
            "listener.security.protocol.map=PLAINTEXT:SSL,CONTROLLER:SSL\ninter.broker.listener.name=PLAINTEXT\n\
             ssl.keystore.type=PEM\nssl.keystore.location={}\n{trust}",
            key.display()
        );
        let dialer = Arc::new(SecureConnector::open(&security).map_err(|problem| anyhow!(problem))?);
        Ok(Self { settings, client_file, connector: dialer, _directory: directory })
    }
}
