//! DeleteTopics. From v6 a topic may be named by its id.

use floodmark_metadata::decide::{DeleteTopic, FindTopic};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};

use super::shared::{admin_deadline, concurrently, distinct, repeated};
use super::{Call, Handler};

impl Handler for DeleteTopicsRequest {
    async fn handle(self, call: &Call<'_>) -> DeleteTopicsResponse {
        let by_name = self.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
        let topics: Vec<_> = by_name.chain(self.topics).collect();
        let key = |topic: &DeleteTopicState| (topic.name.clone(), topic.topic_id);
        let (deadline, repeated, topics) =
            (admin_deadline(self.timeout_ms), repeated(topics.iter().map(key)), distinct(topics, key));
        let delete = async |asked: &DeleteTopicState| {
            let invalid = |problem| Err(ApiError::new(ErrorCode::InvalidRequest, problem));
            let find = match (&asked.name, asked.topic_id.is_nil()) {
                _ if !call.broker.config.delete_topics && call.head.version < 3 => {
                    return invalid("Topic deletion is disabled.");
                }
                _ if !call.broker.config.delete_topics => return Err(ErrorCode::TopicDeletionDisabled.into()),
                _ if repeated.contains(&key(asked)) => return invalid("Duplicate topic."),
                (Some(name), true) => FindTopic::Named(name.to_string()),
                (None, false) => FindTopic::WithId(asked.topic_id.into()),
                _ => return invalid("Give either a topic's name or its id."),
            };
            let topic = call.broker.forward(find, deadline).await?;
            call.broker.forward(DeleteTopic(topic.id), deadline).await.map(|()| topic)
        };
        let outcomes = concurrently(topics.iter().map(|asked| delete(asked)).collect()).await;
        let results = topics.into_iter().zip(outcomes).map(|(asked, outcome)| match outcome {
            Ok(topic) => {
                DeletableTopicResult::default().with_name(Some(text(&topic.name))).with_topic_id(topic.id.uuid())
            }
            Err(error) => DeletableTopicResult::default()
                .with_name(asked.name)
                .with_topic_id(asked.topic_id)
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        });
        DeleteTopicsResponse::default().with_responses(results.collect())
    }
}
