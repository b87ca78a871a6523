//! SCRAM credentials.

use floodmark_wire::text;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::*;

use crate::client::ParityClient;

pub fn upsert_credentials(users: &[(&str, i8, i32)]) -> AlterUserScramCredentialsRequest {
    let upsertion = |&(name, mechanism, iterations): &(&str, i8, i32)| {
        ScramCredentialUpsertion::default()
            .with_name(text(name))
            .with_mechanism(mechanism)
            .with_iterations(iterations)
            .with_salt("salt".into())
            .with_salted_password(vec![7; if mechanism == 2 { 64 } else { 32 }].into())
    };
    AlterUserScramCredentialsRequest::default().with_upsertions(users.iter().map(upsertion).collect())
}

pub fn delete_credential(name: &str, mechanism: i8) -> AlterUserScramCredentialsRequest {
    let deletion = ScramCredentialDeletion::default().with_name(text(name)).with_mechanism(mechanism);
    AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion])
}

pub fn describe_credentials(names: &[&str]) -> DescribeUserScramCredentialsRequest {
    let names = names.iter().map(|name| UserName::default().with_name(text(name)));
    DescribeUserScramCredentialsRequest::default().with_users(Some(names.collect()))
}

async fn wait_for_credential_count(talk: &mut ParityClient, count: usize) {
    talk.retry_until(0, &describe_credentials(&[]), |reply| {
        reply.results.iter().flat_map(|each| &each.credential_infos).count() == count
    })
    .await;
}

pub async fn run(talk: &mut ParityClient) {
    talk.record_latest("none yet", describe_credentials(&[])).await;
    talk.record_latest("create", upsert_credentials(&[("ann", 1, 4096), ("bob", 2, 8192)])).await;
    talk.record_latest("another mechanism", upsert_credentials(&[("ann", 2, 16384)])).await;
    talk.record_latest(
        "refused",
        upsert_credentials(&[("", 1, 4096), ("few", 1, 4095), ("many", 1, 16385), ("odd", 9, 4096)]),
    )
    .await;
    talk.record_latest("twice", upsert_credentials(&[("cat", 1, 4096), ("cat", 2, 4096)])).await;
    wait_for_credential_count(talk, 3).await;
    talk.record_latest("all", describe_credentials(&[]).with_users(None)).await;
    talk.record_latest("some", describe_credentials(&["ann", "absent"])).await;
    talk.record_latest("asked twice", describe_credentials(&["ann", "ann", "bob"])).await;
    talk.record_latest("delete", delete_credential("ann", 1)).await;
    talk.record_latest("delete again", delete_credential("ann", 1)).await;
    talk.record_latest("delete nobody", delete_credential("absent", 1)).await;
    wait_for_credential_count(talk, 2).await;
    talk.record_latest("what is left", describe_credentials(&[])).await;
}
