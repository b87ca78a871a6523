//! Query strings, for reading a request's parameters and for building links. The names of topics and groups always go
//! in the query string and never in the path, where a name such as `..` or one with `/` would be misread.

use std::collections::BTreeMap;
use std::str::FromStr;

use floodmark_inspection::{LogPosition, time};
use floodmark_wire::{ApiError, ErrorCode, Offset};
use jiff::tz::TimeZone;

/// An entry of a menu: its value, its name in the query string, and its label.
pub type Choice<T> = (T, &'static str, &'static str);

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

    /// The value of a form's field, unless it was left empty.
    pub fn filled(&self, name: &str) -> Option<&str> {
        self.optional(name).filter(|text| !text.is_empty())
    }

    /// Like [`Self::filled`], for a name, around which space does not count.
    pub fn filled_name(&self, name: &str) -> Option<String> {
        self.optional(name).map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)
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

    pub fn optional_number<T: FromStr + Default>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.filled_name(name).map(|_| self.number(name)).transpose()
    }

    /// Parses a time. One without a zone is in UTC, like the times on the pages.
    pub fn time(&self, name: &str, now_ms: i64) -> Result<Option<i64>, ApiError> {
        let parse = |text: String| {
            time::parse(&text, &TimeZone::UTC, now_ms)
                .map_err(|problem| invalid_request(format!("{text:?} is not a time: {problem}.")))
        };
        self.filled_name(name).map(parse).transpose()
    }

    /// Parses an offset or a time. Thirteen digits are Unix milliseconds, so an offset that large needs its commas.
    pub fn log_position(&self, name: &str, now_ms: i64) -> Result<Option<LogPosition>, ApiError> {
        const UNIX_MS_DIGITS: usize = 13;
        let text = self.text(name).trim();
        match text.replace(',', "").parse() {
            Ok(offset @ 0..) if text.len() != UNIX_MS_DIGITS || text.contains(',') => {
                Ok(Some(LogPosition::Offset(Offset(offset))))
            }
            _ => {
                let neither =
                    |_| invalid_request(format!("{text:?} is neither an offset nor a time such as 2026-01-31 09:30."));
                Ok(self.time(name, now_ms).map_err(neither)?.map(LogPosition::Time))
            }
        }
    }

    /// Finds the choice that a parameter names. A missing or empty one is the first.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[Choice<T>]) -> Result<T, ApiError> {
        let text = self.text(name);
        let found = choices.iter().find(|&&(_, known, _)| text.is_empty() || known == text);
        found.map(|&(value, ..)| value).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|&(_, known, _)| known));
            invalid_request(format!("{name} must be one of {}, not {text:?}.", names.join(", ")))
        })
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
