//! Raising the cluster's format level.

use floodmark_wire::{ApiError, ErrorCode, FormatLevel};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch};
use crate::MetadataRecord;

/// Raises the format level, if every registered broker understands it. The members of the quorum have no registration,
/// so the controller asks them before it runs this decision.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RaiseFormat {
    pub level: FormatLevel,
    pub validate_only: bool,
}

impl RaiseFormat {
    pub fn refusal(&self, reason: impl std::fmt::Display) -> ApiError {
        ApiError::new(
            ErrorCode::InvalidUpdateVersion,
            format!("The format level cannot become {}: {reason}.", self.level),
        )
    }
}

impl Decision for RaiseFormat {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let current = draft.image().format_level;
        if self.level < current {
            return Err(self.refusal(format_args!("it is {current}, and never goes down")));
        }
        if let Some(old) = draft.image().registered_brokers().find(|broker| broker.newest_format < self.level) {
            return Err(self.refusal(format_args!("broker {} understands only up to {}", old.id, old.newest_format)));
        }
        if self.level > current && !self.validate_only {
            draft.put(MetadataRecord::FormatLevel(self.level));
        }
        Ok(())
    }
}
