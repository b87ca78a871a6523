//! Reading Java's JKS key stores and trust stores. In the error messages, "it" is the store.
//!
//! A store is a magic number, a version, a list of entries, and a SHA-1 digest of the password and all of that.

use floodmark_config::Secret;
use floodmark_wire::{Cursor, Malformed};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN};
use x509_parser::asn1_rs::{Any, FromDer};

use super::stores::StoreContents;

pub const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
/// The format mixes these words into a store's digest.
const DIGEST_SALT: &[u8] = b"Mighty Aphrodite";
const PRIVATE_KEY_ENTRY: i32 = 1;
const CERTIFICATE_ENTRY: i32 = 2;

/// Parses a store. As in Java, its digest is checked only if its password is given. Private keys are read only if
/// `key_password` is.
pub fn parse_jks(
    content: &[u8],
    password: Option<&Secret>,
    key_password: Option<&Secret>,
) -> Result<StoreContents, String> {
    let damaged = |problem: Malformed| format!("it is a damaged JKS store ({problem})");
    let (body, digest) = content.split_last_chunk::<SHA1_OUTPUT_LEN>().ok_or("it is cut short")?;
    let (encrypted_keys, mut contents) = parse_entries(body).map_err(damaged)?;
    if password.is_some_and(|password| sha1(&[&as_utf16(password), DIGEST_SALT, body]) != digest) {
        return Err("its password is wrong".to_owned());
    }
    if let Some((password, encrypted)) = key_password.zip(encrypted_keys.first()) {
        let protected = protected_key(encrypted).ok_or("its private key is damaged")?;
        contents.keys.push(decrypt(protected, password).ok_or("the password of its key, ssl.key.password, is wrong")?);
    }
    Ok(contents)
}

/// Returns the encrypted private keys, and the certificates.
fn parse_entries(body: &[u8]) -> Result<(Vec<&[u8]>, StoreContents), Malformed> {
    let mut cursor = Cursor(body);
    let _magic = cursor.array::<4>()?;
    // Version 1 does not name the type of each certificate.
    let names_types = cursor.i32()? >= 2;
    let mut encrypted_keys = Vec::new();
    let mut contents = StoreContents::default();
    for _ in 0..cursor.i32()? {
        let kind = cursor.i32()?;
        let _alias = take_java_string(&mut cursor)?;
        let _created_ms = cursor.i64()?;
        let certificate_count = match kind {
            PRIVATE_KEY_ENTRY => {
                encrypted_keys.push(cursor.bytes()?);
                cursor.i32()?
            }
            CERTIFICATE_ENTRY => 1,
            other => return Err(Malformed::new(format!("an entry has the unknown kind {other}"))),
        };
        for _ in 0..certificate_count {
            if names_types {
                take_java_string(&mut cursor)?;
            }
            contents.certificates.push(cursor.bytes()?.to_vec().into());
        }
    }
    cursor.finish()?;
    Ok((encrypted_keys, contents))
}

/// Takes a string in Java's own variant of UTF-8, without decoding it.
fn take_java_string<'a>(cursor: &mut Cursor<'a>) -> Result<&'a [u8], Malformed> {
    let length = u16::from_be_bytes(cursor.array()?);
    cursor.take(length.into())
}

/// The encrypted bytes of an EncryptedPrivateKeyInfo, which is a sequence of an algorithm and those bytes.
fn protected_key(der: &[u8]) -> Option<&[u8]> {
    let (_, sequence) = Any::from_der(der).ok()?;
    let (after_algorithm, _) = Any::from_der(sequence.data).ok()?;
    Some(Any::from_der(after_algorithm).ok()?.1.data)
}

/// `protected` is a salt, the key, and a digest of the password and the plain key. The key is XORed with a chain of
/// digests that begins with the salt. Returns `None` if the password is wrong.
fn decrypt(protected: &[u8], password: &Secret) -> Option<Vec<u8>> {
    let (salt, rest) = protected.split_first_chunk::<SHA1_OUTPUT_LEN>()?;
    let (encrypted, check) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>()?;
    let password = as_utf16(password);
    let chain = std::iter::successors(Some(salt.to_vec()), |previous| Some(sha1(&[&password, previous]))).skip(1);
    let key = Vec::from_iter(encrypted.iter().zip(chain.flatten()).map(|(byte, mask)| byte ^ mask));
    (sha1(&[&password, &key]) == check).then_some(key)
}

fn as_utf16(password: &Secret) -> Vec<u8> {
    password.expose().encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn sha1(parts: &[&[u8]]) -> Vec<u8> {
    let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for part in parts {
        digest.update(part);
    }
    digest.finish().as_ref().to_vec()
}
