//! Query strings, for reading a request's parameters and for building links. The names of topics and groups always go
//! in the query string and never in the path, where a name such as `..` or one with `/` would be misread.

use std::collections::BTreeMap;
use std::str::FromStr;

use floodmark_wire::{ApiError, ErrorCode};

/// A path with its query parameters.
#[derive(Clone)]
pub struct Query {
    path: String,
    values: BTreeMap<String, String>,
}

impl Query {
    pub fn parse(path: &str, query: &str) -> Self {
        Self { path: path.to_owned(), values: form_urlencoded::parse(query.as_bytes()).into_owned().collect() }
    }

    pub fn for_path(path: &str) -> Self {
        Self::parse(path, "")
    }

    pub fn optional(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The value of a parameter, or the empty string if it is missing.
    pub fn text(&self, name: &str) -> &str {
        self.optional(name).unwrap_or_default()
    }

    /// Whether a parameter is present and not empty, as for a ticked checkbox.
    pub fn flag(&self, name: &str) -> bool {
        !self.text(name).is_empty()
    }

    /// Parses a numeric parameter. A missing or empty one is zero.
    pub fn number<T: FromStr + Default>(&self, name: &str) -> Result<T, ApiError> {
        match self.text(name).trim() {
            "" => Ok(T::default()),
            text => text
                .parse()
                .map_err(|_| invalid_request(format!("{name} must be a whole number in range, not {text:?}."))),
        }
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.values.insert(name.to_owned(), value.to_string());
        self
    }

    #[must_use]
    pub fn without(mut self, name: &str) -> Self {
        self.values.remove(name);
        self
    }

    /// The relative URL for a link.
    pub fn href(&self) -> String {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.values).finish();
        if query.is_empty() { self.path.clone() } else { format!("{}?{query}", self.path) }
    }
}

pub fn invalid_request(problem: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}
