//! Asking a broker what Kafka's protocol has no request for.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use floodmark_client::Client;
use floodmark_inspection::OperatorQuery;
use floodmark_wire::{ApiError, ErrorCode, Malformed, NodeId};
use serde::de::DeserializeOwned;

/// Asks `broker`, or any broker, once. Returns `None` if the broker is not Floodmark.
pub async fn ask<T: DeserializeOwned>(
    client: &Client,
    broker: Option<NodeId>,
    query: &OperatorQuery,
) -> floodmark_client::Result<Option<T>> {
    let query = serde_json::to_vec(query).expect("a query has only keys that JSON allows");
    let Some(answer) = client.send_operator_query(broker, query.into()).await? else { return Ok(None) };
    let answer: Result<T, ApiError> = serde_json::from_slice(&answer)
        .map_err(|error| Malformed::new(format!("{error}; it may run another version of Floodmark")))?;
    Ok(Some(answer?))
}

/// Asks any broker, with retries, and fails if it is not Floodmark.
pub async fn ask_floodmark<T: DeserializeOwned>(client: &Client, query: &OperatorQuery) -> Result<T> {
    let mut backoff = client.backoff();
    let answer = loop {
        match ask(client, None, query).await {
            // Kafka counts this error as retriable, but here it comes only from a broker that has caught up.
            Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => return Err(error.into()),
            Err(error) => backoff.wait_or_fail(error).await?,
            Ok(answer) => break answer,
        }
    };
    answer.context("this command needs Floodmark, and the broker is something else, or a release that lacks it")
}

/// The version of Floodmark that each node runs. It is a detail of other commands' output, so any failure leaves it
/// empty.
pub async fn fetch_releases(client: &Client) -> BTreeMap<NodeId, String> {
    ask(client, None, &OperatorQuery::Releases).await.ok().flatten().unwrap_or_default()
}
