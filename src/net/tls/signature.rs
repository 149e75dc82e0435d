//! The signature with which a peer shows that it holds its certificate's key.
//!
//! Only the key is read. rustls's own functions also apply the web's rules to the certificate, even
//! where nothing is to be verified.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use rustls::{DigitallySignedStruct, Error, PeerMisbehaved};
use webpki::RawPublicKeyEntity;

use super::material::x509;
use super::rejection::Rejection;

pub fn verify_tls12(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let schemes = super::provider().signature_verification_algorithms.mapping;
    let scheme = schemes.iter().find(|(scheme, _)| *scheme == signed.scheme);
    let (_, algorithms) = scheme.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let key = public_key(certificate)?;
    let key = RawPublicKeyEntity::try_from(&key).map_err(|_| Rejection::Encoding)?;
    // In TLS 1.2 a scheme does not name its curve, so it stands for several algorithms.
    if algorithms.iter().any(|one| key.verify_signature(*one, message, signed.signature()).is_ok())
    {
        return Ok(HandshakeSignatureValid::assertion());
    }
    Err(rejection(certificate).into())
}

pub fn verify_tls13(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = super::provider().signature_verification_algorithms;
    let key = public_key(certificate)?;
    verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms).map_err(|error| {
        match error {
            Error::InvalidCertificate(_) => rejection(certificate).into(),
            other => other,
        }
    })
}

/// The key as webpki reads it, since that is the one whose chain was verified. Only a certificate
/// that webpki cannot read at all is left to the other parser.
fn public_key(der: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, Rejection> {
    match webpki::anchor_from_trusted_cert(der) {
        Ok(parsed) => Ok(webpki::spki_for_anchor(&parsed)),
        Err(_) => Ok(x509(der).ok_or(Rejection::Encoding)?.public_key().raw.to_vec().into()),
    }
}

fn rejection(der: &CertificateDer<'_>) -> Rejection {
    x509(der).as_ref().and_then(Rejection::of_key).unwrap_or(Rejection::NotItsKey)
}
