//! Changing ACLs, users, quotas and delegation tokens.

use floodmark_security::{AccessEntry, AccessKey, DelegationToken};
use floodmark_wire::{ApiError, ErrorCode};
use serde::{Deserialize, Serialize};

use super::{Decision, DraftBatch};
use crate::{MetadataChange, MetadataRecord};

/// The most ACLs, credentials and quotas that a cluster can have. Every node keeps them all in memory.
const MAX_ACCESS_ENTRIES: usize = 1_000_000;

/// Adds and removes ACLs, credentials and quotas, all or none. The broker that forwards this has already validated the
/// edits and authorized its caller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlterAccess(pub Vec<AccessEdit>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AccessEdit {
    Put(AccessEntry),
    Remove(AccessKey),
}

impl Decision for AlterAccess {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let before = &draft.image().access;
        let mut after = before.clone();
        for edit in self.0.iter().cloned() {
            match edit {
                AccessEdit::Put(entry) => after.put(entry),
                AccessEdit::Remove(key) => after.remove(key),
            }
        }
        if after.entry_count() > MAX_ACCESS_ENTRIES.max(before.entry_count()) {
            let problem = format!("A cluster can have {MAX_ACCESS_ENTRIES} ACLs, credentials and quotas in all.");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        for edit in self.0 {
            draft.push(match edit {
                AccessEdit::Put(entry) => MetadataChange::Put(MetadataRecord::Access(entry)),
                AccessEdit::Remove(key) => MetadataChange::RemoveAccess(key),
            });
        }
        Ok(())
    }
}

/// Changes when a delegation token expires. Unlike a put, this cannot bring back a token that has just been deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetTokenExpiry {
    pub id: String,
    pub expires_ms: i64,
}

impl Decision for SetTokenExpiry {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let old = draft.image().access.token(&self.id).ok_or(ErrorCode::DelegationTokenNotFound)?;
        let token = DelegationToken { expires_ms: self.expires_ms, ..DelegationToken::clone(old) };
        draft.put(MetadataRecord::Access(AccessEntry::Token(token.into())));
        Ok(())
    }
}
