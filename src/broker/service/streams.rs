//! Creating the internal topics of a Kafka Streams application.

use floodmark_coordinator::{InternalTopic, summarize};
use floodmark_wire::ErrorCode;
use tokio::time::Instant;

use super::{MutationQuota, NewTopic, NewTopicLayout, Service, run_concurrently};
use crate::server::CONTROLLER_TIMEOUT;

impl Service<'_> {
    /// Creates as many of `topics` as there is time for within a heartbeat. Later heartbeats ask for the rest. Returns
    /// what went wrong, if any creation was refused.
    pub async fn create_streams_topics(&self, topics: Vec<InternalTopic>, quota: MutationQuota<'_>) -> Option<String> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        let create = async |InternalTopic { name, partitions, replication_factor, configs }| {
            if Instant::now() >= deadline {
                return None;
            }
            let layout = NewTopicLayout::Spread {
                partitions: Some(partitions),
                replication_factor: Some(replication_factor).filter(|factor| ![0, -1].contains(factor)),
            };
            let topic = NewTopic { name: name.clone(), layout, overrides: configs, validate_only: false };
            let error = self.create_topic(topic, Some(quota), deadline).await.err()?;
            // Another member's heartbeat may have created the topic, and one that timed out may yet appear.
            let is_refusal = ![ErrorCode::TopicAlreadyExists, ErrorCode::RequestTimedOut].contains(&error.code());
            is_refusal.then(|| format!("{name} ({:.500})", error.to_string()))
        };
        let outcomes = run_concurrently(topics.into_iter().map(create).collect()).await;
        let refusals = Vec::from_iter(outcomes.into_iter().flatten());
        (!refusals.is_empty()).then(|| summarize(refusals.into_iter()))
    }
}
