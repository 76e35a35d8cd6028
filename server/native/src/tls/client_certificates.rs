//! Checks clients' certificates. Besides all that webpki takes, it takes two kinds that OpenSSL's
//! commands make by default and that gRPC's own servers accept:
//!
//! - one of X.509 version 1, if a certificate in the file of CAs has signed it directly;
//! - a self-signed one that is itself in that file, although it calls itself a CA.

use std::error::Error as AnyError;
use std::sync::Arc;

use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme, crypto,
};
use x509_cert::der::{Decode, Encode, EncodeValue};
use x509_cert::ext::pkix::NameConstraints;
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

#[derive(Debug)]
pub struct Verifier {
    webpki: Arc<dyn ClientCertVerifier>,
    listed: Vec<Certificate>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(pem: &[u8], provider: &Arc<CryptoProvider>) -> Result<Self, Box<dyn AnyError>> {
        let (mut roots, mut listed) = (RootCertStore::empty(), Vec::new());
        for certificate in CertificateDer::pem_slice_iter(pem) {
            let certificate = certificate?;
            listed.extend(Certificate::from_der(&certificate));
            roots.add(certificate)?;
        }
        let webpki = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let algorithms = provider.signature_verification_algorithms;
        Ok(Self { webpki: webpki.build()?, listed, algorithms })
    }

    fn is_listed_itself(&self, certificate: &Certificate) -> bool {
        let own = &certificate.tbs_certificate;
        own.subject == own.issuer && self.listed.contains(certificate)
    }

    fn has_listed_issuer(&self, certificate: &Certificate, now: UnixTime) -> bool {
        let own = &certificate.tbs_certificate;
        let (Ok(message), Some(signature)) = (own.to_der(), certificate.signature.as_bytes())
        else {
            return false;
        };
        let named = value_of(&own.signature);
        let fitting =
            || self.algorithms.all.iter().filter(|each| *each.signature_alg_id() == named);
        self.listed.iter().any(|issuer| {
            issuer.tbs_certificate.subject == own.issuer
                && may_issue_anything(issuer)
                && check_dates(issuer, now).is_ok()
                && has_signed(issuer, fitting(), &message, signature)
        })
    }
}

impl ClientCertVerifier for Verifier {
    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.webpki.verify_client_cert(end_entity, intermediates, now).or_else(|refusal| {
            let Ok(certificate) = Certificate::from_der(end_entity) else { return Err(refusal) };
            if !self.is_listed_itself(&certificate) {
                if !is_version_1(&certificate) {
                    return Err(refusal);
                }
                if !self.has_listed_issuer(&certificate, now) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            check_dates(&certificate, now)?;
            Ok(ClientCertVerified::assertion())
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(certificate) = Certificate::from_der(cert).ok().filter(is_version_1) else {
            return self.webpki.verify_tls12_signature(message, cert, signed);
        };
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
        has_signed(&certificate, algorithms, message, signed.signature())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(certificate) = Certificate::from_der(cert).ok().filter(is_version_1) else {
            return self.webpki.verify_tls13_signature(message, cert, signed);
        };
        let key = certificate.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

fn is_version_1(certificate: &Certificate) -> bool {
    let own = &certificate.tbs_certificate;
    own.version == Version::V1 && own.extensions.is_none()
}

/// A certificate of version 1 has no names that a CA's constraints could be checked against.
fn may_issue_anything(issuer: &Certificate) -> bool {
    matches!(issuer.tbs_certificate.get::<NameConstraints>(), Ok(None))
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

fn has_signed<'a>(
    signer: &Certificate,
    mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let info = &signer.tbs_certificate.subject_public_key_info;
    let (kind, key) = (value_of(&info.algorithm), info.subject_public_key.raw_bytes());
    algorithms.any(|each| {
        *each.public_key_alg_id() == kind && each.verify_signature(key, message, signature).is_ok()
    })
}

/// As rustls names an algorithm: in DER, without the tag and the length.
fn value_of(algorithm: &AlgorithmIdentifierOwned) -> Vec<u8> {
    let mut value = Vec::new();
    algorithm.encode_value(&mut value).map(|()| value).unwrap_or_default()
}
