//! TLS by rustls, with the stores, trust and names that Kafka's users bring.

mod names;
mod stores;
mod stream;
mod trust;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::{ClientAuth, TlsConfig, TlsStore};
use floodmark_host::{Host, Socket};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, SupportedProtocolVersion, version};

use names::MappingRules;
pub use stores::authorities;
use trust::CertificateVerifier;

use crate::Principal;
use crate::reloadable::{FILE_CHECK_INTERVAL, RawContent, Reloadable};

/// A disk that is stuck must not keep nodes from reaching each other.
const RELOAD_TIMEOUT: Duration = Duration::from_millis(100);

pub struct TlsAcceptor {
    server: Arc<Reloadable<ServerConfig>>,
    rules: MappingRules,
}

pub struct TlsConnector {
    client: Arc<Reloadable<ClientTls>>,
    rules: MappingRules,
}

struct ClientTls {
    config: Arc<ClientConfig>,
    identity: Option<Arc<CertifiedKey>>,
}

impl TlsAcceptor {
    /// Blocks.
    pub fn open(config: &TlsConfig, listener: &str) -> Result<Self, String> {
        let server = load(config, format!("the certificates of listener {listener}"), server_config)?;
        Ok(Self { server, rules: MappingRules::parse(&config.mapping_rules)? })
    }

    /// Also returns the subject of the client's certificate, if it has shown one.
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
    /// Blocks.
    pub fn open(config: &TlsConfig) -> Result<Self, String> {
        let client = load(config, "the certificates for dialling".to_owned(), client_config)?;
        Ok(Self { client, rules: MappingRules::parse(&config.mapping_rules)? })
    }

    pub async fn connect(&self, host: &Host, name: &str, socket: Socket) -> io::Result<Socket> {
        let name = ServerName::try_from(name.to_owned()).unwrap_or(socket.remote.ip().into());
        let connection = ClientConnection::new(current(&self.client, host).await?.config.clone(), name);
        Ok(stream::handshake(connection.map_err(io::Error::other)?.into(), socket).await?.0)
    }

    /// Who its certificate makes it, on a listener with the same settings.
    pub fn principal(&self) -> Option<Principal> {
        let identity = self.client.value()?.identity.clone()?;
        self.rules.apply(&names::subject(identity.cert.first()?).ok()?).ok()
    }
}

async fn current<T: Send + Sync + 'static>(files: &Arc<Reloadable<T>>, host: &Host) -> io::Result<Arc<T>> {
    Ok(files.reload_if_older_than(FILE_CHECK_INTERVAL, RELOAD_TIMEOUT, host).await.ok_or(io::ErrorKind::NotFound)?)
}

/// What either end is built from.
struct TlsMaterial {
    provider: Arc<CryptoProvider>,
    versions: Vec<&'static SupportedProtocolVersion>,
    identity: Option<Arc<CertifiedKey>>,
    truststore: Vec<u8>,
}

type BuildConfig<T> = fn(&TlsConfig, TlsMaterial) -> Result<T, String>;

fn load<T: Send + Sync + 'static>(
    config: &TlsConfig,
    what: String,
    build: BuildConfig<T>,
) -> Result<Arc<Reloadable<T>>, String> {
    let (files, config) = ([config.keystore.clone(), config.truststore.clone()], config.clone());
    let read = move || files.iter().map(|store| store.as_ref().map_or(Ok(Vec::new()), stores::read)).collect();
    let parse = move |content: &RawContent| {
        let provider = provider(&config.cipher_suites)?;
        let identity = |store: &TlsStore| stores::identity(store, &content[0], config.key_password.as_ref(), &provider);
        let identity = config.keystore.as_ref().map(identity).transpose()?.map(Arc::new);
        let versions = [(config.allows_tls_1_3, &version::TLS13), (config.allows_tls_1_2, &version::TLS12)];
        let versions = versions.into_iter().filter_map(|(is_allowed, version)| is_allowed.then_some(version)).collect();
        build(&config, TlsMaterial { provider, versions, identity, truststore: content[1].clone() })
    };
    let files = Reloadable::new(what, read, parse);
    files.load().map(|_| files)
}

pub fn provider(wanted: &[String]) -> Result<Arc<CryptoProvider>, String> {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but needs no CMake or C++ to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    let name =
        |suite: &rustls::SupportedCipherSuite| suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
    let known = Vec::from_iter(provider.cipher_suites.iter().map(name));
    provider.cipher_suites.retain(|suite| wanted.is_empty() || wanted.contains(&name(suite)));
    match provider.cipher_suites.is_empty() {
        true => Err(format!("ssl.cipher.suites has none of {}", known.join(", "))),
        false => Ok(Arc::new(provider)),
    }
}

fn server_config(config: &TlsConfig, parts: TlsMaterial) -> Result<ServerConfig, String> {
    let builder = ServerConfig::builder_with_provider(parts.provider.clone()).with_protocol_versions(&parts.versions);
    let builder = match config.client_auth {
        ClientAuth::None => builder.map_err(unusable)?.with_no_client_auth(),
        _ => builder.map_err(unusable)?.with_client_cert_verifier(trust(config, &parts)?),
    };
    let identity = parts.identity.ok_or("there is no key")?;
    let mut server = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    // Kafka's connections last, and a resumed one would not be checked against a trust store that has changed.
    (server.session_storage, server.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(server)
}

fn client_config(config: &TlsConfig, parts: TlsMaterial) -> Result<ClientTls, String> {
    let builder = ClientConfig::builder_with_provider(parts.provider.clone()).with_protocol_versions(&parts.versions);
    let builder = builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(trust(config, &parts)?);
    let mut client = match &parts.identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.clone()))),
        None => builder.with_no_client_auth(),
    };
    client.resumption = rustls::client::Resumption::disabled();
    Ok(ClientTls { config: Arc::new(client), identity: parts.identity })
}

fn trust(config: &TlsConfig, parts: &TlsMaterial) -> Result<Arc<CertificateVerifier>, String> {
    let certificates = stores::certificates_or_system(config.truststore.as_ref(), &parts.truststore)?;
    Ok(Arc::new(CertificateVerifier::new(config, certificates, parts.provider.signature_verification_algorithms)))
}

fn unusable(error: rustls::Error) -> String {
    format!("ssl.enabled.protocols and ssl.cipher.suites do not go together: {error}")
}
