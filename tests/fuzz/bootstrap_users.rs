//! Fuzzes the records of SCRAM users that a format step leaves. The input is the value of one record, since a batch's
//! checksum would hide almost every mutation.

use floodmark_broker::{decode_bootstrap_users, encode_bootstrap_users};
use floodmark_config::ScramHash;
use floodmark_security::sasl::scram::SaltedPassword;
use floodmark_wire::records::{BatchBuilder, Batches, Codec};

pub fn run(input: &[u8]) -> bool {
    let batch = BatchBuilder::default().push(0, None, Some(input)).finish(Codec::None, None);
    decode_bootstrap_users(batch.to_bytes()).is_ok_and(|users| !users.is_empty())
}

pub fn samples() -> Vec<Vec<u8>> {
    let salted = SaltedPassword::new(ScramHash::Sha256, &"password".into(), b"salt".into(), 4096);
    let encoded = encode_bootstrap_users(&[("alice".to_owned(), salted.hash, salted.credential())]);
    let batch = Batches(encoded).next().unwrap().unwrap();
    let records = batch.records(1 << 20).unwrap();
    records.iter().map(|record| record.unwrap().value.unwrap().to_vec()).collect()
}
