//! The mechanisms of SASL, on both ends.

pub(crate) mod oauth;
pub(crate) mod plain;
pub mod scram;
pub(crate) mod server;
pub(crate) mod tokens;
mod users;

use floodmark_wire::Malformed;
pub use scram::ScramCredential;

fn utf8(message: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(message).map_err(|_| Malformed::new("the message is not UTF-8"))
}

/// Takes the GS2 header (RFC 5801) off a first message. Returns the header, the name to act as, and the rest.
fn split_gs2_header(message: &str) -> Result<(&str, Option<String>, &str), Malformed> {
    let mut parts = message.splitn(3, ',');
    // With "y" the client could bind to the channel, and knows that this server does not.
    let (Some("n" | "y"), Some(acts_as), Some(rest)) = (parts.next(), parts.next(), parts.next()) else {
        return Err(Malformed::new("the message does not begin with \"n,\""));
    };
    let acts_as = match acts_as.strip_prefix("a=") {
        None if acts_as.is_empty() => None,
        None => return Err(Malformed::new("the header has more than a name to act as")),
        Some(name) => Some(unescape(name)?).filter(|name| !name.is_empty()),
    };
    Ok((&message[..message.len() - rest.len()], acts_as, rest))
}

fn unescape(name: &str) -> Result<String, Malformed> {
    match name.split('=').skip(1).all(|rest| rest.starts_with("2C") || rest.starts_with("3D")) {
        true => Ok(name.replace("=2C", ",").replace("=3D", "=")),
        false => Err(Malformed::new("a name has an = that is not escaped")),
    }
}

fn check_authorization_id(user: &str, acts_as: Option<&str>) -> Result<(), Malformed> {
    match acts_as.is_none_or(|other| other == user) {
        true => Ok(()),
        false => Err(Malformed::new("a client cannot act as another user")),
    }
}
