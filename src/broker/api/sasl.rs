//! SaslHandshake and SaslAuthenticate when no authentication is expected, which is always an error. A real SASL
//! exchange is handled by the connection's `AuthSession` and never reaches these handlers.

use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::{AdminContext, AdminHandler};

impl AdminHandler for SaslHandshakeRequest {
    async fn handle(self, _: &AdminContext<'_>) -> SaslHandshakeResponse {
        SaslHandshakeResponse::default().with_error_code(ErrorCode::IllegalSaslState.code())
    }
}

impl AdminHandler for SaslAuthenticateRequest {
    async fn handle(self, _: &AdminContext<'_>) -> SaslAuthenticateResponse {
        let response = SaslAuthenticateResponse::default().with_error_code(ErrorCode::IllegalSaslState.code());
        response.with_error_message(Some("No login is under way on this connection.".into()))
    }
}
