//! The errors that handlers return, and how a response carries them.

use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::protocol::StrBytes;

pub fn invalid_request(problem: impl Into<String>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, problem)
}

/// The values for a response's error code and error message fields.
pub fn code_and_message(outcome: Result<(), ApiError>) -> (i16, Option<StrBytes>) {
    outcome.map_or_else(|error| (error.wire_code(), error.wire_message()), |()| (0, None))
}
