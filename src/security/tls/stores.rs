//! Reading keys and certificates from PEM, PKCS#12 and JKS stores. In the error messages, "it" is the store.

use std::fmt::Display;

use floodmark_config::{Secret, TlsStore, TlsStoreSource};
use p12_keystore::Pkcs12Archive;
use pkcs8::der::asn1::{AnyRef, BitStringRef};
use pkcs8::der::{Decode, Encode, Reader, SliceReader, Tag, TagNumber};
use pkcs8::{EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef, SecretDocument};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::parse_x509_certificate;

use super::jks::{JKS_MAGIC, parse_jks};
use crate::reloadable::read_file;

/// The first bytes of Java's JCEKS stores, which are recognized only to explain how to convert them.
const JCEKS_MAGIC: [u8; 4] = [0xce; 4];

/// The private keys and certificates of a store, in DER.
#[derive(Default)]
pub struct StoreContents {
    pub keys: Vec<Vec<u8>>,
    pub certificates: Vec<CertificateDer<'static>>,
}

pub fn read(store: &TlsStore) -> Result<Vec<u8>, String> {
    match &store.source {
        TlsStoreSource::File(path) => read_file(path),
        TlsStoreSource::Text(_, text) => Ok(text.expose().into()),
    }
}

/// Returns the store's first private key, with its certificate and the chain from that certificate towards a root.
pub fn identity(
    store: &TlsStore,
    content: &[u8],
    key_password: Option<&Secret>,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, String> {
    let StoreContents { keys, mut certificates } =
        parse(store, content, Some(key_password)).map_err(|problem| store_error(store, problem))?;
    let key = keys.into_iter().next().ok_or_else(|| store_error(store, "it holds no private key"))?;
    let completed = certificates.iter().filter_map(|certificate| with_public_key_of(certificate, &key));
    let load = |der: Vec<u8>| provider.key_provider.load_private_key(PrivateKeyDer::try_from(der).ok()?).ok();
    let key = std::iter::once(key.clone()).chain(completed).find_map(load).ok_or_else(|| {
        store_error(store, "its key is not RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")
    })?;

    let certifies_key = |der: &CertificateDer<'_>| {
        parse_x509_certificate(der)
            .is_ok_and(|(_, parsed)| Some(parsed.public_key().raw) == key.public_key().as_deref())
    };
    let mut next = certificates.iter().position(certifies_key);
    let mut chain = Vec::new();
    while let Some(certificate) = next.map(|index| certificates.remove(index)) {
        next = certificates.iter().position(|issuer| is_issuer(issuer, &certificate).unwrap_or_default());
        chain.push(certificate);
    }
    if chain.is_empty() {
        Err(store_error(store, "it holds no certificate for its key"))
    } else {
        Ok(CertifiedKey::new(chain, key))
    }
}

/// Rewrites an elliptic-curve key as SEC 1's ECPrivateKey, with the public key in `certificate`. Java leaves the public
/// key out, and ring needs it. ring refuses the result unless the two keys belong together.
fn with_public_key_of(certificate: &[u8], pkcs8: &[u8]) -> Option<Vec<u8>> {
    let encode = |tag, content: &[u8]| AnyRef::new(tag, content).ok()?.to_der().ok();
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    let key = AnyRef::from_der(PrivateKeyInfoRef::try_from(pkcs8).ok()?.private_key.as_bytes()).ok()?;
    let mut fields = SliceReader::new(key.value()).ok()?;
    let version = fields.tlv_bytes().ok()?;
    let private_key = fields.tlv_bytes().ok()?;
    let public_key = BitStringRef::from_bytes(&certificate.public_key().subject_public_key.data).ok()?.to_der().ok()?;
    let public_key = encode(Tag::ContextSpecific { constructed: true, number: TagNumber(1) }, &public_key)?;
    encode(Tag::Sequence, &[version, private_key, &public_key].concat())
}

/// Reads the certificate authorities of a trust store, or of the system if there is no store. This blocks.
pub fn authorities(store: Option<&TlsStore>) -> Result<Vec<CertificateDer<'static>>, String> {
    let trusted = certificates_or_system(store, &store.map(read).transpose()?.unwrap_or_default())?;
    Ok(trusted.into_iter().filter(|der| super::trust::may_sign(der)).collect())
}

/// Parses the certificates of a trust store from its `content`, or loads the system's if there is no store.
pub fn certificates_or_system(
    store: Option<&TlsStore>,
    content: &[u8],
) -> Result<Vec<CertificateDer<'static>>, String> {
    let Some(store) = store else { return Ok(rustls_native_certs::load_native_certs().certs) };
    let certificates = parse(store, content, None).map_err(|problem| store_error(store, problem))?.certificates;
    if certificates.is_empty() { Err(store_error(store, "it holds no certificate")) } else { Ok(certificates) }
}

