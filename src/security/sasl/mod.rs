//! The SASL mechanisms, for both the client and the server.

mod jwt_signatures;
pub mod kerberos;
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

/// Splits the GS2 header (RFC 5801) off a client's first message. Returns the header, the authorization id (the user
/// that the client asks to act as), and the rest.
fn split_gs2_header(message: &str) -> Result<(&str, Option<String>, &str), Malformed> {
    let mut parts = message.splitn(3, ',');
    // "n" means that the client does not support channel binding, and "y" that it does but believes this server does
    // not.
    let (Some("n" | "y"), Some(authorization_id), Some(rest)) = (parts.next(), parts.next(), parts.next()) else {
        return Err(Malformed::new("the message does not begin with \"n,\""));
    };
    let authorization_id = match authorization_id.strip_prefix("a=") {
        None if authorization_id.is_empty() => None,
        None => return Err(Malformed::new("the GS2 header holds something other than an authorization id")),
        Some(name) => Some(unescape(name)?).filter(|name| !name.is_empty()),
    };
    Ok((&message[..message.len() - rest.len()], authorization_id, rest))
}

/// Decodes a SASL name, in which `=2C` stands for a comma and `=3D` for an equals sign.
fn unescape(name: &str) -> Result<String, Malformed> {
    let is_well_escaped = name.split('=').skip(1).all(|rest| rest.starts_with("2C") || rest.starts_with("3D"));
    if !is_well_escaped {
        return Err(Malformed::new("a name has an = that is not escaped"));
    }
    Ok(name.replace("=2C", ",").replace("=3D", "="))
}

/// Fails if the client asks to act as a user other than the one it authenticates as.
fn check_authorization_id(user: &str, authorization_id: Option<&str>) -> Result<(), Malformed> {
    if authorization_id.is_some_and(|other| other != user) {
        return Err(Malformed::new("a client cannot act as another user"));
    }
    Ok(())
}
