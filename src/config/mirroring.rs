//! Whether a topic mirrors a topic in another cluster.

use std::fmt;
use std::str::FromStr;

use floodmark_wire::TopicId;

const PROMOTED: &str = "promoted";

/// The value of a topic's `floodmark.mirror.source`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mirroring {
    /// An ordinary topic, which has never been a mirror.
    #[default]
    Never,
    /// The topic accepts only batches mirrored from the topic with this id.
    From(TopicId),
    /// The topic was a mirror and now accepts ordinary writes. No mirror may claim it again, even while it is empty.
    Promoted,
}

impl FromStr for Mirroring {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "" => Ok(Self::Never),
            PROMOTED => Ok(Self::Promoted),
            id => id.parse().map(Self::From).map_err(|_| format!("expected a topic's id, or {PROMOTED}")),
        }
    }
}

impl fmt::Display for Mirroring {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Never => Ok(()),
            Self::From(id) => id.fmt(formatter),
            Self::Promoted => formatter.write_str(PROMOTED),
        }
    }
}
