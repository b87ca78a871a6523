//! PLAIN (RFC 4616).

use floodmark_config::Secret;
use floodmark_wire::Malformed;

use super::{check_authorization_id, utf8};

pub fn message(user: &str, password: &Secret) -> Vec<u8> {
    format!("\0{user}\0{}", password.expose()).into()
}

pub fn parse(message: &[u8]) -> Result<(String, Secret), Malformed> {
    match Vec::from_iter(utf8(message)?.splitn(4, '\0'))[..] {
        [acts_as, user, password] if !user.is_empty() && !password.is_empty() => {
            check_authorization_id(user, Some(acts_as).filter(|name| !name.is_empty()))
                .map(|()| (user.to_owned(), password.into()))
        }
        _ => Err(Malformed::new("the message does not hold a user and a password")),
    }
}
