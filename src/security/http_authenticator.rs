//! Authenticating HTTP requests, with the same certificates, users and tokens as one of the Kafka listeners.
//!
//! Every request carries its own credentials, so there is no session that could outlive a password.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use floodmark_config::{ClientAuth, Secret, ServerSecurity};
use floodmark_host::{Host, Socket};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::authenticator::{Authenticator, TlsIdentity};
use crate::{AccessMetadata, Caller, Principal};

/// Authenticates the connections and requests of the HTTP listener.
pub struct HttpAuthenticator(Mutex<HttpSecurity>);

#[derive(Clone)]
struct HttpSecurity {
    authenticator: Arc<Authenticator>,
    needs_certificate: bool,
}

/// The credentials in a request's `Authorization` header.
pub enum HttpCredentials {
    Password { user: String, password: Secret },
    Token(Secret),
}

/// Why a request could not be authenticated.
pub enum HttpAuthError {
    NoCertificate,
    NoCredentials,
    /// Holds the reason, which is for the log and must not be sent to the client.
    WrongCredentials(String),
}

impl TlsIdentity {
    pub fn address(&self) -> IpAddr {
        self.caller.address
    }
}

impl HttpSecurity {
    fn open(host: &Host, config: &ServerSecurity) -> Result<Self, String> {
        let mut config = config.clone();
        // Health probes have no certificate, so the TLS handshake must not require one. `authenticate` does instead.
        let mut needs_certificate = false;
        if let Some(tls) = &mut config.tls
            && tls.client_auth == ClientAuth::Required
        {
            tls.client_auth = ClientAuth::Requested;
            needs_certificate = true;
        }
        Ok(Self { authenticator: Authenticator::open(host, "HTTP", &config)?, needs_certificate })
    }
}

impl HttpAuthenticator {
    /// Loads the certificates, users and signing keys. This blocks on files and the network.
    pub fn open(host: &Host, config: &ServerSecurity) -> Result<Self, String> {
        Ok(Self(Mutex::new(HttpSecurity::open(host, config)?)))
    }

    /// Like [`Self::open`], in the place of the present settings.
    pub fn reopen(&self, host: &Host, config: &ServerSecurity) -> Result<(), String> {
        let security = HttpSecurity::open(host, config)?;
        *self.0.lock() = security;
        Ok(())
    }

    /// Performs the TLS handshake, if the listener uses TLS.
    pub async fn accept(&self, socket: Socket) -> io::Result<(Socket, TlsIdentity)> {
        let authenticator = self.0.lock().authenticator.clone();
        authenticator.tls_handshake(socket).await
    }

    /// Identifies the caller of one request, trying its credentials against each enabled SASL mechanism.
    pub async fn authenticate(
        &self,
        identity: &TlsIdentity,
        credentials: Option<HttpCredentials>,
        access: &AccessMetadata,
    ) -> Result<Caller, HttpAuthError> {
        let HttpSecurity { authenticator, needs_certificate } = self.0.lock().clone();
        if needs_certificate && !identity.has_certificate {
            return Err(HttpAuthError::NoCertificate);
        }
        let Some(sasl) = &authenticator.config.sasl else { return Ok(identity.caller.clone()) };
        let credentials = credentials.ok_or(HttpAuthError::NoCredentials)?;
        let mut problems = Vec::new();
        for server in &authenticator.sasl_servers {
            match server.verify(&authenticator.host, &credentials, access).await {
                Some(Ok(user)) => return Ok(Caller { principal: Principal::user(&user), ..identity.caller }),
                Some(Err(failure)) => problems.push(failure.log_message),
                None => {}
            }
        }
        sleep(sasl.failure_delay).await;
        Err(HttpAuthError::WrongCredentials(
            problems.pop().unwrap_or("no enabled mechanism accepts this kind of credentials".to_owned()),
        ))
    }
}
