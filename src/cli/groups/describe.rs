//! `floodmark groups describe`: a group's state, members, lag and last rebalances.

use std::sync::Arc;

use anyhow::Result;
use floodmark_client::{Client, GroupListing, ShareMemberDescription};
use floodmark_inspection::{GroupDetail, GroupMemberView, MemberName, OperatorQuery, RebalanceView};
use floodmark_wire::{ErrorCode, printable};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::lag::{self, Lag};
use super::queues::format_holders;
use crate::cli::connect::ConnectionArgs;
use crate::cli::output::{format_count, format_list, format_table};
use crate::cli::{operator_query, time};

const CONCURRENT_QUERIES: usize = 8;

pub struct DescribedGroup {
    listing: GroupListing,
    pub lags: Vec<Lag>,
    /// `None` if the broker is not Floodmark.
    detail: Option<GroupDetail>,
    /// `None` if the members are hidden from the caller, or the broker does not report them.
    members: Option<Vec<GroupMemberView>>,
}

/// A group that has gone since it was listed is left out.
pub async fn fetch_groups(client: &Client, listings: &[&GroupListing]) -> Result<Vec<DescribedGroup>> {
    let queries = stream::iter(listings).map(|listing| fetch_group(client, listing));
    let groups: Vec<_> = queries.buffered(CONCURRENT_QUERIES).try_collect().await?;
    Ok(groups.into_iter().flatten().collect())
}

async fn fetch_group(client: &Client, listing: &GroupListing) -> Result<Option<DescribedGroup>> {
    let group = &listing.group;
    let query = OperatorQuery::Group(group.clone());
    // The coordinator is sure to have the offsets topic in its metadata, and another broker may not have it yet.
    let ask = || operator_query::ask::<GroupDetail>(client, Some(listing.coordinator), &query);
    let mut detail = match client.backoff().retry(ask).await {
        Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound) => return Ok(None),
        answer => answer?,
    };
    let mut listing = listing.clone();
    let lags = match &detail {
        Some(detail) => {
            listing.state.clone_from(&detail.summary.state);
            detail.positions.iter().map(|(position, owner)| Lag::new(group, position, owner.as_ref())).collect()
        }
        None => lag::fetch_from_offsets(client, &listing).await?,
    };
    let members = match &mut detail {
        Some(detail) => (!detail.are_members_hidden).then(|| std::mem::take(&mut detail.members)),
        None if listing.is_share_group() => fetch_share_members(client, group).await?,
        None => None,
    };
    Ok(Some(DescribedGroup { listing, lags, detail, members }))
}

/// Asks for a share group's members through Kafka's protocol.
async fn fetch_share_members(client: &Client, group: &str) -> Result<Option<Vec<GroupMemberView>>> {
    let members = match client.describe_share_members(group).await {
        // The members read a topic that the caller may not describe.
        Err(error) if error.code() == Some(ErrorCode::TopicAuthorizationFailed) => return Ok(None),
        members => members?,
    };
    let view = |member: ShareMemberDescription| GroupMemberView {
        name: MemberName::new(&member.id, &member.client_id, &member.client_host),
        instance_id: None,
        partitions: member.partitions.into_iter().map(|(topic, indexes)| (topic.into(), indexes)).collect(),
        standby_partitions: Vec::new(),
    };
    Ok(Some(members.into_iter().map(view).collect()))
}

pub fn print(connection: &ConnectionArgs, groups: &[DescribedGroup]) -> Result<()> {
    for group in groups {
        lag::print_warnings(&group.lags);
    }
    let value = Vec::from_iter(groups.iter().map(DescribedGroup::to_json));
    connection.print_result(&value, Vec::from_iter(groups.iter().map(DescribedGroup::to_text)).join("\n\n"))
}

