//! DeleteTopics. From v5 a client that is over its mutation quota is refused instead of only throttled, and from v6 a
//! topic may be named by its id.

use floodmark_metadata::Topic;
use floodmark_metadata::decide::{DeleteTopic, FindTopic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use tokio::time::Instant;

use super::common::admin::run_concurrently;
use super::common::duplicates::{deduplicate, find_duplicates};
use super::common::errors::{code_and_message, invalid_request};
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

impl Handler for DeleteTopicsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteTopicsResponse {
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
                if may_describe_topic(context, &topic.name) {
                    result.name = Some(text(&topic.name));
                }
                delete_topic(context, &topic, deadline).await?;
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
    context: &RequestContext<'_>,
    requested: &DeleteTopicState,
    is_duplicate: bool,
    deadline: Instant,
) -> Result<Topic, ApiError> {
    if !context.broker.config.delete_topics {
        // Versions before v3 do not know TOPIC_DELETION_DISABLED.
        return Err(if context.header.version < 3 {
            invalid_request("Topic deletion is disabled.")
        } else {
            ErrorCode::TopicDeletionDisabled.into()
        });
    }
    if is_duplicate {
        return Err(invalid_request("Duplicate topic."));
    }
    let has_id = !requested.topic_id.is_nil();
    let lookup = match &requested.name {
        Some(name) if !has_id => {
            if !may_describe_topic(context, name) {
                context.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
            }
            FindTopic::Named(name.to_string())
        }
        None if has_id => FindTopic::WithId(requested.topic_id.into()),
        _ => return Err(invalid_request("Give either a topic's name or its id.")),
    };
    context.forward_to_controller(lookup, deadline).await
}

fn may_describe_topic(context: &RequestContext<'_>, name: &str) -> bool {
    context.is_allowed(Operation::Delete, Resource::Cluster)
        || context.is_allowed(Operation::Describe, Resource::Topic(name))
}

async fn delete_topic(context: &RequestContext<'_>, topic: &Topic, deadline: Instant) -> Result<(), ApiError> {
    // The error has no message, because that would reveal the name of a topic that the caller may know only by id.
    if !context.is_allowed(Operation::Delete, Resource::Cluster) {
        context.authorize(Operation::Delete, Resource::Topic(&topic.name))?;
    }
    let delete = context.forward_to_controller(DeleteTopic(topic.id), deadline);
    context.quotas.charge_mutations(topic.partition_count as usize, context.header.version >= 5, delete).await
}
