//! The messages of the PLAIN mechanism (RFC 4616).

use floodmark_config::Secret;
use floodmark_wire::Malformed;

use super::{check_authorization_id, utf8};

/// Builds the client's message.
pub fn message(user: &str, password: &Secret) -> Vec<u8> {
    format!("\0{user}\0{}", password.expose()).into()
}

/// Parses the client's message into a user name and a password.
pub fn parse(message: &[u8]) -> Result<(String, Secret), Malformed> {
    match Vec::from_iter(utf8(message)?.splitn(4, '\0'))[..] {
        [authorization_id, user, password] if !user.is_empty() && !password.is_empty() => {
            check_authorization_id(user, Some(authorization_id).filter(|name| !name.is_empty()))?;
            Ok((user.to_owned(), password.into()))
        }
        _ => Err(Malformed::new("the message does not hold a user and a password")),
    }
}
