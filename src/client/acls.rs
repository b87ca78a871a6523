//! Listing, creating and deleting ACLs, and asking what they allow.

use floodmark_security::{Acl, AclFilter, Named, Operation};
use floodmark_wire::text;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, MetadataRequest};

use crate::{Client, Result, check_error_code, check_error_with_message, single_entry};

/// How many ACLs one request creates or deletes. This is well below the broker's limit.
const ACLS_PER_REQUEST: usize = 1000;

impl Client {
    /// Whether the ACLs let this client write to `topic`, which must exist.
    pub async fn may_write_topic(&self, topic: &str) -> Result<bool> {
        let request = MetadataRequest::default()
            .with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(text(topic)))]))
            .with_allow_auto_topic_creation(false)
            .with_include_topic_authorized_operations(true);
        let described = single_entry(self.call_any_broker(&request, 8..=12).await?.topics)?;
        check_error_code(described.error_code)?;
        Ok(described.topic_authorized_operations & (1 << Operation::Write.to_wire()) != 0)
    }

    /// Lists the ACLs that match `filter`, sorted by resource.
    pub async fn describe_acls(&self, filter: &AclFilter) -> Result<Vec<Acl>> {
        let [resource_type, pattern_type, operation, permission] = filter.wire_codes();
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(resource_type)
            .with_resource_name_filter(filter.name.as_deref().map(text))
            .with_pattern_type_filter(pattern_type)
            .with_principal_filter(filter.principal.as_deref().map(text))
            .with_host_filter(filter.host.as_deref().map(text))
            .with_operation(operation)
            .with_permission_type(permission);
        let response = self.call_any_broker(&request, 1..=3).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        let mut acls = Vec::new();
        for resource in &response.resources {
            for acl in &resource.acls {
                let codes = [resource.resource_type, resource.pattern_type, acl.operation, acl.permission_type];
                acls.push(Acl::from_wire([&resource.resource_name, &acl.principal, &acl.host], codes)?);
            }
        }
        acls.sort();
        Ok(acls)
    }

    pub async fn create_acls(&self, acls: &[Acl]) -> Result<()> {
        let creation = |acl: &Acl| {
            AclCreation::default()
                .with_resource_type(acl.kind.to_wire())
                .with_resource_name(text(&acl.name))
                .with_resource_pattern_type(acl.pattern_type.to_wire())
                .with_principal(text(&acl.principal))
                .with_host(text(&acl.host))
                .with_operation(acl.operation.to_wire())
                .with_permission_type(acl.permission())
        };
        for chunk in acls.chunks(ACLS_PER_REQUEST) {
            let request = CreateAclsRequest::default().with_creations(chunk.iter().map(creation).collect());
            for result in self.call_any_broker(&request, 1..=3).await?.results {
                check_error_with_message(result.error_code, &result.error_message)?;
            }
        }
        Ok(())
    }

    /// Deletes exactly these ACLs. Each gets its own exact filter, so that an ACL created since they were listed is
    /// kept.
    pub async fn delete_acls(&self, acls: &[Acl]) -> Result<()> {
        let filter = |acl: &Acl| {
            DeleteAclsFilter::default()
                .with_resource_type_filter(acl.kind.to_wire())
                .with_resource_name_filter(Some(text(&acl.name)))
                .with_pattern_type_filter(acl.pattern_type.to_wire())
                .with_principal_filter(Some(text(&acl.principal)))
                .with_host_filter(Some(text(&acl.host)))
                .with_operation(acl.operation.to_wire())
                .with_permission_type(acl.permission())
        };
        for chunk in acls.chunks(ACLS_PER_REQUEST) {
            let request = DeleteAclsRequest::default().with_filters(chunk.iter().map(filter).collect());
            for result in self.call_any_broker(&request, 1..=3).await?.filter_results {
                check_error_with_message(result.error_code, &result.error_message)?;
                for acl in &result.matching_acls {
                    check_error_with_message(acl.error_code, &acl.error_message)?;
                }
            }
        }
        Ok(())
    }
}
