//! TLS, using rustls, with the key stores, trust rules and principal names that Kafka's users expect.

mod jks;
pub(crate) mod names;
mod stores;
mod stream;
mod trust;
mod unusual_chains;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ClientAuth, TlsConfig, TlsStore};
use floodmark_host::{Host, Socket};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, SupportedProtocolVersion, version};

pub use jks::parse_jks;
use names::MappingRules;
pub use stores::authorities;
use trust::CertificateVerifier;
use unusual_chains::Purpose;

use crate::Principal;
use crate::reloadable::{FILE_CHECK_INTERVAL, RawContent, Reloadable};

/// How long a handshake waits for certificates to be reloaded. A stuck disk must not keep nodes from reaching each
/// other.
const RELOAD_TIMEOUT: Duration = Duration::from_millis(100);

/// The server side of TLS for one listener. It picks up changed certificate files without a restart.
pub struct TlsAcceptor {
    server: Arc<Reloadable<ServerConfig>>,
    rules: MappingRules,
}

/// The client side of TLS. It picks up changed certificate files without a restart.
pub struct TlsConnector {
    client: Arc<Reloadable<ClientTls>>,
    rules: MappingRules,
}

/// A rustls client configuration, and the key and certificate that it presents.
struct ClientTls {
    config: Arc<ClientConfig>,
    identity: Option<Arc<CertifiedKey>>,
}

impl TlsAcceptor {
    /// Loads the listener's key and trust stores, blocking.
    pub fn open(config: &TlsConfig, listener: &str) -> Result<Self, String> {
        let server = load(config, format!("the certificates of listener {listener}"), server_config)?;
        Ok(Self { server, rules: MappingRules::parse(&config.mapping_rules)? })
    }

    /// Performs the handshake. Returns the encrypted socket, and the subject of the client's certificate if it
    /// presented one.
    pub async fn accept(&self, host: &Host, socket: Socket) -> io::Result<(Socket, Option<String>)> {
        let connection = ServerConnection::new(current(&self.server, host).await?).map_err(io::Error::other)?;
        let (socket, certificate) = stream::handshake(connection.into(), socket).await?;
        Ok((socket, certificate.map(|der| names::subject(&der)).transpose().map_err(io::Error::other)?))
    }

    pub fn principal(&self, subject: &str) -> Result<Principal, String> {
        self.rules.apply(subject)
    }
}

impl TlsConnector {
    /// Loads the key and trust stores, blocking.
    pub fn open(config: &TlsConfig) -> Result<Self, String> {
        let client = load(config, "the certificates for outgoing connections".to_owned(), client_config)?;
        Ok(Self { client, rules: MappingRules::parse(&config.mapping_rules)? })
    }

    pub async fn connect(&self, host: &Host, name: &str, socket: Socket) -> io::Result<Socket> {
        let name = ServerName::try_from(name.to_owned()).unwrap_or(socket.remote.ip().into());
        let client = current(&self.client, host).await?;
        let connection = ClientConnection::new(client.config.clone(), name).map_err(io::Error::other)?;
        let (socket, _certificate) = stream::handshake(connection.into(), socket).await?;
        Ok(socket)
    }

    /// The principal that this connector's certificate maps to, on a listener with the same mapping rules.
    pub fn principal(&self) -> Option<Principal> {
        let identity = self.client.value()?.identity.clone()?;
        self.rules.apply(&names::subject(identity.cert.first()?).ok()?).ok()
    }
}

/// Checks that a node with the trust store of `config` would trust a node with its key store. This blocks.
pub fn check_trusts_itself(config: &TlsConfig, now_ms: i64) -> Result<(), String> {
    let parts = load(config, String::new(), |config, material| Ok((verifier(config, &material)?, material.identity)))?;
    let Some((verifier, Some(identity))) = parts.value().as_deref().cloned() else { return Ok(()) };
    let Some(chain) = identity.cert.split_first() else { return Ok(()) };
    let now = UnixTime::since_unix_epoch(Duration::from_millis(now_ms as u64));
    verifier.verify(chain, now, Purpose::Server).map_err(|error| error.to_string())
}

