//! ListPartitionReassignments. A null topic list means every partition. Partitions with no reassignment in progress are
//! left out.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_security::{Operation, Resource};
use floodmark_wire::text;
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use super::common::ids::broker_ids;
use super::common::partitions::existing_partitions;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for ListPartitionReassignmentsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> ListPartitionReassignmentsResponse {
        let response = ListPartitionReassignmentsResponse::default().with_error_message(None);
        if let Err(error) = context.service.authorize(Operation::Describe, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        // Use the newest metadata. A tool may just have begun a reassignment through another broker, and would take its
        // absence from the list to mean that it had finished.
        let image = match context.service.server.newest_image(admin_deadline(self.timeout_ms)).await {
            Ok(image) => image,
            Err(error) => return response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        };
        let requested: Option<BTreeSet<_>> = self.topics.map(|topics| {
            existing_partitions(&image, topics.iter().map(|topic| (&topic.name, &topic.partition_indexes)))
        });
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for (id, partition) in image.partitions().filter(|(_, partition)| partition.reassignment.is_some()) {
            let is_requested = requested.as_ref().is_none_or(|requested| requested.contains(&id));
            if is_requested && let Some(topic) = image.topic(id.topic) {
                let ongoing = OngoingPartitionReassignment::default()
                    .with_partition_index(id.index)
                    .with_replicas(broker_ids(&partition.replicas))
                    .with_adding_replicas(broker_ids(&partition.adding_replicas()))
                    .with_removing_replicas(broker_ids(&partition.removing_replicas()));
                topics.entry(&topic.name).or_default().push(ongoing);
            }
        }
        let topics = topics.into_iter().map(|(name, partitions)| {
            OngoingTopicReassignment::default().with_name(text(name)).with_partitions(partitions)
        });
        response.with_topics(topics.collect())
    }
}
