//! Whether a topic is a copy of one in another cluster.

use std::fmt;
use std::str::FromStr;

use floodmark_wire::TopicId;

const PROMOTED: &str = "promoted";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mirroring {
    #[default]
    Never,
    /// It takes copies from this topic, and nothing else.
    From(TopicId),
    /// It was a copy and now takes writes, so no mirror may claim it again, even while it is empty.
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
