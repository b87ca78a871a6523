//! SASL's GSSAPI mechanism (RFC 4752), which is Kerberos.
//!
//! The two ends first exchange GSS-API tokens until each knows the other. The server then offers security layers, of
//! which Kafka uses none, and the client accepts that and names the user that it acts as.

#[cfg_attr(feature = "kerberos", path = "system_library.rs")]
#[cfg_attr(not(feature = "kerberos"), path = "no_library.rs")]
mod library;
mod names;

use std::sync::Arc;

use floodmark_config::{KerberosLogin, KerberosService};
use floodmark_host::Host;
use tokio::sync::Semaphore;

use library::{Credential, SecurityContext};
pub use names::NameRules;

use super::{check_authorization_id, utf8};
use crate::Principal;

/// The message that offers or chooses no security layer, and so has no maximum message size.
const NO_SECURITY_LAYER: [u8; 4] = [1, 0, 0, 0];
/// How many logins of one listener are in the library at once. Each reads the keytab and writes the replay cache.
const CONCURRENT_LOGINS: usize = 4;

/// Accepts the Kerberos logins of one listener.
pub(crate) struct KerberosAcceptor {
    credential: Credential,
    rules: NameRules,
    permits: Arc<Semaphore>,
}

/// The server's state in the middle of a login.
pub struct KerberosExchange {
    context: SecurityContext,
    has_offered_layers: bool,
}

pub(crate) enum KerberosStep {
    /// The login continues, after this message is sent to the client.
    Next(KerberosExchange, Vec<u8>),
    Done(Principal),
}

/// Logs in to brokers with Kerberos.
pub(crate) struct KerberosInitiator {
    login: KerberosLogin,
    /// The user that a listener with the same rules sees, if the principal is known.
    pub user: Option<Principal>,
}

/// The client's state in the middle of a login.
pub(crate) struct KerberosClient(SecurityContext);

impl KerberosAcceptor {
    /// Reads the keytab, blocking.
    pub fn open(service: &KerberosService) -> Result<Self, String> {
        let credential = Credential::to_accept(&service.principal, service.keytab.as_deref())?;
        let rules = NameRules::parse(&service.name_rules, library::default_realm()?)?;
        Ok(Self { credential, rules, permits: Semaphore::new(CONCURRENT_LOGINS).into() })
    }

    /// Handles the client's next message. `exchange` is `None` for its first.
    pub async fn step(
        &self,
        host: &Host,
        exchange: Option<KerberosExchange>,
        message: &[u8],
    ) -> Result<KerberosStep, String> {
        let begin =
            || KerberosExchange { context: SecurityContext::accept(&self.credential), has_offered_layers: false };
        let mut exchange = exchange.unwrap_or_else(begin);
        if exchange.has_offered_layers {
            return self.finish(exchange.context, message).map(KerberosStep::Done);
        }
        let message = message.to_vec();
        let advance = move || {
            let token = if exchange.context.is_established() { None } else { exchange.context.step(Some(&message))? };
            exchange.has_offered_layers = token.is_none();
            let response = token.map_or_else(|| exchange.context.wrap(&NO_SECURITY_LAYER), Ok)?;
            Ok(KerberosStep::Next(exchange, response))
        };
        host.blocking_with_permit(&self.permits, advance).await
    }

    fn finish(&self, mut context: SecurityContext, message: &[u8]) -> Result<Principal, String> {
        let choice = context.unwrap(message)?;
        let Some(([1, ..], authorization_id)) = choice.split_first_chunk::<4>() else {
            return Err("the client has chosen a security layer, and none was offered".to_owned());
        };
        let principal = context.client_principal()?;
        let authorization_id =
            Some(utf8(authorization_id).map_err(|problem| problem.to_string())?).filter(|id| !id.is_empty());
        check_authorization_id(&principal, authorization_id).map_err(|problem| problem.to_string())?;
        Ok(Principal::user(&self.rules.apply(&principal)?))
    }
}

impl KerberosInitiator {
    pub fn open(login: &KerberosLogin) -> Result<Self, String> {
        let realm = library::default_realm()?;
        let principal = login
            .principal
            .as_ref()
            .map(|name| if name.contains('@') { name.clone() } else { format!("{name}@{realm}") });
        let rules = NameRules::parse(&login.name_rules, realm)?;
        let user = principal.and_then(|principal| rules.apply(&principal).ok()).map(|name| Principal::user(&name));
        Ok(Self { login: login.clone(), user })
    }

    /// Gets a ticket for the broker on `server_host`. Returns the client's state, and its first message.
    pub async fn begin(&self, host: &Host, server_host: &str) -> Result<(KerberosClient, Vec<u8>), String> {
        let KerberosLogin { service_name, principal, keytab, .. } = self.login.clone();
        let service = format!("{service_name}@{server_host}");
        let get_ticket = move || {
            let credential = Credential::to_initiate(principal.as_deref(), keytab.as_deref())?;
            let mut context = SecurityContext::initiate(&credential, &service)?;
            let token = context.step(None)?.unwrap_or_default();
            Ok((KerberosClient(context), token))
        };
        host.blocking(get_ticket).await
    }
}

impl KerberosClient {
    /// Returns the reply to the server's `message`, and whether that reply is the last.
    pub fn reply_to(&mut self, message: &[u8]) -> Result<(Vec<u8>, bool), String> {
        if !self.0.is_established() {
            return Ok((self.0.step(Some(message))?.unwrap_or_default(), false));
        }
        self.0.unwrap(message)?;
        Ok((self.0.wrap(&NO_SECURITY_LAYER)?, true))
    }
}
