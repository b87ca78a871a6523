//! Which certificates are trusted.
//!
//! webpki judges every chain that it can. Java also takes three things that it does not, and Kafka's users rely on each:
//! a certificate that is itself in the trust store, one of X.509 version 1, and a host name given as the common name.

use floodmark_config::{ClientAuth, TlsConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity};
use x509_parser::prelude::{ASN1Time, GeneralName, X509Certificate, X509Version};

#[derive(Debug)]
pub struct CertificateVerifier {
    certificates: Vec<CertificateDer<'static>>,
    /// Those of them that may sign others.
    authorities: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
    requires_certificate: bool,
    verifies_host: bool,
}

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

    fn verify(&self, (der, intermediates): Chain<'_>, now: UnixTime, usage: KeyUsage) -> Result<(), Error> {
        let (leaf, time) =
            (parse(der)?, ASN1Time::from_timestamp(now.as_secs() as i64).map_err(|_| Error::FailedToGetCurrentTime)?);
        if !leaf.validity().is_valid_at(time) {
            let is_early = time < leaf.validity().not_before;
            return Err(if is_early { CertificateError::NotValidYet } else { CertificateError::Expired }.into());
        }
        let is_trusted = match leaf.version() {
            _ if self.certificates.contains(der) => true,
            X509Version::V1 => {
                self.authorities.iter().filter_map(|der| parse(der).ok()).any(|issuer| has_signed(&issuer, &leaf))
            }
            _ => {
                let leaf = EndEntityCert::try_from(der).map_err(to_rustls_error)?;
                let path =
                    leaf.verify_for_usage(self.algorithms.all, &self.anchors, intermediates, now, usage, None, None);
                path.map(|_| true).map_err(to_rustls_error)?
            }
        };
        if is_trusted { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }

    fn verify_tls12(
        &self,
        message: &[u8],
        der: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(der)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(to_rustls_error)?;
        let candidates = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        match candidates
            .flat_map(|(_, all)| *all)
            .any(|&each| key.verify_signature(each, message, signed.signature()).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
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

/// The same in both directions.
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
        self.verify((leaf, intermediates), now, KeyUsage::server_auth())?;
        let is_named =
            EndEntityCert::try_from(leaf).is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok());
        if self.verifies_host && !is_named && !has_common_name(&parse(leaf)?, name) {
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
        self.verify((leaf, intermediates), now, KeyUsage::client_auth()).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

/// A client whose own certificate is trusted must not be able to sign one with another's name. Version 1 has no mark for
/// an authority, so there it is any that has signed itself.
pub fn may_sign(der: &[u8]) -> bool {
    parse(der).is_ok_and(|it| it.is_ca() || it.version() == X509Version::V1 && it.subject() == it.issuer())
}

fn has_signed(issuer: &X509Certificate<'_>, leaf: &X509Certificate<'_>) -> bool {
    use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
    let is_weak = [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&leaf.signature_algorithm.algorithm);
    // Constraints on names are webpki's to check, and it cannot.
    let is_constrained = !matches!(issuer.name_constraints(), Ok(None));
    !is_weak
        && !is_constrained
        && issuer.subject() == leaf.issuer()
        && leaf.verify_signature(Some(issuer.public_key())).is_ok()
}

/// It counts only for a host name, and only in a certificate that lists none.
fn has_common_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> bool {
    let ServerName::DnsName(host) = name else { return false };
    let Ok(listed) = leaf.subject_alternative_name() else { return false };
    let lists_hosts =
        listed.iter().flat_map(|names| &names.value.general_names).any(|name| matches!(name, GeneralName::DNSName(_)));
    let domain = host.as_ref().split_once('.').map(|(_, domain)| format!("*.{domain}"));
    let fits = |common: &str| {
        [Some(host.as_ref()), domain.as_deref()].iter().flatten().any(|each| each.eq_ignore_ascii_case(common))
    };
    !lists_hosts && leaf.subject().iter_common_name().last().is_some_and(|common| common.as_str().is_ok_and(fits))
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    Ok(x509_parser::parse_x509_certificate(der).map_err(|_| CertificateError::BadEncoding)?.1)
}

fn public_key(der: &[u8]) -> Result<SubjectPublicKeyInfoDer<'_>, Error> {
    Ok(parse(der)?.tbs_certificate.subject_pki.raw.into())
}

fn to_rustls_error(error: webpki::Error) -> Error {
    match error {
        webpki::Error::UnknownIssuer | webpki::Error::CaUsedAsEndEntity => CertificateError::UnknownIssuer.into(),
        other => CertificateError::Other(rustls::OtherError(std::sync::Arc::new(other))).into(),
    }
}
