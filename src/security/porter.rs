//! The way in for HTTP. It knows the same certificates, users and tokens as one of Kafka's listeners, and every request
//! brings its own credentials, so there is no session to outlive a password.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use floodmark_config::{ClientAuth, Secret, ServerSecurity};
use floodmark_host::{Host, Socket};
use tokio::time::sleep;

use crate::gate::{Gate, Visitor};
use crate::{Access, Caller, Principal};

pub struct Porter {
    gate: Arc<Gate>,
    needs_certificate: bool,
}

pub enum Credentials {
    Password { user: String, password: Secret },
    Token(Secret),
}

/// Why a request is not let in.
pub enum Denial {
    NoCertificate,
    NoCredentials,
    /// With the reason, for the log alone.
    WrongCredentials(String),
}

impl Visitor {
    pub fn address(&self) -> IpAddr {
        self.caller.address
    }
}

impl Porter {
    /// Blocks.
    pub fn open(host: &Host, config: &ServerSecurity) -> Result<Self, String> {
        let mut config = config.clone();
        // Probes have no certificate, so it is not the handshake that insists on one.
        let insisting = config.tls.as_mut().filter(|tls| tls.client_auth == ClientAuth::Required);
        let needs_certificate = insisting.map(|tls| tls.client_auth = ClientAuth::Requested).is_some();
        Ok(Self { gate: Gate::open(host, "HTTP", &config)?, needs_certificate })
    }

    pub async fn admit(&self, socket: Socket) -> io::Result<(Socket, Visitor)> {
        self.gate.shake_hands_by_tls(socket).await
    }

    pub async fn identify(
        &self,
        visitor: &Visitor,
        credentials: Option<Credentials>,
        access: &Access,
    ) -> Result<Caller, Denial> {
        if self.needs_certificate && !visitor.has_certificate {
            return Err(Denial::NoCertificate);
        }
        let Some(sasl) = &self.gate.config.sasl else { return Ok(visitor.caller.clone()) };
        let (credentials, mut problems) = (credentials.ok_or(Denial::NoCredentials)?, Vec::new());
        for method in &self.gate.methods {
            match method.verify(&self.gate.host, &credentials, access).await {
                Some(Ok(user)) => return Ok(Caller { principal: Principal::user(&user), ..visitor.caller }),
                Some(Err(failure)) => problems.push(failure.reason),
                None => {}
            }
        }
        sleep(sasl.failure_delay).await;
        Err(Denial::WrongCredentials(problems.pop().unwrap_or("no mechanism takes such credentials".to_owned())))
    }
}
