//! CreateAcls, DescribeAcls and DeleteAcls, and the permissions that a set of ACLs adds up to.

use floodmark_wire::text;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

// Matches every value, in any field of a filter.
const ANY: i8 = 1;
// Resource types.
pub const TOPIC: i8 = 2;
pub const GROUP: i8 = 3;
const CLUSTER: i8 = 4;
pub const TRANSACTIONAL_ID: i8 = 5;
// Pattern types.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
// Operations.
const ALL: i8 = 2;
pub const READ: i8 = 3;
pub const WRITE: i8 = 4;
pub const DELETE: i8 = 6;
const ALTER: i8 = 7;
pub const DESCRIBE: i8 = 8;
const ALTER_CONFIGS: i8 = 11;
// Permission types.
const DENY: i8 = 2;
const ALLOW: i8 = 3;

pub fn allow(user: &str, operation: i8, resource_type: i8, name: &str) -> AclCreation {
    AclCreation::default()
        .with_resource_type(resource_type)
        .with_resource_name(text(name))
        .with_resource_pattern_type(LITERAL)
        .with_principal(text(&format!("User:{user}")))
        .with_host(text("*"))
        .with_operation(operation)
        .with_permission_type(ALLOW)
}

pub fn create_acls(acls: &[AclCreation]) -> CreateAclsRequest {
    CreateAclsRequest::default().with_creations(acls.to_vec())
}

pub fn describe_acls(resource_type: i8, name: Option<&str>, pattern_type: i8) -> DescribeAclsRequest {
    DescribeAclsRequest::default()
        .with_resource_type_filter(resource_type)
        .with_resource_name_filter(name.map(text))
        .with_pattern_type_filter(pattern_type)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY)
}

pub fn describe_all_acls() -> DescribeAclsRequest {
    describe_acls(ANY, None, ANY)
}

/// A DeleteAcls with the same filter as `describe`.
pub fn delete_acls(describe: DescribeAclsRequest) -> DeleteAclsRequest {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(describe.resource_type_filter)
        .with_resource_name_filter(describe.resource_name_filter)
        .with_pattern_type_filter(describe.pattern_type_filter)
        .with_principal_filter(describe.principal_filter)
        .with_host_filter(describe.host_filter)
        .with_operation(describe.operation)
        .with_permission_type(describe.permission_type);
    DeleteAclsRequest::default().with_filters(vec![filter])
}

/// Waits until every broker knows exactly `count` ACLs.
pub async fn wait_for_acl_count(client: &mut ParityClient, count: usize) {
    let has_count = |response: &DescribeAclsResponse| {
        response.resources.iter().flat_map(|resource| &resource.acls).count() == count
    };
    client.retry_on_all_brokers_until(3, &describe_all_acls(), has_count).await;
}

/// Creates ACLs that do not exist yet, and waits until every broker has them.
pub async fn add_acls(client: &mut ParityClient, acls: &[AclCreation]) {
    let existing = client.call_unrecorded(3, &describe_all_acls()).await;
    let count: usize = existing.resources.iter().map(|resource| resource.acls.len()).sum();
    client.call_unrecorded(3, &create_acls(acls)).await;
    wait_for_acl_count(client, count + acls.len()).await;
}

pub async fn run(client: &mut ParityClient) {
    let names = ["shop-orders", "shop-keys", "shop", "wiki", "remote"];
    for name in names {
        client.create_topic(name, 1, &[]).await;
    }
    let acls = [
        allow("alice", ALL, TOPIC, "shop-").with_resource_pattern_type(PREFIXED),
        allow("alice", READ, TOPIC, "shop-keys").with_permission_type(DENY),
        allow("alice", ALTER_CONFIGS, TOPIC, "*"),
        allow("*", WRITE, TOPIC, "wiki").with_host(text("127.0.0.1")),
        allow("alice", READ, TOPIC, "remote").with_host(text("192.0.2.1")),
        allow("alice", ALTER, CLUSTER, "kafka-cluster"),
        allow("alice", READ, GROUP, "shop"),
    ];
    client.record_all_versions("create", |_| create_acls(&acls)).await;
    refusals(client).await;
    wait_for_acl_count(client, acls.len()).await;

    client.record_all_versions("all", |_| describe_all_acls()).await;
    for (step, pattern_type) in [("any", ANY), ("covering", MATCH), ("literal", LITERAL), ("prefixed", PREFIXED)] {
        client.record_latest(&format!("{step}, by name"), describe_acls(TOPIC, Some("shop-keys"), pattern_type)).await;
        client.record_latest(&format!("{step}, with no name"), describe_acls(ANY, None, pattern_type)).await;
    }
    client.record_latest("of everybody", describe_all_acls().with_principal_filter(Some(text("User:*")))).await;
    client.record_latest("of a host", describe_all_acls().with_host_filter(Some(text("192.0.2.1")))).await;
    client
        .record_latest("that deny reading", describe_all_acls().with_operation(READ).with_permission_type(DENY))
        .await;

    client.log_in(Some("alice")).await;
    let request = metadata(&names).with_include_topic_authorized_operations(true);
    client.record_latest("what she may do to topics", request).await;
    client.record_latest("what she sees", metadata(&[]).with_topics(None)).await;
    let request = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
    client.record_latest("to the cluster", request).await;
    let producer = InitProducerIdRequest::default().with_transactional_id(None);
    client.retry_until(5, &producer, |response| response.error_code == 0).await;
    let request =
        create_topics(["shop-new", "new"].map(|name| new_topic(name, &[], &[])).into()).with_validate_only(true);
    client.record_latest("a topic of hers and another", request).await;
    client.log_in(Some("admin")).await;

    client.record_all_versions("delete one", |_| delete_acls(describe_acls(GROUP, Some("shop"), LITERAL))).await;
    client.record_latest("delete what covers", delete_acls(describe_acls(TOPIC, Some("shop-keys"), MATCH))).await;
    client.record_latest("delete the rest", delete_acls(describe_all_acls())).await;
    wait_for_acl_count(client, 0).await;
}

async fn refusals(client: &mut ParityClient) {
    let good = || allow("bob", READ, TOPIC, "t");
    for (step, acl) in [
        ("no name", allow("bob", READ, TOPIC, "")),
        ("another cluster", allow("bob", ALTER, CLUSTER, "other")),
        ("a bare principal", good().with_principal(text("bob"))),
    ] {
        client.record_latest(step, create_acls(&[acl])).await;
    }
}
