//! Passwords and other secrets, which must not appear in logs or error messages.

use std::fmt;

/// A string that prints as `[hidden]`. Call [`Self::expose`] to use its contents.
#[derive(Clone, Default)]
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
        formatter.write_str("[hidden]")
    }
}

/// Whether a setting is a URL that may contain a secret: a password before an `@`, or a key in the query string.
pub(crate) fn is_url_with_secret(key: &str, value: &str) -> bool {
    key.ends_with(".url") && value.contains(['@', '?'])
}
