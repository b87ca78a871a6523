//! Errors that are returned to a Kafka client.

use std::fmt;

pub use kafka_protocol::error::ResponseError as ErrorCode;
use serde::{Deserialize, Serialize};

/// One of Kafka's error codes, with a message that names the value and the cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiError {
    code: i16,
    pub message: Option<String>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        // A message may quote the client's text, and older versions cannot carry a string over 32 KB.
        message.truncate(message.floor_char_boundary(2000));
        Self { code: code.code(), message: Some(message) }
    }

    /// Converts a response's error code and message into a `Result`.
    pub fn check(code: i16, message: Option<&str>) -> Result<(), Self> {
        let message = message.filter(|message| !message.is_empty()).map(str::to_owned);
        if code == 0 { Ok(()) } else { Err(Self { code, message }) }
    }

    pub fn code(&self) -> ErrorCode {
        ErrorCode::try_from_code(self.code).unwrap_or(ErrorCode::UnknownServerError)
    }

    pub fn wire_code(&self) -> i16 {
        self.code
    }

    pub fn wire_message(&self) -> Option<kafka_protocol::protocol::StrBytes> {
        self.message.as_deref().map(crate::text)
    }
}

/// Returns the wire error code for `result`, which is 0 for success.
pub fn error_code<T>(result: &Result<T, ErrorCode>) -> i16 {
    result.as_ref().err().map_or(0, ErrorCode::code)
}

impl From<ErrorCode> for ApiError {
    fn from(code: ErrorCode) -> Self {
        Self { code: code.code(), message: None }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => write!(formatter, "{message} ({:?})", self.code()),
            None => write!(formatter, "{:?}", self.code()),
        }
    }
}

impl std::error::Error for ApiError {}
