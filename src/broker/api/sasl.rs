//! SaslHandshake and SaslAuthenticate where they are out of place. A login is answered before anything is dispatched.

use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::{Handler, RequestContext};

impl Handler for SaslHandshakeRequest {
    async fn handle(self, _: &RequestContext<'_>) -> SaslHandshakeResponse {
        SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
    }
}

impl Handler for SaslAuthenticateRequest {
    async fn handle(self, _: &RequestContext<'_>) -> SaslAuthenticateResponse {
        let response = SaslAuthenticateResponse::default().with_error_code(ErrorCode::IllegalSaslState.code());
        response.with_error_message(Some("No login is under way on this connection.".into()))
    }
}
