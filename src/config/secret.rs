//! Text that must not be shown.

use std::fmt;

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

/// A password may stand before an @, and a key after a ?.
pub(crate) fn is_url_with_secret(key: &str, value: &str) -> bool {
    key.ends_with(".url") && value.contains(['@', '?'])
}