/// Whether `issuer` is named as the issuer of `certificate`, which is not self-signed. `None` if either cannot be
/// parsed.
fn is_issuer(issuer: &[u8], certificate: &[u8]) -> Option<bool> {
    let (_, issuer) = parse_x509_certificate(issuer).ok()?;
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    Some(issuer.subject() == certificate.issuer() && certificate.subject() != certificate.issuer())
}

/// Parses a store in any format. `keys` is `None` if private keys are not wanted, and otherwise holds their
/// password, if any.
fn parse(store: &TlsStore, content: &[u8], keys: Option<Option<&Secret>>) -> Result<StoreContents, String> {
    let text = String::from_utf8_lossy(content);
    let is_pem = text.contains("-----BEGIN");
    match &store.source {
        _ if content.starts_with(&JKS_MAGIC) => {
            let password = store.password.as_ref();
            let key_password = keys.map(|own| own.or(password).ok_or("it needs a password")).transpose()?;
            parse_jks(content, password, key_password)
        }
        TlsStoreSource::File(path) if content.starts_with(&JCEKS_MAGIC) => {
            let [from, to] = [path.clone(), path.with_extension("p12")]
                .map(|path| path.display().to_string().replace('\'', r"'\''"));
            Err(format!(
                "it is a JCEKS store, which Floodmark cannot read. Convert it with: \
                 keytool -importkeystore -srckeystore '{from}' -destkeystore '{to}' -deststoretype PKCS12"
            ))
        }
        _ if is_pem && store.is_pem == Some(false) => Err("its type is set to PKCS12, and it is PEM".to_owned()),
        _ if is_pem => parse_pem(&text, keys.map(|password| password.or(store.password.as_ref()))),
        _ if store.is_pem == Some(true) => Err("its type is set to PEM, and it has no line with BEGIN".to_owned()),
        _ => parse_pkcs12(content, store.password.as_ref().or(keys.flatten())),
    }
}

fn parse_pkcs12(content: &[u8], password: Option<&Secret>) -> Result<StoreContents, String> {
    let archive =
        Pkcs12Archive::from_pkcs12(content, password.map_or("", Secret::expose)).map_err(|error| match error {
            p12_keystore::error::Error::MacError(_) if password.is_none() => "it needs a password".to_owned(),
            p12_keystore::error::Error::MacError(_) => "its password is wrong".to_owned(),
            error => format!("it is not PEM, JKS or PKCS#12 that can be read ({error})"),
        })?;
    Ok(StoreContents {
        keys: archive.keys.iter().map(|bag| bag.key.as_der().to_vec()).collect(),
        certificates: archive.certs.iter().map(|bag| bag.cert.as_der().to_vec().into()).collect(),
    })
}

/// Parses PEM blocks. White space is ignored, since PEM text in a properties file has its lines joined.
fn parse_pem(text: &str, keys: Option<Option<&Secret>>) -> Result<StoreContents, String> {
    use base64::Engine;
    let mut contents = StoreContents::default();
    for block in text.split("-----BEGIN ").skip(1) {
        let parts = block.split_once("-----").and_then(|(label, rest)| Some((label, rest.split_once("-----END")?.0)));
        let (label, body) = parts.ok_or("a block of it has no end")?;
        let decode = || {
            let der = base64::prelude::BASE64_STANDARD.decode(String::from_iter(body.split_whitespace()));
            der.map_err(|_| "a block of it is not base64")
        };
        match (label, keys) {
            ("CERTIFICATE", _) => contents.certificates.push(decode()?.into()),
            (_, Some(_)) if body.contains("Proc-Type") => {
                return Err("its key is encrypted in an old way; convert it with: openssl pkcs8 -topk8".to_owned());
            }
            ("ENCRYPTED PRIVATE KEY", Some(password)) => {
                contents.keys.push(decrypt(&decode()?, password)?.as_bytes().to_vec())
            }
            (_, Some(_)) if label.ends_with("PRIVATE KEY") => contents.keys.push(decode()?),
            _ => {}
        }
    }
    if contents.certificates.iter().any(|der| parse_x509_certificate(der).is_err()) {
        return Err("a certificate in it is damaged".to_owned());
    }
    Ok(contents)
}

fn decrypt(der: &[u8], password: Option<&Secret>) -> Result<SecretDocument, &'static str> {
    let password = password.ok_or("its key is encrypted, and ssl.key.password is not set")?;
    let key = EncryptedPrivateKeyInfoRef::try_from(der).ok().filter(|key| key.encryption_algorithm.pbes2().is_some());
    let key = key.ok_or("its key is not encrypted by PBES2; convert it with: openssl pkcs8 -topk8 -v2 aes256")?;
    key.decrypt(password.expose()).map_err(|_| "ssl.key.password is wrong")
}

/// Prefixes `problem` with the file or setting that the store comes from.
fn store_error(store: &TlsStore, problem: impl Display) -> String {
    match &store.source {
        TlsStoreSource::File(path) => format!("{}: {problem}", path.display()),
        TlsStoreSource::Text(setting, _) => format!("{setting}: {problem}"),
    }
}
