//! AlterUserScramCredentials and DescribeUserScramCredentials.

use floodmark_wire::text;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::*;

use crate::client::ParityClient;

/// Sets a credential for each name, mechanism and iteration count. Mechanism 1 is SCRAM-SHA-256, and 2 is
/// SCRAM-SHA-512.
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

async fn wait_for_credential_count(client: &mut ParityClient, count: usize) {
    let request = describe_credentials(&[]);
    client
        .retry_until(0, &request, |response| {
            response.results.iter().flat_map(|result| &result.credential_infos).count() == count
        })
        .await;
}

pub async fn run(client: &mut ParityClient) {
    client.record_latest("none yet", describe_credentials(&[])).await;
    client.record_latest("create", upsert_credentials(&[("ann", 1, 4096), ("bob", 2, 8192)])).await;
    client.record_latest("another mechanism", upsert_credentials(&[("ann", 2, 16384)])).await;
    let request = upsert_credentials(&[("", 1, 4096), ("few", 1, 4095), ("many", 1, 16385), ("odd", 9, 4096)]);
    client.record_latest("refused", request).await;
    client.record_latest("twice", upsert_credentials(&[("cat", 1, 4096), ("cat", 2, 4096)])).await;
    wait_for_credential_count(client, 3).await;
    client.record_latest("all", describe_credentials(&[]).with_users(None)).await;
    client.record_latest("some", describe_credentials(&["ann", "absent"])).await;
    client.record_latest("asked twice", describe_credentials(&["ann", "ann", "bob"])).await;
    client.record_latest("delete", delete_credential("ann", 1)).await;
    client.record_latest("delete again", delete_credential("ann", 1)).await;
    client.record_latest("delete nobody", delete_credential("absent", 1)).await;
    wait_for_credential_count(client, 2).await;
    client.record_latest("what is left", describe_credentials(&[])).await;
}
