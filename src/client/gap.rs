//! The ways in which a consumer can miss records, or find that records it has read are gone.

use std::fmt;
use std::ops::Range;

use crate::TopicPartition;

/// A discontinuity in what a consumer reads. By the time it is reported, the consumer has moved to the nearest position
/// that skips no further records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConsumerGap {
    /// These offsets were deleted before they could be read.
    Deleted { topic_partition: TopicPartition, offsets: Range<i64> },
    /// The consumer had already passed these offsets, and the log has since been truncated below them.
    Truncated { topic_partition: TopicPartition, offsets: Range<i64> },
    /// The topic was deleted, and a new one was created with the same name.
    TopicRecreated { topic: String },
}

impl fmt::Display for ConsumerGap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deleted { topic_partition, offsets } => {
                write!(
                    formatter,
                    "offsets {} to {} of {topic_partition} were deleted before they were read",
                    offsets.start,
                    offsets.end - 1
                )
            }
            Self::Truncated { topic_partition, offsets } => write!(
                formatter,
                "{topic_partition} has lost the records at offsets {} to {}, as in an unclean election; going on \
                 from {0}",
                offsets.start,
                offsets.end - 1
            ),
            Self::TopicRecreated { topic } => {
                write!(formatter, "the topic {topic} was deleted and created again; going on from the new one's start")
            }
        }
    }
}
