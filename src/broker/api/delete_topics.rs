//! DeleteTopics. From v5 a client that is over its quota is refused, and from v6 a topic may be named by its id.

use floodmark_metadata::Topic;
use floodmark_metadata::decide::{DeleteTopic, FindTopic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use tokio::time::Instant;

use super::shared::{admin_deadline, code_and_message, concurrently, distinct, invalid, repeated};
use super::{Call, Handler};

impl Handler for DeleteTopicsRequest {
    async fn handle(self, call: &Call<'_>) -> DeleteTopicsResponse {
        let by_name = self.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
        let topics: Vec<_> = by_name.chain(self.topics).collect();
        let key = |topic: &DeleteTopicState| (topic.name.clone(), topic.topic_id);
        let (deadline, repeated, topics) =
            (admin_deadline(self.timeout_ms), repeated(topics.iter().map(key)), distinct(topics, key));
        let answer = async |asked: DeleteTopicState| {
            let found = find(call, &asked, repeated.contains(&key(&asked)), deadline).await;
            let mut result = DeletableTopicResult::default().with_name(asked.name).with_topic_id(asked.topic_id);
            let outcome = async {
                let topic = found?;
                if may_see(call, &topic.name) {
                    result.name = Some(text(&topic.name));
                }
                delete(call, &topic, deadline).await.map(|()| result.topic_id = topic.id.uuid())
            };
            let (code, message) = code_and_message(outcome.await);
            result.with_error_code(code).with_error_message(message)
        };
        DeleteTopicsResponse::default().with_responses(concurrently(topics.into_iter().map(answer).collect()).await)
    }
}

async fn find(
    call: &Call<'_>,
    asked: &DeleteTopicState,
    is_repeated: bool,
    deadline: Instant,
) -> Result<Topic, ApiError> {
    let find = match (&asked.name, asked.topic_id.is_nil()) {
        _ if !call.broker.config.delete_topics && call.head.version < 3 => Err(invalid("Topic deletion is disabled.")),
        _ if !call.broker.config.delete_topics => Err(ErrorCode::TopicDeletionDisabled.into()),
        _ if is_repeated => Err(invalid("Duplicate topic.")),
        (Some(name), true) if may_see(call, name) => Ok(FindTopic::Named(name.to_string())),
        (Some(name), true) => call
            .authorize_with_reason(Operation::Describe, Resource::Topic(name))
            .map(|()| FindTopic::Named(name.to_string())),
        (None, false) => Ok(FindTopic::WithId(asked.topic_id.into())),
        _ => Err(invalid("Give either a topic's name or its id.")),
    };
    call.broker.forward(find?, deadline).await
}

fn may_see(call: &Call<'_>, name: &str) -> bool {
    call.may(Operation::Delete, Resource::Cluster) || call.may(Operation::Describe, Resource::Topic(name))
}

async fn delete(call: &Call<'_>, topic: &Topic, deadline: Instant) -> Result<(), ApiError> {
    // Without a reason, which would name a topic that the caller may know only by its id.
    if !call.may(Operation::Delete, Resource::Cluster) {
        call.authorize(Operation::Delete, Resource::Topic(&topic.name))?;
    }
    let delete = call.broker.forward(DeleteTopic(topic.id), deadline);
    call.account.mutate(topic.partition_count as usize, call.head.version >= 5, delete).await
}