impl DescribedGroup {
    fn to_json(&self) -> Value {
        let mut value = json!(self.listing);
        value["partitions"] = json!(self.lags);
        if self.detail.is_some() || self.members.is_some() {
            value["members"] =
                json!(self.members.as_ref().map(|members| Vec::from_iter(members.iter().map(member_to_json))));
        }
        if let Some(detail) = &self.detail {
            if let Some(problem) = &detail.topics_problem {
                value["topics_problem"] = json!(problem);
            }
            value["rebalances"] = detail.rebalances.iter().map(rebalance_to_json).collect();
            value["rebalance_count"] = json!(detail.rebalance_count);
        }
        value
    }

    fn to_text(&self) -> String {
        let GroupListing { group, coordinator, protocol, state } = &self.listing;
        let mut sections =
            vec![format!("Group {}  state {state}  protocol {protocol}  coordinator {coordinator}", printable(group))];
        if let Some(problem) = self.detail.as_ref().and_then(|detail| detail.topics_problem.as_ref()) {
            sections.push(format!("No tasks can be assigned. {problem}"));
        }
        if let Some(members) = self.members.as_ref().filter(|members| !members.is_empty()) {
            let header = ["MEMBER", "CLIENT ID", "HOST", "INSTANCE", "PARTITIONS"];
            sections.push(format_table(header, members.iter().map(member_row)));
        }
        if self.detail.as_ref().is_some_and(|detail| detail.are_members_hidden) {
            sections.push("The members read a topic that you may not see.".to_owned());
        }
        if !self.lags.is_empty() {
            sections.push(lag::format_lags(&self.lags));
        }
        sections.extend(format_holders(&self.lags));
        sections.push(match &self.detail {
            Some(detail) => format_rebalances(detail),
            None if self.listing.is_share_group() => {
                "Only Floodmark reports deliveries and rebalances here.".to_owned()
            }
            None => "Only Floodmark reports members and rebalances here.".to_owned(),
        });
        sections.join("\n\n")
    }
}

fn member_row(GroupMemberView { name, instance_id, partitions, standby_partitions }: &GroupMemberView) -> [String; 5] {
    let format_topic = |(topic, indexes): &(Arc<str>, Vec<i32>)| format!("{topic}:{}", format_list(indexes));
    let mut by_topic = Vec::from_iter(partitions.iter().map(format_topic));
    if !standby_partitions.is_empty() {
        by_topic.push(format!("(standby {})", Vec::from_iter(standby_partitions.iter().map(format_topic)).join(" ")));
    }
    let partitions = if by_topic.is_empty() { "-".to_owned() } else { by_topic.join(" ") };
    let instance = format_list(instance_id.as_deref().map(printable));
    [printable(&name.id), printable(&name.client_id), printable(&name.host), instance, partitions]
}

fn format_rebalances(detail: &GroupDetail) -> String {
    let count = format_count(detail.rebalance_count as usize, "rebalance");
    let mut text = format!("{count} since broker {} became the coordinator", detail.summary.coordinator);
    text += if detail.rebalances.is_empty() { "." } else { ", newest first:" };
    for rebalance in &detail.rebalances {
        text += &format!("\n {}  {}", time::format(rebalance.at_ms), rebalance.description);
    }
    text
}

fn member_to_json(GroupMemberView { name, instance_id, partitions, standby_partitions }: &GroupMemberView) -> Value {
    let mut value = json!(name);
    value["instance_id"] = json!(instance_id);
    value["partitions"] = partitions_to_json(partitions);
    if !standby_partitions.is_empty() {
        value["standby_partitions"] = partitions_to_json(standby_partitions);
    }
    value
}

fn partitions_to_json(topics: &[(Arc<str>, Vec<i32>)]) -> Value {
    topics
        .iter()
        .flat_map(|(topic, indexes)| indexes.iter().map(move |index| json!({ "topic": topic, "partition": index })))
        .collect()
}

fn rebalance_to_json(RebalanceView { at_ms, reason, member, description }: &RebalanceView) -> Value {
    json!({ "timestamp": at_ms, "reason": reason, "member": member, "message": description })
}
