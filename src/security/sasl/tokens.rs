//! Fetching OAuth signing keys and tokens from a file or over HTTP. Every function here blocks.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use floodmark_config::{Secret, TlsStore, TokenSource};
use serde_json::Value;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::reloadable::{MAX_CONTENT_BYTES, read_file};
use crate::tls;

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// A file or URL that provides signing keys or tokens.
pub enum OAuthEndpoint {
    File(PathBuf),
    Web(Agent, String),
}

impl OAuthEndpoint {
    /// Parses `url`. An https server's certificate may come from one of the system's authorities, or from one in
    /// `truststore`.
    pub fn new(url: &str, truststore: Option<&TlsStore>) -> Result<Self, String> {
        if let Some(path) = url.strip_prefix("file:") {
            return Ok(Self::File(path.strip_prefix("//").unwrap_or(path).into()));
        }
        let mut roots = Vec::new();
        if url.starts_with("https:") {
            // `None` selects the system's authorities.
            for store in [None].into_iter().chain(truststore.map(Some)) {
                roots.extend(tls::authorities(store)?.iter().map(|der| Certificate::from_der(der).to_owned()));
            }
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::Specific(Arc::new(roots)));
        let tls = tls.unversioned_rustls_crypto_provider(tls::provider(&[])?).build();
        let config =
            Agent::config_builder().tls_config(tls).proxy(None).max_redirects(0).timeout_global(Some(HTTP_TIMEOUT));
        Ok(Self::Web(config.max_idle_connections(0).build().into(), url.to_owned()))
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File(_))
    }

    pub fn fetch(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::File(path) => read_file(path),
            Self::Web(agent, url) => self.read_body(agent.get(url).call()),
        }
    }

    /// Reads the token from the file, or requests one with client credentials (RFC 6749, section 4.4). Also returns its
    /// lifetime, which is zero for a file so that the file is read for every login.
    pub fn fetch_token(&self, source: &TokenSource) -> Result<(Secret, Duration), String> {
        let (Self::Web(agent, url), Some((id, secret))) = (self, &source.client) else {
            return Ok((
                String::from_utf8_lossy(&self.fetch()?).trim_start_matches('\u{feff}').trim().into(),
                Duration::ZERO,
            ));
        };
        let basic = base64::prelude::BASE64_STANDARD.encode(format!("{id}:{}", secret.expose()));
        let form = [("grant_type", "client_credentials")]
            .into_iter()
            .chain(source.scope.as_deref().map(|scope| ("scope", scope)));
        let body = self.read_body(agent.post(url).header("Authorization", format!("Basic {basic}")).send_form(form))?;
        // A body that is not JSON is reported below, as lacking a token.
        let grant: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = grant["access_token"].as_str().ok_or_else(|| format!("{self} gave no access_token"))?;
        Ok((token.into(), Duration::from_secs(grant["expires_in"].as_u64().unwrap_or(0).min(u32::MAX.into()))))
    }

    fn read_body(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Vec<u8>, String> {
        let body = response.and_then(|response| match response.status() {
            status if status.is_success() => {
                response.into_body().into_with_config().limit(MAX_CONTENT_BYTES).read_to_vec()
            }
            status => Err(ureq::Error::StatusCode(status.as_u16())),
        });
        body.map_err(|error| format!("cannot get {self}: {error}"))
    }
}

impl fmt::Display for OAuthEndpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(formatter),
            // Leave out what may be secret: a password before an `@`, and the query string.
            Self::Web(_, url) => {
                url.split('?').next().and_then(|url| url.rsplit('@').next()).unwrap_or_default().fmt(formatter)
            }
        }
    }
}
