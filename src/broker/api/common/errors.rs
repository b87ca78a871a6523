//! How a response carries an error.

use floodmark_wire::ApiError;
use kafka_protocol::protocol::StrBytes;

/// The values for a response's error code and error message fields.
pub fn code_and_message(outcome: Result<(), ApiError>) -> (i16, Option<StrBytes>) {
    outcome.map_or_else(|error| (error.wire_code(), error.wire_message()), |()| (0, None))
}
