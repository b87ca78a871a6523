//! The ways in which a partition can change under a consumer.

use std::fmt;
use std::ops::Range;

use crate::TopicPartition;

/// A break in what a consumer reads. The consumer has gone on from the nearest place that loses nothing more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConsumerGap {
    /// These offsets were deleted before they could be read.
    Deleted { topic_partition: TopicPartition, offsets: Range<i64> },
    /// The consumer had passed these offsets, and the log no longer has what they held.
    Truncated { topic_partition: TopicPartition, offsets: Range<i64> },
    /// The topic was deleted, and another has its name.
    TopicRecreated { topic: String },
}

impl fmt::Display for ConsumerGap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deleted { topic_partition: place, offsets } => {
                write!(
                    formatter,
                    "offsets {} to {} of {place} were deleted before they were read",
                    offsets.start,
                    offsets.end - 1
                )
            }
            Self::Truncated { topic_partition: place, offsets } => write!(
                formatter,
                "{place} has lost what it had at offsets {} to {}, as in an unclean election; going on from {0}",
                offsets.start,
                offsets.end - 1
            ),
            Self::TopicRecreated { topic } => {
                write!(formatter, "the topic {topic} was deleted and created again; going on from the new one's start")
            }
        }
    }
}
