//! Which requests can be chosen by their topic, and which can be answered with an injected error.

use bytes::Bytes;
use floodmark_wire::{Malformed, RequestHead, decode_request};
use kafka_protocol::messages::*;

use crate::broker::Broker;
use crate::topics::TopicRef;

/// The APIs whose topics [`topics_of_request`] finds.
pub const APIS_WITH_TOPICS: &[ApiKey] = {
    use ApiKey::*;
    &[
        Produce,
        Fetch,
        ListOffsets,
        Metadata,
        CreateTopics,
        OffsetCommit,
        OffsetFetch,
        AddPartitionsToTxn,
        TxnOffsetCommit,
    ]
};

/// The APIs whose handlers report an [`InjectedError`](super::InjectedError).
pub const APIS_WITH_ERRORS: &[ApiKey] = {
    use ApiKey::*;
    &[
        Produce,
        Fetch,
        ListOffsets,
        Metadata,
        CreateTopics,
        FindCoordinator,
        JoinGroup,
        SyncGroup,
        Heartbeat,
        LeaveGroup,
        ConsumerGroupHeartbeat,
        StreamsGroupHeartbeat,
        OffsetCommit,
        OffsetFetch,
        InitProducerId,
        AddPartitionsToTxn,
        AddOffsetsToTxn,
        TxnOffsetCommit,
        EndTxn,
    ]
};

/// Whether an injected error goes into the response's topics. A request that names none cannot be given it.
pub fn has_error_only_in_topics(api_key: i16) -> bool {
    use ApiKey::*;
    [Produce, Fetch, ListOffsets, Metadata, CreateTopics].into_iter().any(|api| api as i16 == api_key)
}

/// The names of the topics that a request is about. For a Fetch, those include the topics of its session.
pub(crate) fn topics_of_request(broker: &Broker, header: &RequestHead, body: Bytes) -> Result<Vec<String>, Malformed> {
    let version = header.version;
    let named = |name: &TopicName| TopicRef::Named(name.as_str().into());
    let mut topics = Vec::new();
    match ApiKey::try_from(header.api_key) {
        Ok(ApiKey::Produce) => {
            let data = decode_request::<ProduceRequest>(body, version)?.topic_data;
            topics.extend(data.iter().map(|topic| TopicRef::new(&topic.name, topic.topic_id, version >= 13)));
        }
        Ok(ApiKey::Fetch) => {
            let request = decode_request::<FetchRequest>(body, version)?;
            topics
                .extend(request.topics.iter().map(|topic| TopicRef::new(&topic.topic, topic.topic_id, version >= 13)));
            topics.extend(broker.fetch_sessions.topics_continued_by(&request));
        }
        Ok(ApiKey::ListOffsets) => {
            topics.extend(
                decode_request::<ListOffsetsRequest>(body, version)?.topics.iter().map(|topic| named(&topic.name)),
            );
        }
        Ok(ApiKey::Metadata) => {
            for topic in decode_request::<MetadataRequest>(body, version)?.topics.unwrap_or_default() {
                topics.push(TopicRef::new(&topic.name.unwrap_or_default(), topic.topic_id, !topic.topic_id.is_nil()));
            }
        }
        Ok(ApiKey::CreateTopics) => {
            topics.extend(
                decode_request::<CreateTopicsRequest>(body, version)?.topics.iter().map(|topic| named(&topic.name)),
            );
        }
        Ok(ApiKey::OffsetCommit) => {
            let request = decode_request::<OffsetCommitRequest>(body, version)?;
            topics.extend(request.topics.iter().map(|topic| TopicRef::new(&topic.name, topic.topic_id, version >= 10)));
        }
        Ok(ApiKey::OffsetFetch) => {
            let request = decode_request::<OffsetFetchRequest>(body, version)?;
            topics.extend(request.topics.iter().flatten().map(|topic| named(&topic.name)));
            for group in &request.groups {
                let requested = group.topics.iter().flatten();
                topics.extend(requested.map(|topic| TopicRef::new(&topic.name, topic.topic_id, version >= 10)));
            }
        }
        Ok(ApiKey::AddPartitionsToTxn) => {
            let request = decode_request::<AddPartitionsToTxnRequest>(body, version)?;
            topics.extend(request.v3_and_below_topics.iter().map(|topic| named(&topic.name)));
        }
        Ok(ApiKey::TxnOffsetCommit) => {
            let request = decode_request::<TxnOffsetCommitRequest>(body, version)?;
            topics.extend(request.topics.iter().map(|topic| TopicRef::new(&topic.name, topic.topic_id, version >= 6)));
        }
        _ => {}
    }
    let image = broker.replicas.image();
    let name_of = |topic: TopicRef| match topic {
        TopicRef::Named(name) => Some(name.to_string()),
        TopicRef::WithId(id) => Some(image.topic(id)?.name.to_string()),
    };
    Ok(topics.into_iter().filter_map(name_of).collect())
}
