//! Changing ACLs, quotas and SCRAM users.

use std::collections::BTreeSet;

use floodmark_config::{SaslMechanism, ScramHash};
use floodmark_metadata::decide::{AccessEdit, AlterAccess};
use floodmark_security::sasl::scram::{ITERATIONS, SaltedPassword, key_bytes};
use floodmark_security::{AccessEntry, AccessKey, AccessMetadata, Acl, AclFilter, Operation, QuotaEntity, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::Instant;

use super::Service;
use super::duplicates::{deduplicate, find_duplicates};

/// The most ACL, quota or user changes that are sent to the controller in one decision.
const MAX_EDITS_PER_DECISION: usize = 200;
/// The most ACLs that the filters of one deletion may match together, as in Kafka. This also bounds the response.
const MAX_DELETED_ACLS: usize = 10_000;
const MAX_NAME_OR_SALT_BYTES: usize = 4096;

/// A change to one of a user's SCRAM credentials.
pub enum CredentialChange {
    Set(SaltedPassword),
    Delete(ScramHash),
}

/// Each of these operations takes a list of items, of which some may have failed to parse. An item fails alone, and the
/// results are in the order of the items. A caller that lacks the permission gets that error for every item.
impl Service<'_> {
    pub async fn create_acls(&self, acls: Vec<Result<Acl, ApiError>>, deadline: Instant) -> Vec<Result<(), ApiError>> {
        if let Err(refusal) = self.authorize_acl_request(Operation::Alter) {
            return vec![Err(refusal); acls.len()];
        }
        let edits = Vec::from_iter(acls.iter().flatten().map(|acl| AccessEdit::Put(AccessEntry::Acl(acl.clone()))));
        let stored = self.alter_access(&edits, deadline).await;
        acls.into_iter().map(|acl| acl.and_then(|_| stored.clone())).collect()
    }

    /// Returns the ACLs that each filter has matched.
    pub async fn delete_acls(
        &self,
        filters: Vec<Result<AclFilter, ApiError>>,
        deadline: Instant,
    ) -> Vec<Result<Vec<Acl>, ApiError>> {
        let authorized_image = async {
            self.authorize_acl_request(Operation::Alter)?;
            self.server.newest_image(deadline).await
        };
        let image = match authorized_image.await {
            Ok(image) => image,
            Err(error) => return vec![Err(error); filters.len()],
        };
        let mut matches_left = MAX_DELETED_ACLS;
        let mut matches_by_filter = Vec::new();
        for filter in filters {
            matches_by_filter.push(filter.and_then(|filter| find_acls(&image.access, &filter, &mut matches_left)));
            // Each filter scans every ACL, so let other tasks run between filters.
            tokio::task::yield_now().await;
        }
        let to_remove = BTreeSet::from_iter(matches_by_filter.iter().flatten().flatten());
        let edits = Vec::from_iter(to_remove.into_iter().map(|acl| AccessEdit::Remove(AccessKey::Acl(acl.clone()))));
        let removed = self.alter_access(&edits, deadline).await;
        matches_by_filter.into_iter().map(|matches| matches.and_then(|acls| removed.clone().map(|()| acls))).collect()
    }

    /// Makes all of the changes to one entity's quotas, or none. Each is a quota's name and its rate, or `None` to
    /// remove it.
    pub async fn alter_quotas(
        &self,
        entity: Result<QuotaEntity, ApiError>,
        changes: &[(&str, Option<f64>)],
        validate_only: bool,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::AlterConfigs, Resource::Cluster)?;
        let entity = entity?;
        if let Some(quota) = find_duplicates(changes.iter().map(|(name, _)| name)).first() {
            return Err(ApiError::new(ErrorCode::InvalidRequest, format!("The quota {quota} is given twice.")));
        }
        let mut edits = Vec::new();
        for &(name, rate) in changes {
            let kind = entity.check(name, rate)?;
            edits.push(match rate {
                Some(rate) => AccessEdit::Put(AccessEntry::Quota(entity.clone(), kind, rate.to_bits())),
                None => AccessEdit::Remove(AccessKey::Quota(entity.clone(), kind)),
            });
        }
        if validate_only { Ok(()) } else { self.alter_access(&edits, deadline).await }
    }

    /// Returns one result for each user. As in Kafka, a user that is named twice gets an error and no change.
    pub async fn alter_users<'n>(
        &self,
        changes: Vec<(&'n str, Result<CredentialChange, ApiError>)>,
        deadline: Instant,
    ) -> Vec<(&'n str, Result<(), ApiError>)> {
        let authorized_image = async {
            self.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
            self.server.newest_image(deadline).await
        };
        let image = authorized_image.await;
        let duplicates = find_duplicates(changes.iter().map(|(name, _)| *name));
        let to_edit = |name: &str, change: Result<CredentialChange, ApiError>| {
            let image = image.clone()?;
            if duplicates.contains(name) {
                let problem = format!("One request cannot change {name:?} twice.");
                return Err(ApiError::new(ErrorCode::DuplicateResource, problem));
            }
            check_user_name(name)?;
            change?.into_edit(name, &image.access)
        };
        let changes = deduplicate(changes, |(name, _)| *name);
        let edits = Vec::from_iter(changes.into_iter().map(|(name, change)| (name, to_edit(name, change))));
        let valid_edits = Vec::from_iter(edits.iter().filter_map(|(_, edit)| edit.clone().ok()));
        let stored = self.alter_access(&valid_edits, deadline).await;
        edits.into_iter().map(|(name, edit)| (name, edit.and_then(|_| stored.clone()))).collect()
    }

    pub(super) async fn alter_access(&self, edits: &[AccessEdit], deadline: Instant) -> Result<(), ApiError> {
        for chunk in edits.chunks(MAX_EDITS_PER_DECISION) {
            self.forward_to_controller(AlterAccess(chunk.to_vec()), deadline).await?;
        }
        Ok(())
    }
}

