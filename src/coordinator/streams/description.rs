//! The read-only description of a streams group, for StreamsGroupDescribe and the console.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::member::StreamsMemberMetadata;
use super::tasks::TaskSet;
use super::topology::Topology;
use crate::GroupListing;

#[derive(Clone, Debug)]
pub struct StreamsGroupDescription {
    pub listing: GroupListing,
    pub epoch: i32,
    pub assignment_epoch: i32,
    pub topology: Arc<Topology>,
    /// The partition count of each internal topic. It is empty unless all the topology's topics are right.
    pub internal_counts: BTreeMap<String, i32>,
    /// What is wrong with the topology's topics, if anything.
    pub topics_problem: Option<String>,
    pub members: Vec<StreamsMemberDescription>,
}

#[derive(Clone, Debug)]
pub struct StreamsMemberDescription {
    pub member_id: String,
    pub epoch: i32,
    pub metadata: StreamsMemberMetadata,
    pub assigned: TaskSet,
    pub target: TaskSet,
}
