//! Changing ACLs, users and quotas.

use floodmark_security::{Entry, Key};
use floodmark_wire::{ApiError, ErrorCode};
use serde::{Deserialize, Serialize};

use super::{Decision, Draft};
use crate::{Change, Record};

/// Every node keeps them all in memory.
const MAX_ENTRIES: usize = 1_000_000;

/// The broker that forwards this has checked it, and that its caller may make it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterAccess(pub Vec<AccessEdit>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AccessEdit {
    Put(Entry),
    Remove(Key),
}

impl Decision for AlterAccess {
    type Reply = ();

    fn decide(self, draft: &mut Draft<'_>) -> Result<(), ApiError> {
        let (before, mut after) = (&draft.image().access, draft.image().access.clone());
        for edit in self.0.iter().cloned() {
            match edit {
                AccessEdit::Put(entry) => after.put(entry),
                AccessEdit::Remove(key) => after.remove(key),
            }
        }
        if after.entry_count() > MAX_ENTRIES.max(before.entry_count()) {
            let problem = format!("A cluster can have {MAX_ENTRIES} ACLs, credentials and quotas in all.");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        for edit in self.0 {
            draft.push(match edit {
                AccessEdit::Put(entry) => Change::Put(Record::Access(entry)),
                AccessEdit::Remove(key) => Change::RemoveAccess(key),
            });
        }
        Ok(())
    }
}
