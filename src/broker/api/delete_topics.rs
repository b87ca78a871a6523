//! DeleteTopics. From v5 a client that is over its mutation quota is refused instead of only throttled, and from v6 a
//! topic may be named by its id.

use floodmark_metadata::Topic;
use floodmark_metadata::decide::FindTopic;
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use tokio::time::Instant;

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::{deduplicate, find_duplicates};
use crate::service::invalid_request;
use crate::service::run_concurrently;

impl AdminHandler for DeleteTopicsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> DeleteTopicsResponse {
        let by_name = self.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
        let topics: Vec<_> = by_name.chain(self.topics).collect();
        let key = |topic: &DeleteTopicState| (topic.name.clone(), topic.topic_id);
        let deadline = admin_deadline(self.timeout_ms);
        let duplicates = find_duplicates(topics.iter().map(key));
        let topics = deduplicate(topics, key);
        let delete_entry = async |requested: DeleteTopicState| {
            let found =
                find_topic_to_delete(context, &requested, duplicates.contains(&key(&requested)), deadline).await;
            let mut result =
                DeletableTopicResult::default().with_name(requested.name).with_topic_id(requested.topic_id);
            let outcome = async {
                let topic = found?;
                if context.service.may_describe_topic_to_delete(&topic.name) {
                    result.name = Some(text(&topic.name));
                }
                context.service.delete_topic(&topic, Some(context.mutation_quota(5)), deadline).await?;
                result.topic_id = topic.id.uuid();
                Ok(())
            };
            let (code, message) = code_and_message(outcome.await);
            result.with_error_code(code).with_error_message(message)
        };
        DeleteTopicsResponse::default()
            .with_responses(run_concurrently(topics.into_iter().map(delete_entry).collect()).await)
    }
}

/// Validates one entry of the request, and looks its topic up at the controller.
async fn find_topic_to_delete(
    context: &AdminContext<'_>,
    requested: &DeleteTopicState,
    is_duplicate: bool,
    deadline: Instant,
) -> Result<Topic, ApiError> {
    if is_duplicate {
        return Err(invalid_request("Duplicate topic."));
    }
    let has_id = !requested.topic_id.is_nil();
    let lookup = match &requested.name {
        Some(name) if !has_id => FindTopic::Named(name.to_string()),
        None if has_id => FindTopic::WithId(requested.topic_id.into()),
        _ => return Err(invalid_request("Give either a topic's name or its id.")),
    };
    match context.service.find_topic_to_delete(lookup, deadline).await {
        // Versions before v3 do not know TOPIC_DELETION_DISABLED.
        Err(error) if error.code() == ErrorCode::TopicDeletionDisabled && context.header.version < 3 => {
            Err(invalid_request("Topic deletion is disabled."))
        }
        found => found,
    }
}
