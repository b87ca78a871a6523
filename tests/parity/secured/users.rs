//! SCRAM credentials.

use floodmark_wire::text;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::*;

use crate::talk::Talk;

pub fn set(users: &[(&str, i8, i32)]) -> AlterUserScramCredentialsRequest {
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

pub fn delete(name: &str, mechanism: i8) -> AlterUserScramCredentialsRequest {
    let deletion = ScramCredentialDeletion::default().with_name(text(name)).with_mechanism(mechanism);
    AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion])
}

pub fn describe(names: &[&str]) -> DescribeUserScramCredentialsRequest {
    let names = names.iter().map(|name| UserName::default().with_name(text(name)));
    DescribeUserScramCredentialsRequest::default().with_users(Some(names.collect()))
}

async fn until_count(talk: &mut Talk, count: usize) {
    talk.until(0, &describe(&[]), |reply| {
        reply.results.iter().flat_map(|each| &each.credential_infos).count() == count
    })
    .await;
}

pub async fn run(talk: &mut Talk) {
    talk.once("none yet", describe(&[])).await;
    talk.once("create", set(&[("ann", 1, 4096), ("bob", 2, 8192)])).await;
    talk.once("another mechanism", set(&[("ann", 2, 16384)])).await;
    talk.once("refused", set(&[("", 1, 4096), ("few", 1, 4095), ("many", 1, 16385), ("odd", 9, 4096)])).await;
    talk.once("twice", set(&[("cat", 1, 4096), ("cat", 2, 4096)])).await;
    until_count(talk, 3).await;
    talk.once("all", describe(&[]).with_users(None)).await;
    talk.once("some", describe(&["ann", "absent"])).await;
    talk.once("asked twice", describe(&["ann", "ann", "bob"])).await;
    talk.once("delete", delete("ann", 1)).await;
    talk.once("delete again", delete("ann", 1)).await;
    talk.once("delete nobody", delete("absent", 1)).await;
    until_count(talk, 2).await;
    talk.once("what is left", describe(&[])).await;
}
