//! Deciding which certificates are trusted.
//!
//! webpki verifies every chain that it can. Java also accepts three things that webpki does not, and Kafka's users rely
//! on each, so they are added here: a certificate that is itself in the trust store, the chains of `unusual_chains.rs`,
//! and a host name given only as the common name.

use floodmark_config::{ClientAuth, TlsConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity};
use x509_parser::prelude::{ASN1Time, GeneralName, X509Certificate, X509Version};

use super::unusual_chains::{self, Purpose};

/// Verifies the certificates of both servers and clients against one trust store.
#[derive(Debug)]
pub struct CertificateVerifier {
    /// Every certificate in the trust store.
    certificates: Vec<CertificateDer<'static>>,
    /// The trusted certificates that may sign other certificates.
    authorities: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
    requires_certificate: bool,
    verifies_host: bool,
}

/// A leaf certificate, and the intermediates that were presented with it.
type Chain<'a> = (&'a CertificateDer<'a>, &'a [CertificateDer<'a>]);

impl CertificateVerifier {
    pub fn new(
        config: &TlsConfig,
        certificates: Vec<CertificateDer<'static>>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Self {
        let authorities = Vec::from_iter(certificates.iter().filter(|der| may_sign(der)).cloned());
        let anchors = authorities.iter().filter_map(|der| Some(webpki::anchor_from_trusted_cert(der).ok()?.to_owned()));
        Self {
            anchors: anchors.collect(),
            authorities,
            certificates,
            algorithms,
            requires_certificate: config.client_auth == ClientAuth::Required,
            verifies_host: config.verifies_host,
        }
    }

    pub fn verify(&self, (der, intermediates): Chain<'_>, now: UnixTime, purpose: Purpose) -> Result<(), Error> {
        let leaf = parse(der)?;
        let time = ASN1Time::from_timestamp(now.as_secs() as i64).map_err(|_| Error::FailedToGetCurrentTime)?;
        if !leaf.validity().is_valid_at(time) {
            let is_early = time < leaf.validity().not_before;
            return Err(if is_early { CertificateError::NotValidYet } else { CertificateError::Expired }.into());
        }
        if self.certificates.contains(der) {
            return Ok(());
        }
        if unusual_chains::is_unusual(&leaf) {
            let [intermediates, authorities] = [intermediates, &self.authorities]
                .map(|certificates| Vec::from_iter(certificates.iter().filter_map(|der| parse(der).ok())));
            let is_trusted = unusual_chains::is_trusted(&leaf, &intermediates, &authorities, time, purpose);
            return if is_trusted { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) };
        }
        let usage = match purpose {
            Purpose::Server => KeyUsage::server_auth(),
            Purpose::Client => KeyUsage::client_auth(),
        };
        let leaf = EndEntityCert::try_from(der).map_err(to_rustls_error)?;
        let verified = leaf.verify_for_usage(self.algorithms.all, &self.anchors, intermediates, now, usage, None, None);
        verified.map(drop).map_err(to_rustls_error)
    }

    fn verify_tls12(
        &self,
        message: &[u8],
        der: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(der)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(to_rustls_error)?;
        let for_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = for_scheme.flat_map(|(_, algorithms)| *algorithms);
        let is_valid =
            algorithms.any(|&algorithm| key.verify_signature(algorithm, message, signed.signature()).is_ok());
        if is_valid { Ok(HandshakeSignatureValid::assertion()) } else { Err(CertificateError::BadSignature.into()) }
    }

    fn verify_tls13(
        &self,
        message: &[u8],
        der: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &public_key(der)?, signed, &self.algorithms)
    }
}

/// Defines the methods that the server and client verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.verify_tls12(message, certificate, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.verify_tls13(message, certificate, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify((leaf, intermediates), now, Purpose::Server)?;
        let names_host =
            EndEntityCert::try_from(leaf).is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok());
        if self.verifies_host && !names_host && !has_common_name(&parse(leaf)?, name) {
            return Err(Error::General(format!("its certificate is not for {}", name.to_str())));
        }
        Ok(ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for CertificateVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify((leaf, intermediates), now, Purpose::Client).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

/// Whether a trusted certificate may sign others. A client whose own certificate is in the trust store must not be able
/// to sign one with another user's name. X.509 version 1 has no CA flag, so there any self-signed certificate counts.
pub fn may_sign(der: &[u8]) -> bool {
    parse(der).is_ok_and(|certificate| {
        certificate.is_ca() || certificate.version() == X509Version::V1 && certificate.subject() == certificate.issuer()
    })
}

/// Whether the certificate's common name matches the server's host name. This applies only to a DNS name, and only if
/// the certificate has no DNS names among its subject alternative names.
fn has_common_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> bool {
    let ServerName::DnsName(host) = name else { return false };
    let Ok(listed) = leaf.subject_alternative_name() else { return false };
    let lists_hosts =
        listed.iter().flat_map(|names| &names.value.general_names).any(|name| matches!(name, GeneralName::DNSName(_)));
    let domain = host.as_ref().split_once('.').map(|(_, domain)| format!("*.{domain}"));
    let matches_host = |common: &str| {
        [Some(host.as_ref()), domain.as_deref()]
            .iter()
            .flatten()
            .any(|candidate| candidate.eq_ignore_ascii_case(common))
    };
    !lists_hosts
        && leaf.subject().iter_common_name().last().is_some_and(|common| common.as_str().is_ok_and(matches_host))
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    Ok(x509_parser::parse_x509_certificate(der).map_err(|_| CertificateError::BadEncoding)?.1)
}

fn public_key(der: &[u8]) -> Result<SubjectPublicKeyInfoDer<'_>, Error> {
    Ok(parse(der)?.tbs_certificate.subject_pki.raw.into())
}

fn to_rustls_error(error: webpki::Error) -> Error {
    match error {
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer.into(),
        other => CertificateError::Other(rustls::OtherError(std::sync::Arc::new(other))).into(),
    }
}