/// Finds the ACLs that match `filter`, and counts them against `matches_left`.
fn find_acls(access: &AccessMetadata, filter: &AclFilter, matches_left: &mut usize) -> Result<Vec<Acl>, ApiError> {
    let matches = Vec::from_iter(access.acls.iter().filter(|acl| filter.matches(acl)).take(*matches_left + 1).cloned());
    let too_many = || {
        ApiError::new(ErrorCode::PolicyViolation, format!("One request can remove at most {MAX_DELETED_ACLS} ACLs."))
    };
    *matches_left = matches_left.checked_sub(matches.len()).ok_or_else(too_many)?;
    Ok(matches)
}

impl CredentialChange {
    fn into_edit(self, user: &str, access: &AccessMetadata) -> Result<AccessEdit, ApiError> {
        match self {
            Self::Set(password) => {
                check_password(&password)?;
                Ok(AccessEdit::Put(AccessEntry::User(user.to_owned(), password.hash, password.credential().into())))
            }
            Self::Delete(hash) if access.credential(user, hash).is_some() => {
                Ok(AccessEdit::Remove(AccessKey::User(user.to_owned(), hash)))
            }
            Self::Delete(hash) => {
                let problem = format!("{user:?} has no {} credential.", SaslMechanism::Scram(hash).name());
                Err(ApiError::new(ErrorCode::ResourceNotFound, problem))
            }
        }
    }
}

fn check_user_name(name: &str) -> Result<(), ApiError> {
    if (1..=MAX_NAME_OR_SALT_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(unacceptable_credential(format!("A user name must have from 1 to {MAX_NAME_OR_SALT_BYTES} bytes.")))
}

fn check_password(SaltedPassword { hash, iterations, salt, key }: &SaltedPassword) -> Result<(), ApiError> {
    if !ITERATIONS.contains(iterations) {
        return Err(unacceptable_credential(format!(
            "{} iterations are not within {ITERATIONS:?}.",
            *iterations as i32
        )));
    }
    if !(1..=MAX_NAME_OR_SALT_BYTES).contains(&salt.len()) || key.len() != key_bytes(*hash) {
        return Err(unacceptable_credential(format!(
            "The salt must have from 1 to {MAX_NAME_OR_SALT_BYTES} bytes, and the salted password {} bytes.",
            key_bytes(*hash)
        )));
    }
    Ok(())
}

fn unacceptable_credential(problem: String) -> ApiError {
    ApiError::new(ErrorCode::UnacceptableCredential, problem)
}
