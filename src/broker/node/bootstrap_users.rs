//! The SCRAM users that a format step gives a new cluster, in the form of Kafka's UserScramCredentialRecord.

use bytes::{BufMut, Bytes};
use floodmark_config::ScramHash;
use floodmark_security::AccessEntry;
use floodmark_security::sasl::ScramCredential;
use floodmark_wire::records::{BatchBuilder, Batches, Codec};
use floodmark_wire::{Cursor, Malformed, PutExt};

/// What such a record begins with: the version of its frame, its type, and its own version.
const USER_RECORD_PREFIX: [u8; 3] = [1, 11, 0];
const MAX_BATCH_BYTES: usize = 4 << 20;

/// Returns the users in record batches of Kafka's metadata. Every other kind of record is skipped.
pub fn decode_bootstrap_users(batches: Bytes) -> Result<Vec<AccessEntry>, Malformed> {
    let mut users = Vec::new();
    for batch in Batches(batches) {
        let batch = batch?;
        if batch.header().is_control() {
            continue;
        }
        for record in batch.records(MAX_BATCH_BYTES)?.iter() {
            if let Some(fields) = record?.value.and_then(|value| value.strip_prefix(&USER_RECORD_PREFIX)) {
                users.push(decode_user(Cursor(fields))?);
            }
        }
    }
    Ok(users)
}

fn decode_user(mut fields: Cursor<'_>) -> Result<AccessEntry, Malformed> {
    let name = fields.compact_string()?.to_owned();
    let hash = ScramHash::from_wire(fields.i8()?).ok_or(Malformed::new("a user has an unknown SCRAM mechanism"))?;
    let mut next_bytes = || Ok::<_, Malformed>(fields.compact_bytes()?.unwrap_or_default().to_vec());
    let salt = next_bytes()?;
    let stored_key = next_bytes()?;
    let server_key = next_bytes()?;
    let iterations = fields.i32()? as u32;
    Ok(AccessEntry::User(name, hash, ScramCredential { iterations, salt, stored_key, server_key }.into()))
}

/// Returns one record batch with the users.
pub fn encode_bootstrap_users(users: &[(String, ScramHash, ScramCredential)]) -> Bytes {
    let mut batch = BatchBuilder::default();
    for (name, hash, credential) in users {
        let mut value = USER_RECORD_PREFIX.to_vec();
        value.put_compact_bytes(Some(name.as_bytes()));
        value.put_i8(*hash as i8);
        for bytes in [&credential.salt, &credential.stored_key, &credential.server_key] {
            value.put_compact_bytes(Some(bytes));
        }
        value.put_u32(credential.iterations);
        // The record has no tagged fields.
        value.put_u8(0);
        batch.push(0, None, Some(&value));
    }
    batch.finish(Codec::None, None).to_bytes()
}
