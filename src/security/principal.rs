//! The identity of a request's sender.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const PREFIX: &str = "User:";
const ANONYMOUS: &str = "ANONYMOUS";

/// A Kafka principal, in the form `User:NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Principal(Arc<str>);

/// The principal and IP address that a request comes from, which is what ACLs are matched against.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub principal: Principal,
    pub address: IpAddr,
}

impl Principal {
    pub fn user(name: &str) -> Self {
        Self(format!("{PREFIX}{name}").into())
    }

    pub fn anonymous() -> Self {
        Self::user(ANONYMOUS)
    }

    pub fn is_anonymous(&self) -> bool {
        self.name() == ANONYMOUS
    }

    pub fn name(&self) -> &str {
        self.0.strip_prefix(PREFIX).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Prints the principal safely for a log line: shortened, and with control characters replaced.
impl fmt::Display for Principal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.300}", self.0.replace(char::is_control, "?"))
    }
}
