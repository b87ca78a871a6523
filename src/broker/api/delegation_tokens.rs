//! CreateDelegationToken, RenewDelegationToken, ExpireDelegationToken and DescribeDelegationToken. From v3 a token can
//! be created for another owner, and the responses say who has asked for it.

use floodmark_security::{DelegationToken, Principal, TokenHmac};
use floodmark_wire::{error_code, text};
use kafka_protocol::messages::describe_delegation_token_response::{
    DescribedDelegationToken, DescribedDelegationTokenRenewer,
};
use kafka_protocol::messages::*;

use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::NewToken;

/// The only type of principal that can have a token.
const USER: &str = "User";
const NO_TIMESTAMP: i64 = -1;

impl AdminHandler for CreateDelegationTokenRequest {
    async fn handle(self, context: &AdminContext<'_>) -> CreateDelegationTokenResponse {
        let owner_name = self.owner_principal_name.as_deref().filter(|name| !name.is_empty());
        let owner = owner_name.map(|name| (self.owner_principal_type.as_deref().unwrap_or_default(), name));
        let renewers =
            self.renewers.iter().map(|renewer| (renewer.principal_type.as_str(), renewer.principal_name.as_str()));
        let new_token = NewToken { owner, renewers: renewers.collect(), max_lifetime_ms: self.max_lifetime_ms };
        let requester = context.client.caller.principal.name();
        let (owner_type, owner_name) = owner.unwrap_or((USER, requester));
        let mut response = CreateDelegationTokenResponse::default()
            .with_principal_type(text(owner_type))
            .with_principal_name(text(owner_name));
        if context.header.version >= 3 {
            response.token_requester_principal_type = USER.into();
            response.token_requester_principal_name = text(requester);
        }
        match context.service.create_token(new_token, admin_deadline(0)).await {
            Ok((token, hmac)) => response
                .with_issue_timestamp_ms(token.issued_ms)
                .with_expiry_timestamp_ms(token.expires_ms)
                .with_max_timestamp_ms(token.max_ms)
                .with_token_id(text(&token.id))
                .with_hmac(hmac.0.into()),
            Err(error) => response
                .with_error_code(error.code())
                .with_issue_timestamp_ms(NO_TIMESTAMP)
                .with_expiry_timestamp_ms(NO_TIMESTAMP)
                .with_max_timestamp_ms(NO_TIMESTAMP),
        }
    }
}

impl AdminHandler for RenewDelegationTokenRequest {
    async fn handle(self, context: &AdminContext<'_>) -> RenewDelegationTokenResponse {
        let expiry =
            context.service.renew_token(&TokenHmac(self.hmac.into()), self.renew_period_ms, admin_deadline(0)).await;
        RenewDelegationTokenResponse::default()
            .with_error_code(error_code(&expiry))
            .with_expiry_timestamp_ms(expiry.unwrap_or_default())
    }
}

impl AdminHandler for ExpireDelegationTokenRequest {
    async fn handle(self, context: &AdminContext<'_>) -> ExpireDelegationTokenResponse {
        let expiry = context
            .service
            .expire_token(&TokenHmac(self.hmac.into()), self.expiry_time_period_ms, admin_deadline(0))
            .await;
        ExpireDelegationTokenResponse::default()
            .with_error_code(error_code(&expiry))
            .with_expiry_timestamp_ms(expiry.unwrap_or_default())
    }
}

impl AdminHandler for DescribeDelegationTokenRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DescribeDelegationTokenResponse {
        let owners = self.owners.as_ref().map(|owners| {
            Vec::from_iter(owners.iter().map(|owner| (owner.principal_type.as_str(), owner.principal_name.as_str())))
        });
        let tokens = context.service.describe_tokens(owners.as_deref());
        let response = DescribeDelegationTokenResponse::default().with_error_code(error_code(&tokens));
        let describe = |(token, hmac): (std::sync::Arc<_>, _)| describe_token(&token, hmac, context.header.version);
        response.with_tokens(tokens.into_iter().flatten().map(describe).collect())
    }
}

fn describe_token(token: &DelegationToken, hmac: TokenHmac, version: i16) -> DescribedDelegationToken {
    let describe_renewer = |renewer: &Principal| {
        DescribedDelegationTokenRenewer::default()
            .with_principal_type(USER.into())
            .with_principal_name(text(renewer.name()))
    };
    let mut described = DescribedDelegationToken::default()
        .with_principal_type(USER.into())
        .with_principal_name(text(token.owner.name()))
        .with_issue_timestamp(token.issued_ms)
        .with_expiry_timestamp(token.expires_ms)
        .with_max_timestamp(token.max_ms)
        .with_token_id(text(&token.id))
        .with_hmac(hmac.0.into())
        .with_renewers(token.renewers.iter().map(describe_renewer).collect());
    if version >= 3 {
        described.token_requester_principal_type = USER.into();
        described.token_requester_principal_name = text(token.requester.name());
    }
    described
}
