//! Ids, offsets and epochs. Most are plain integers on the wire, but each has its own type so that they cannot be mixed
//! up.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use floodmark_host::Host;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash32;
use uuid::Uuid;

/// Defines a newtype over an integer.
macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl $name {
            /// Converts from the wire, where a negative number means "none".
            pub fn from_wire(value: $inner) -> Option<Self> {
                (value >= 0).then_some(Self(value))
            }

            pub fn to_wire(value: Option<Self>) -> $inner {
                value.map_or(-1, |value| value.0)
            }

            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number!(NodeId(i32));
number!(
    /// The position of a record in its partition.
    Offset(i64)
);
number!(
    /// Identifies one incarnation of a broker: each run of its process registers and gets a new epoch.
    BrokerEpoch(i64)
);
number!(
    /// Rises with each change of a partition's leader.
    LeaderEpoch(i32)
);
number!(
    /// Rises with each change of any kind to a partition's metadata.
    PartitionEpoch(i32)
);
number!(ProducerId(i64));
number!(ProducerEpoch(i16));

/// A producer id together with one of its epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

impl ProducerIdAndEpoch {
    pub fn new(id: i64, epoch: i16) -> Self {
        Self { id: ProducerId(id), epoch: ProducerEpoch(epoch) }
    }
}

impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, other: Self) -> i64 {
        self.0.saturating_sub(other.0)
    }
}

/// Defines a newtype over a random 128-bit id.
macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u128);

        impl $name {
            /// Generates an id. The top bit is clear, so its text never starts with a dash, which a command line would
            /// take for a flag. Bit 64 is set, so it is never zero.
            pub fn random(host: &Host) -> Self {
                Self(host.random_u128() >> 1 | 1 << 64)
            }

            pub fn uuid(self) -> Uuid {
                Uuid::from_u128(self.0)
            }
        }

        impl From<Uuid> for $name {
            fn from(uuid: Uuid) -> Self {
                Self(uuid.as_u128())
            }
        }

        /// Prints the id as Kafka does, in URL-safe base64.
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&URL_SAFE_NO_PAD.encode(self.0.to_be_bytes()))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, formatter)
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let bytes = URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
                bytes.map(u128::from_be_bytes).map(Self).ok_or_else(|| format!("{text:?} is not a 22-character id"))
            }
        }
    };
}

random_id!(ClusterId);
random_id!(
    /// Identifies a topic. A topic that is deleted and created again keeps its name, but gets a new id.
    TopicId
);
random_id!(
    /// Identifies a data directory from its first use, so that a wiped disk cannot be mistaken for the old one.
    DirectoryId
);
random_id!(
    /// Identifies one run of a broker's process. The broker picks it at random when it starts.
    IncarnationId
);

impl ClusterId {
    /// Converts a configured `cluster.id`, for which Kafka accepts any text. Text that is not a valid id is hashed. The
    /// result is stored on disk, so the hash must never change.
    pub fn from_name(text: &str) -> Self {
        let quarter = |seed| u128::from(XxHash32::oneshot(seed, text.as_bytes())) << (32 * seed);
        text.parse().unwrap_or_else(|_| Self((0..4).map(quarter).sum()))
    }
}

/// Identifies a partition by its topic's id and its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl PartitionId {
    pub fn new(topic: TopicId, index: i32) -> Self {
        Self { topic, index }
    }
}

/// Where a leader epoch ends in one replica's log. Values compare by epoch and then by offset, and the log with the
/// greater value is the more complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EpochEnd {
    /// `None` stands for the time before the log's first batch.
    pub epoch: Option<LeaderEpoch>,
    pub end_offset: Offset,
}
