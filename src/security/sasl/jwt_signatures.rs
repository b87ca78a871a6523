//! Checking the signatures of JSON Web Tokens with ring.
//!
//! `jsonwebtoken` leaves cryptography to a provider. TLS needs ring anyway, whereas either of the providers that come
//! with `jsonwebtoken` would add a second cryptography library to the build.

use std::ops::RangeInclusive;

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::signature::{Error as SignatureError, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature::{self, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};

/// The sizes of RSA key that ring accepts. It would report any other size as a wrong signature.
const RSA_KEY_BITS: RangeInclusive<usize> = 2048..=8192;

static PROVIDER: CryptoProvider = CryptoProvider {
    // A node never signs a token, and never derives a key's components or thumbprint.
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    key_utils: KeyUtils::new_unimplemented(),
    verifier_factory: new_verifier,
};

/// Makes `jsonwebtoken` use ring. It must be called before a token is decoded, and may be called again.
pub fn install_provider() {
    // This fails only if the provider is installed already.
    let _ = PROVIDER.install_default();
}

/// One public key, for one signature algorithm.
struct RingVerifier {
    algorithm: Algorithm,
    key: PublicKey,
}

enum PublicKey {
    Rsa(&'static RsaParameters, RsaPublicKeyComponents<Vec<u8>>),
    Curve(UnparsedPublicKey<Vec<u8>>),
}

/// Fails unless `key` is a public key of the kind that `algorithm` needs. The algorithm is whatever the token names, so
/// accepting an HMAC here would let anybody sign a token, with the public key as the secret.
fn new_verifier(&algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    if key.family() != algorithm.family() {
        return Err(ErrorKind::InvalidKeyFormat.into());
    }
    let key = match algorithm {
        Algorithm::RS256 => rsa_key(&signature::RSA_PKCS1_2048_8192_SHA256, key),
        Algorithm::RS384 => rsa_key(&signature::RSA_PKCS1_2048_8192_SHA384, key),
        Algorithm::RS512 => rsa_key(&signature::RSA_PKCS1_2048_8192_SHA512, key),
        Algorithm::PS256 => rsa_key(&signature::RSA_PSS_2048_8192_SHA256, key),
        Algorithm::PS384 => rsa_key(&signature::RSA_PSS_2048_8192_SHA384, key),
        Algorithm::PS512 => rsa_key(&signature::RSA_PSS_2048_8192_SHA512, key),
        Algorithm::ES256 => curve_key(&signature::ECDSA_P256_SHA256_FIXED, key),
        Algorithm::ES384 => curve_key(&signature::ECDSA_P384_SHA384_FIXED, key),
        Algorithm::EdDSA => curve_key(&signature::ED25519, key),
        _ => Err(ErrorKind::InvalidAlgorithm.into()),
    }?;
    Ok(Box::new(RingVerifier { algorithm, key }))
}

fn rsa_key(parameters: &'static RsaParameters, key: &DecodingKey) -> Result<PublicKey> {
    let DecodingKeyKind::RsaModulusExponent { n, e } = key.kind() else {
        return Err(ErrorKind::InvalidKeyFormat.into());
    };
    // Some issuers put a zero byte before the modulus, which ring refuses.
    let without_leading_zeros = |number: &[u8]| Vec::from_iter(number.iter().copied().skip_while(|&byte| byte == 0));
    let modulus = without_leading_zeros(n);
    let bits = modulus.len() * 8;
    if !RSA_KEY_BITS.contains(&bits) {
        let (min, max) = RSA_KEY_BITS.into_inner();
        return Err(ErrorKind::InvalidRsaKey(format!("has {bits} bits, and must have {min} to {max}")).into());
    }
    Ok(PublicKey::Rsa(parameters, RsaPublicKeyComponents { n: modulus, e: without_leading_zeros(e) }))
}

fn curve_key(algorithm: &'static dyn VerificationAlgorithm, key: &DecodingKey) -> Result<PublicKey> {
    Ok(PublicKey::Curve(UnparsedPublicKey::new(algorithm, key.try_get_as_bytes()?.to_vec())))
}

impl Verifier<Vec<u8>> for RingVerifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), SignatureError> {
        let verified = match &self.key {
            PublicKey::Rsa(parameters, key) => key.verify(parameters, message, signature),
            PublicKey::Curve(key) => key.verify(message, signature),
        };
        verified.map_err(|_| SignatureError::new())
    }
}

impl JwtVerifier for RingVerifier {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::jwk::Jwk;
    use serde::Deserialize;

    use super::*;

    /// A message that OpenSSL has signed, and the public key as a JWK.
    #[derive(Deserialize)]
    struct Sample {
        algorithm: Algorithm,
        key: Jwk,
        message: String,
        signature: String,
    }

    fn samples() -> Vec<Sample> {
        serde_json::from_str(include_str!("jwt_samples.json")).unwrap()
    }

    fn is_accepted(sample: &Sample, algorithm: Algorithm, message: &str) -> bool {
        install_provider();
        let key = DecodingKey::from_jwk(&sample.key).unwrap();
        jsonwebtoken::crypto::verify(&sample.signature, message.as_bytes(), &key, algorithm).unwrap_or(false)
    }

    #[test]
    fn a_signature_fits_only_its_own_message_and_algorithm() {
        let samples = samples();
        assert_eq!(samples.len(), 9);
        for sample in &samples {
            assert!(!is_accepted(sample, sample.algorithm, "another message"), "{:?}", sample.algorithm);
            for algorithm in samples.iter().map(|other| other.algorithm) {
                let is_own = algorithm == sample.algorithm;
                assert_eq!(
                    is_accepted(sample, algorithm, &sample.message),
                    is_own,
                    "{:?} as {algorithm:?}",
                    sample.algorithm
                );
            }
        }
    }

    #[test]
    fn a_short_rsa_key_is_refused_with_its_size() {
        let key = DecodingKey::from_rsa_raw_components(&[0xff; 128], &[1, 0, 1]);
        let error = new_verifier(&Algorithm::RS256, &key).err().unwrap();
        assert!(error.to_string().contains("has 1024 bits, and must have 2048 to 8192"), "{error}");
    }

    #[test]
    fn no_key_is_used_as_an_hmac_secret() {
        let public_keys = samples().into_iter().map(|sample| DecodingKey::from_jwk(&sample.key).unwrap());
        for key in public_keys.chain([DecodingKey::from_secret(b"secret").unwrap()]) {
            assert!(new_verifier(&Algorithm::HS256, &key).is_err());
        }
    }
}