/// Returns the configuration, first reloading it if its files are due for a check.
async fn current<T: Send + Sync + 'static>(files: &Arc<Reloadable<T>>, host: &Host) -> io::Result<Arc<T>> {
    Ok(files.reload_if_older_than(FILE_CHECK_INTERVAL, RELOAD_TIMEOUT, host).await.ok_or(io::ErrorKind::NotFound)?)
}

/// The loaded parts from which a server or client configuration is built.
struct TlsMaterial {
    provider: Arc<CryptoProvider>,
    versions: Vec<&'static SupportedProtocolVersion>,
    identity: Option<Arc<CertifiedKey>>,
    truststore: Vec<u8>,
}

type BuildConfig<T> = fn(&TlsConfig, TlsMaterial) -> Result<T, String>;

/// Loads the key and trust stores, and builds a configuration that is rebuilt whenever they change.
fn load<T: Send + Sync + 'static>(
    config: &TlsConfig,
    description: String,
    build: BuildConfig<T>,
) -> Result<Arc<Reloadable<T>>, String> {
    let files = [config.keystore.clone(), config.truststore.clone()];
    let config = config.clone();
    let read = move || files.iter().map(|store| store.as_ref().map_or(Ok(Vec::new()), stores::read)).collect();
    let parse = move |content: &RawContent| {
        let provider = provider(&config.cipher_suites)?;
        let identity = |store: &TlsStore| stores::identity(store, &content[0], config.key_password.as_ref(), &provider);
        let identity = config.keystore.as_ref().map(identity).transpose()?.map(Arc::new);
        let versions = [(config.allows_tls_1_3, &version::TLS13), (config.allows_tls_1_2, &version::TLS12)];
        let versions = versions.into_iter().filter_map(|(is_allowed, version)| is_allowed.then_some(version)).collect();
        build(&config, TlsMaterial { provider, versions, identity, truststore: content[1].clone() })
    };
    let files = Reloadable::new(description, read, parse);
    files.load()?;
    Ok(files)
}

/// Returns a crypto provider limited to the `wanted` cipher suites, or with all of them if that is empty.
pub fn provider(wanted: &[String]) -> Result<Arc<CryptoProvider>, String> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but needs no CMake or C++ to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    let name =
        |suite: &rustls::SupportedCipherSuite| suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
    let known = Vec::from_iter(provider.cipher_suites.iter().map(name));
    provider.cipher_suites.retain(|suite| wanted.is_empty() || wanted.contains(&name(suite)));
    if provider.cipher_suites.is_empty() {
        return Err(format!("ssl.cipher.suites has none of {}", known.join(", ")));
    }
    Ok(Arc::new(provider))
}

fn server_config(config: &TlsConfig, material: TlsMaterial) -> Result<ServerConfig, String> {
    let builder =
        ServerConfig::builder_with_provider(material.provider.clone()).with_protocol_versions(&material.versions);
    let builder = match config.client_auth {
        ClientAuth::None => builder.map_err(incompatible_settings)?.with_no_client_auth(),
        _ => builder.map_err(incompatible_settings)?.with_client_cert_verifier(verifier(config, &material)?),
    };
    let identity = material.identity.ok_or("there is no key")?;
    let mut server = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    // Disable session resumption. Kafka's connections are long-lived, so it would gain little, and a resumed session
    // would not be checked against a trust store that has changed.
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    Ok(server)
}

fn client_config(config: &TlsConfig, material: TlsMaterial) -> Result<ClientTls, String> {
    let builder =
        ClientConfig::builder_with_provider(material.provider.clone()).with_protocol_versions(&material.versions);
    let builder = builder
        .map_err(incompatible_settings)?
        .dangerous()
        .with_custom_certificate_verifier(verifier(config, &material)?);
    let mut client = match &material.identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.clone()))),
        None => builder.with_no_client_auth(),
    };
    client.resumption = rustls::client::Resumption::disabled();
    Ok(ClientTls { config: Arc::new(client), identity: material.identity })
}

fn verifier(config: &TlsConfig, material: &TlsMaterial) -> Result<Arc<CertificateVerifier>, String> {
    let certificates = stores::certificates_or_system(config.truststore.as_ref(), &material.truststore)?;
    Ok(Arc::new(CertificateVerifier::new(config, certificates, material.provider.signature_verification_algorithms)))
}

fn incompatible_settings(error: rustls::Error) -> String {
    format!("ssl.enabled.protocols and ssl.cipher.suites do not go together: {error}")
}
