//! Creating, describing, renewing and expiring delegation tokens.

use bytes::Bytes;
use floodmark_wire::text;
use kafka_protocol::messages::create_delegation_token_request::CreatableRenewers;
use kafka_protocol::messages::describe_delegation_token_request::DescribeDelegationTokenOwner;
use kafka_protocol::messages::*;

use crate::client::ParityClient;

pub async fn run(client: &mut ParityClient) {
    client.log_in(Some("alice")).await;
    client.record_all_versions("none yet", |_| describe(None)).await;
    let renewer =
        |kind| CreatableRenewers::default().with_principal_type(text(kind)).with_principal_name(text("member"));
    let create_with_renewer = |kind| create().with_renewers(vec![renewer(kind)]);
    client.record_latest("a renewer of another type", create_with_renewer("Group")).await;
    client.record_latest("for another user", create_for("viewer")).await;
    let hmac = client.record_latest("create", create_with_renewer("User")).await.hmac;
    wait_for_token_count(client, 1).await;
    client.record_all_versions("described", |_| describe(None)).await;
    client.record_latest("of no owner", describe(Some(&[]))).await;
    client.record_latest("of its renewer", describe(Some(&["member"]))).await;
    client.record_latest("of a stranger", describe(Some(&["viewer"]))).await;
    client.record_all_versions("renew", |_| renew(&hmac)).await;
    client.record_latest("renew an unknown one", renew(&"absent".into())).await;
    client.record_latest("expire an unknown one", expire(&"absent".into(), -1)).await;

    client.log_in(Some("nobody")).await;
    client.record_latest("described to a stranger", describe(None)).await;
    client.record_latest("renewed by a stranger", renew(&hmac)).await;
    client.record_latest("expired by a stranger", expire(&hmac, -1)).await;

    client.log_in(Some("member")).await;
    client.record_latest("renewed by its renewer", renew(&hmac)).await;
    client.record_all_versions("shorten", |_| expire(&hmac, 600_000)).await;
    client.record_latest("delete", expire(&hmac, -1)).await;
    wait_for_token_count(client, 0).await;
    client.record_all_versions("without renewers", |_| create()).await;

    client.log_in(Some("admin")).await;
    client.record_latest("by a super user, for another", create_for("viewer")).await;
    wait_for_token_count(client, 4).await;
    client.record_latest("described to a super user", describe(Some(&["viewer"]))).await;
}

fn create() -> CreateDelegationTokenRequest {
    CreateDelegationTokenRequest::default().with_max_lifetime_ms(-1)
}

fn create_for(owner: &str) -> CreateDelegationTokenRequest {
    create().with_owner_principal_type(Some(text("User"))).with_owner_principal_name(Some(text(owner)))
}

fn describe(owners: Option<&[&str]>) -> DescribeDelegationTokenRequest {
    let owner = |name: &&str| {
        DescribeDelegationTokenOwner::default().with_principal_type(text("User")).with_principal_name(text(name))
    };
    DescribeDelegationTokenRequest::default().with_owners(owners.map(|names| names.iter().map(owner).collect()))
}

fn renew(hmac: &Bytes) -> RenewDelegationTokenRequest {
    RenewDelegationTokenRequest::default().with_hmac(hmac.clone()).with_renew_period_ms(-1)
}

fn expire(hmac: &Bytes, period_ms: i64) -> ExpireDelegationTokenRequest {
    ExpireDelegationTokenRequest::default().with_hmac(hmac.clone()).with_expiry_time_period_ms(period_ms)
}

async fn wait_for_token_count(client: &mut ParityClient, count: usize) {
    client.retry_on_all_brokers_until(3, &describe(None), |response| response.tokens.len() == count).await;
}
