//! Floodmark's own encoding (bincode), for what nodes store and send to each other.
//!
//! The format is positional. So a stored type must never change: add a new version of it as an enum variant at the end.

use bincode::config;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Malformed;

/// The limit on the total size of one value's fields, so that a false length cannot allocate more. A list of small
/// items can take a few times this much in memory.
const MAX_DECODED_BYTES: usize = 256 << 20;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, config::standard()).expect("our types all have a known length")
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    match decode_prefix(bytes)? {
        (value, used) if used == bytes.len() => Ok(value),
        (_, used) => Err(Malformed::new(format!("{} bytes follow the value", bytes.len() - used))),
    }
}

/// Decodes a value from the start of `bytes`, and also returns how many bytes it occupied.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), Malformed> {
    bincode::serde::decode_from_slice(bytes, config::standard().with_limit::<MAX_DECODED_BYTES>())
        .map_err(Malformed::from_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_claimed_length_and_trailing_bytes_are_refused() {
        assert!(decode::<String>(&encode(&(1u64 << 40))).is_err());
        assert!(decode::<u8>(&[1, 2]).is_err());
        assert_eq!(decode::<String>(&encode(&"fine")).unwrap(), "fine");
    }
}
