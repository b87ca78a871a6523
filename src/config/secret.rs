//! Passwords and other secrets, which must not appear in logs or error messages.

use std::fmt;

/// What is shown in the place of a secret.
pub(crate) const HIDDEN: &str = "[hidden]";

/// A string that prints as `[hidden]`. Call [`Self::expose`] to use its contents.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(HIDDEN)
    }
}

/// Whether a setting is a URL that may contain a secret: a password before an `@`, or a key in the query string.
pub(crate) fn is_url_with_secret(key: &str, value: &str) -> bool {
    key.ends_with(".url") && value.contains(['@', '?'])
}

/// Guesses from a key whether its value is a secret. Not using the table means that this also works for misspelt and
/// unknown keys.
pub(crate) fn may_be_secret(key: &str, value: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let words = ["password", "passphrase", "secret", "jaas", "store.key", "store.cert"];
    words.iter().any(|word| key.contains(word)) || is_url_with_secret(&key, value)
}
