//! The way in for HTTP. It knows the same certificates, users and tokens as one of Kafka's listeners, and every request
//! brings its own credentials, so there is no session to outlive a password.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use floodmark_config::{ClientAuth, Secret, ServerSecurity};
use floodmark_host::{Host, Socket};
use tokio::time::sleep;

use crate::authenticator::{Authenticator, TlsIdentity};
use crate::{AccessMetadata, Caller, Principal};

pub struct HttpAuthenticator {
    authenticator: Arc<Authenticator>,
    needs_certificate: bool,
}

pub enum HttpCredentials {
    Password { user: String, password: Secret },
    Token(Secret),
}

/// Why a request is not let in.
pub enum HttpAuthError {
    NoCertificate,
    NoCredentials,
    /// With the reason, for the log alone.
    WrongCredentials(String),
}

impl TlsIdentity {
    pub fn address(&self) -> IpAddr {
        self.caller.address
    }
}

impl HttpAuthenticator {
    /// Blocks.
    pub fn open(host: &Host, config: &ServerSecurity) -> Result<Self, String> {
        let mut config = config.clone();
        // Probes have no certificate, so it is not the handshake that insists on one.
        let insisting = config.tls.as_mut().filter(|tls| tls.client_auth == ClientAuth::Required);
        let needs_certificate = insisting.map(|tls| tls.client_auth = ClientAuth::Requested).is_some();
        Ok(Self { authenticator: Authenticator::open(host, "HTTP", &config)?, needs_certificate })
    }

    pub async fn accept(&self, socket: Socket) -> io::Result<(Socket, TlsIdentity)> {
        self.authenticator.tls_handshake(socket).await
    }

    pub async fn authenticate(
        &self,
        visitor: &TlsIdentity,
        credentials: Option<HttpCredentials>,
        access: &AccessMetadata,
    ) -> Result<Caller, HttpAuthError> {
        if self.needs_certificate && !visitor.has_certificate {
            return Err(HttpAuthError::NoCertificate);
        }
        let Some(sasl) = &self.authenticator.config.sasl else { return Ok(visitor.caller.clone()) };
        let (credentials, mut problems) = (credentials.ok_or(HttpAuthError::NoCredentials)?, Vec::new());
        for method in &self.authenticator.sasl_servers {
            match method.verify(&self.authenticator.host, &credentials, access).await {
                Some(Ok(user)) => return Ok(Caller { principal: Principal::user(&user), ..visitor.caller }),
                Some(Err(failure)) => problems.push(failure.log_message),
                None => {}
            }
        }
        sleep(sasl.failure_delay).await;
        Err(HttpAuthError::WrongCredentials(problems.pop().unwrap_or("no mechanism takes such credentials".to_owned())))
    }
}
