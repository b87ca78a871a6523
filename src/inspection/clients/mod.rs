//! Which clients use the cluster, and how much. Each broker counts its own, and a query adds them up.

mod table;
mod usage;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use floodmark_security::{Caller, Operation, Principal, Resource};
use floodmark_wire::{ApiError, NodeId};
use serde::{Deserialize, Serialize};

pub(crate) use table::shorten;
pub use table::{ClientMeter, ClientSoftware, ClientTable, ConnectedClient};
pub use usage::Usage;

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// How many rows each broker contributes to a query, and so the most that a query can list.
pub const MAX_CLIENT_ROWS: usize = 1000;
/// How many addresses, and how many kinds of software, a row lists.
const MAX_EXAMPLES: usize = 3;

/// The usage of one client, one principal or one topic. The names by which the row is not grouped are `None`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClientRow {
    pub principal: Option<Principal>,
    pub client_id: Option<Arc<str>>,
    pub topic: Option<Arc<str>>,
    pub software: Vec<ClientSoftware>,
    pub addresses: Vec<IpAddr>,
    /// For a topic, all the connections of the clients that have used it.
    pub connections: usize,
    /// Since each broker started.
    pub total: Usage,
    pub per_second: Usage,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientQuery {
    pub group_by: ClientGrouping,
    pub sort_by: UsageMeasure,
    /// Counts only the Produce and Fetch requests for this topic.
    pub topic: Option<String>,
    /// With or without the prefix `User:`.
    pub principal: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClientGrouping {
    Client,
    Principal,
    Topic,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum UsageMeasure {
    Requests,
    BytesIn,
    BytesOut,
    Errors,
    Throttled,
    Connections,
}

#[derive(Serialize, Deserialize)]
pub struct ClientReport {
    /// The heaviest first.
    pub rows: Vec<ClientRow>,
    /// The brokers whose clients are missing, because they have not responded.
    pub missing_brokers: Vec<NodeId>,
}

/// Asks a broker for the heaviest of its own clients.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ClientRowsRequest(Caller, ClientQuery);

impl UsageMeasure {
    const ALL: [Self; 6] =
        [Self::Requests, Self::BytesIn, Self::BytesOut, Self::Errors, Self::Throttled, Self::Connections];

    /// The row's rate and its total by this measure.
    fn of(self, row: &ClientRow) -> [f64; 2] {
        [row.per_second, row.total].map(|usage| match self {
            Self::Requests => usage.requests,
            Self::BytesIn => usage.bytes_in,
            Self::BytesOut => usage.bytes_out,
            Self::Errors => usage.errors,
            Self::Throttled => usage.throttled_seconds,
            Self::Connections => row.connections as f64,
        })
    }
}

/// Keeps at most `limit` of `items`: those that are among the heaviest by any measure, lately or in total. Returns the
/// others.
pub(crate) fn keep_heaviest<T>(items: &mut Vec<T>, row_of: impl Fn(&T) -> &ClientRow, limit: usize) -> Vec<T> {
    if items.len() <= limit {
        return Vec::new();
    }
    let mut best_ranks = vec![usize::MAX; items.len()];
    for (measure, period) in UsageMeasure::ALL.into_iter().flat_map(|measure| [(measure, 0), (measure, 1)]) {
        let amounts = items.iter().map(|item| measure.of(row_of(item))[period]).enumerate();
        let mut ranking = Vec::from_iter(amounts.filter(|&(_, amount)| amount > 0.0));
        ranking.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        for (rank, (index, _)) in ranking.into_iter().enumerate() {
            best_ranks[index] = best_ranks[index].min(rank);
        }
    }
    let mut ranked = Vec::from_iter(best_ranks.into_iter().zip(items.drain(..)));
    ranked.sort_by_key(|&(rank, _)| rank);
    items.extend(ranked.into_iter().map(|(_, item)| item));
    items.split_off(limit)
}

impl ClientQuery {
    /// Adds up the rows that belong to one group, and returns the heaviest groups first.
    fn combine(&self, rows: impl Iterator<Item = ClientRow>) -> Vec<ClientRow> {
        let mut groups = BTreeMap::<_, ClientRow>::new();
        for mut row in rows {
            row.principal.take_if(|_| self.group_by == ClientGrouping::Topic);
            row.client_id.take_if(|_| self.group_by != ClientGrouping::Client);
            let key = (row.principal.clone(), row.client_id.clone(), row.topic.clone());
            match groups.get_mut(&key) {
                Some(sum) => sum.add(row),
                None => drop(groups.insert(key, row)),
            }
        }
        let mut rows = Vec::from_iter(groups.into_values());
        rows.sort_by(|one, other| {
            let [[one_rate, one_total], [other_rate, other_total]] = [one, other].map(|row| self.sort_by.of(row));
            other_rate.total_cmp(&one_rate).then(other_total.total_cmp(&one_total))
        });
        rows.truncate(MAX_CLIENT_ROWS);
        rows
    }
}

impl ClientRow {
    fn add(&mut self, other: Self) {
        add_examples(&mut self.software, other.software);
        add_examples(&mut self.addresses, other.addresses);
        self.connections += other.connections;
        self.total += other.total;
        self.per_second += other.per_second;
    }
}

fn add_examples<T: Ord>(examples: &mut Vec<T>, more: Vec<T>) {
    examples.extend(more);
    examples.sort();
    examples.dedup();
    examples.truncate(MAX_EXAMPLES);
}

impl InspectionRequest for ClientRowsRequest {
    type Response = Vec<ClientRow>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let Self(caller, query) = self;
        let gather = move |view: &AuthorizedView| {
            let is_by_topic = query.topic.is_some() || query.group_by == ClientGrouping::Topic;
            let rows = if is_by_topic { view.visible_topic_rows() } else { view.inspector.clients.client_rows().0 };
            let is_principal =
                |wanted: &str, principal: &Principal| [principal.as_str(), principal.name()].contains(&wanted);
            query.combine(rows.into_iter().filter(|row| {
                query.topic.as_deref().is_none_or(|wanted| Some(wanted) == row.topic.as_deref())
                    && query
                        .principal
                        .iter()
                        .zip(&row.principal)
                        .all(|(wanted, principal)| is_principal(wanted, principal))
            }))
        };
        Some(inspector.authorized_view(caller).run_blocking(gather).await)
    }
}

impl AuthorizedView {
    pub async fn clients(&self, query: ClientQuery) -> Result<ClientReport, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        if let Some(topic) = &query.topic {
            self.topic(topic)?;
        }
        let responses = self.inspector.request_from_all(ClientRowsRequest(self.caller.clone(), query.clone())).await;
        let missing_brokers = responses.iter().filter(|(_, rows)| rows.is_none()).map(|&(id, _)| id).collect();
        let rows =
            self.run_blocking(move |_| query.combine(responses.into_iter().filter_map(|(_, rows)| rows).flatten()));
        Ok(ClientReport { rows: rows.await, missing_brokers })
    }

    /// This broker's row for each pair of a client and a topic that the caller may describe.
    pub(crate) fn visible_topic_rows(&self) -> Vec<ClientRow> {
        let mut rows = self.inspector.clients.topic_rows(&self.image);
        rows.retain(|row| row.topic.iter().all(|topic| self.is_allowed(Operation::Describe, Resource::Topic(topic))));
        rows
    }
}
