//! Verifying the chains of certificates that Java accepts and webpki refuses: those that begin with a certificate of
//! X.509 version 1, or with one that is marked as a certificate authority.

use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::prelude::{ASN1Time, ParsedExtension, X509Certificate, X509Version};

/// The most intermediates in a chain, as in webpki.
const MAX_INTERMEDIATES: usize = 6;

/// Which end of a connection a certificate is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Server,
    Client,
}

pub fn is_unusual(leaf: &X509Certificate<'_>) -> bool {
    leaf.version() == X509Version::V1 || leaf.is_ca()
}

/// Whether `leaf` was signed by one of `authorities`, directly or through `intermediates`.
pub fn is_trusted<'a>(
    leaf: &'a X509Certificate<'a>,
    intermediates: &'a [X509Certificate<'a>],
    authorities: &[X509Certificate<'_>],
    now: ASN1Time,
    purpose: Purpose,
) -> bool {
    let mut certificate = leaf;
    for intermediates_below in 0..=MAX_INTERMEDIATES {
        if !is_usable(certificate, now, purpose) {
            return false;
        }
        if authorities.iter().any(|authority| has_signed(authority, certificate)) {
            return true;
        }
        let is_issuer =
            |issuer: &&X509Certificate<'_>| may_issue(issuer, intermediates_below) && has_signed(issuer, certificate);
        match intermediates.iter().take(2 * MAX_INTERMEDIATES).find(is_issuer) {
            Some(issuer) => certificate = issuer,
            None => return false,
        }
    }
    false
}

/// Whether the certificate is valid now and for this purpose, and demands nothing that is not checked here.
fn is_usable(certificate: &X509Certificate<'_>, now: ASN1Time, purpose: Purpose) -> bool {
    let is_met = |extension: &x509_parser::prelude::X509Extension<'_>| match (extension.parsed_extension(), purpose) {
        (ParsedExtension::ExtendedKeyUsage(usage), Purpose::Server) => usage.any || usage.server_auth,
        (ParsedExtension::ExtendedKeyUsage(usage), Purpose::Client) => usage.any || usage.client_auth,
        (ParsedExtension::ParseError { .. }, _) => false,
        (
            ParsedExtension::BasicConstraints(_)
            | ParsedExtension::KeyUsage(_)
            | ParsedExtension::SubjectAlternativeName(_),
            _,
        ) => true,
        _ => !extension.critical,
    };
    certificate.validity().is_valid_at(now) && certificate.extensions().iter().all(is_met)
}

/// Whether an intermediate may sign certificates, with this many other intermediates between it and the leaf.
fn may_issue(issuer: &X509Certificate<'_>, intermediates_below: usize) -> bool {
    let Ok(Some(constraints)) = issuer.basic_constraints() else { return false };
    let is_within_length = constraints.value.path_len_constraint.is_none_or(|max| intermediates_below <= max as usize);
    let may_sign = issuer.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
    constraints.value.ca && is_within_length && may_sign
}

fn has_signed(issuer: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    let is_weak = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&certificate.signature_algorithm.algorithm);
    // Only webpki can check name constraints, so an issuer that has any is refused.
    let is_constrained = !matches!(issuer.name_constraints(), Ok(None));
    !is_weak
        && !is_constrained
        && issuer.subject() == certificate.issuer()
        && certificate.verify_signature(Some(issuer.public_key())).is_ok()
}
