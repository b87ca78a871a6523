//! DeleteTopics. From v5 a client that is over its quota is refused, and from v6 a topic may be named by its id.

use floodmark_metadata::Topic;
use floodmark_metadata::decide::{DeleteTopic, FindTopic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use tokio::time::Instant;

use super::shared::{
    admin_deadline, code_and_message, deduplicate, find_duplicates, invalid_request, run_concurrently,
};
use super::{Handler, RequestContext};

impl Handler for DeleteTopicsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DeleteTopicsResponse {
        let by_name = self.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
        let topics: Vec<_> = by_name.chain(self.topics).collect();
        let key = |topic: &DeleteTopicState| (topic.name.clone(), topic.topic_id);
        let (deadline, repeated, topics) =
            (admin_deadline(self.timeout_ms), find_duplicates(topics.iter().map(key)), deduplicate(topics, key));
        let answer = async |asked: DeleteTopicState| {
            let found = find_topic_to_delete(call, &asked, repeated.contains(&key(&asked)), deadline).await;
            let mut result = DeletableTopicResult::default().with_name(asked.name).with_topic_id(asked.topic_id);
            let outcome = async {
                let topic = found?;
                if may_describe_topic(call, &topic.name) {
                    result.name = Some(text(&topic.name));
                }
                delete_topic(call, &topic, deadline).await.map(|()| result.topic_id = topic.id.uuid())
            };
            let (code, message) = code_and_message(outcome.await);
            result.with_error_code(code).with_error_message(message)
        };
        DeleteTopicsResponse::default().with_responses(run_concurrently(topics.into_iter().map(answer).collect()).await)
    }
}

async fn find_topic_to_delete(
    call: &RequestContext<'_>,
    asked: &DeleteTopicState,
    is_repeated: bool,
    deadline: Instant,
) -> Result<Topic, ApiError> {
    let find = match (&asked.name, asked.topic_id.is_nil()) {
        _ if !call.broker.config.delete_topics && call.header.version < 3 => {
            Err(invalid_request("Topic deletion is disabled."))
        }
        _ if !call.broker.config.delete_topics => Err(ErrorCode::TopicDeletionDisabled.into()),
        _ if is_repeated => Err(invalid_request("Duplicate topic.")),
        (Some(name), true) if may_describe_topic(call, name) => Ok(FindTopic::Named(name.to_string())),
        (Some(name), true) => call
            .authorize_with_reason(Operation::Describe, Resource::Topic(name))
            .map(|()| FindTopic::Named(name.to_string())),
        (None, false) => Ok(FindTopic::WithId(asked.topic_id.into())),
        _ => Err(invalid_request("Give either a topic's name or its id.")),
    };
    call.broker.forward_to_controller(find?, deadline).await
}

fn may_describe_topic(call: &RequestContext<'_>, name: &str) -> bool {
    call.is_allowed(Operation::Delete, Resource::Cluster) || call.is_allowed(Operation::Describe, Resource::Topic(name))
}

async fn delete_topic(call: &RequestContext<'_>, topic: &Topic, deadline: Instant) -> Result<(), ApiError> {
    // Without a reason, which would name a topic that the caller may know only by its id.
    if !call.is_allowed(Operation::Delete, Resource::Cluster) {
        call.authorize(Operation::Delete, Resource::Topic(&topic.name))?;
    }
    let delete = call.broker.forward_to_controller(DeleteTopic(topic.id), deadline);
    call.quotas.charge_mutations(topic.partition_count as usize, call.header.version >= 5, delete).await
}
