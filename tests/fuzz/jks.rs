//! Fuzzes JKS stores. The store's own password is left out, since its digest would hide every mutation.

use floodmark_security::parse_jks;

pub fn run(input: &[u8]) -> bool {
    parse_jks(input, None, Some(&"key-secret".into())).is_ok()
}

pub fn samples() -> Vec<Vec<u8>> {
    vec![include_bytes!("../data/localhost.jks").into()]
}
