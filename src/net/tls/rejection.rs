//! Why a certificate is refused, with the remedy.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, OtherError};
use x509_parser::oid_registry::*;
use x509_parser::prelude::X509Certificate;
use x509_parser::public_key::PublicKey;

use super::flaws::{self, Flaw};
use super::material::x509;
use crate::util::text::excerpt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error(
        "the given CA did not issue the server's certificate, so update the CA, or have the \
         server send its intermediate certificates"
    )]
    UnknownIssuer,
    #[error(
        "no CA is given, and none that this system trusts issued the server's certificate; add the \
         server's CA to the kubeconfig as certificate-authority, to a Secret of plain keys as ca.crt, \
         or to the system's roots"
    )]
    NoAuthority,
    #[error("no CA of tls.clientCAFile issued it")]
    UnknownCaller,
    #[error(
        "the certificate is for {names}, and not for {wanted}; set tls-server-name to a name that \
         the certificate has"
    )]
    Name { wanted: String, names: String },
    #[error(
        "the certificate has no subjectAltName, and a common name does not count; reissue it with \
         the server's names"
    )]
    NoNames,
    #[error("a certificate of the chain expired at {0}; renew it")]
    Expired(Timestamp),
    #[error("a certificate of the chain is not valid before {0}; check the clocks")]
    NotValidYet(Timestamp),
    #[error("the certificate is marked CA:TRUE; reissue it with basicConstraints=CA:FALSE")]
    CaAsLeaf,
    #[error("a certificate that issued another is not marked CA:TRUE; reissue it as a CA")]
    LeafAsCa,
    #[error(
        "a certificate of the chain marks the extension {0} as critical, and fleetgate cannot enforce \
         it; reissue it with that extension not critical"
    )]
    CriticalExtension(String),
    #[error(
        "the extendedKeyUsage of a certificate of the chain lacks {0}; reissue it with that purpose"
    )]
    Purpose(&'static str),
    #[error("a certificate of the chain is older than X.509 v3; reissue it with extensions")]
    Version,
    #[error(
        "the certificate has a name that its CA's nameConstraints forbid, or that fleetgate cannot \
         compare with them; reissue it with only DNS names and addresses that they permit"
    )]
    NameConstraints,
    #[error("the chain is longer than a CA's pathlen allows; reissue it from a CA that may")]
    PathLength,
    #[error("the chain has over six intermediates, or too many ways to build it; shorten it")]
    TooComplex,
    #[error(
        "a certificate of the chain has an RSA key of {0} bits, and fleetgate takes 2048 to 8192; \
         reissue it with a new key"
    )]
    KeySize(usize),
    #[error(
        "a certificate of the chain has a key that is not RSA, Ed25519, or ECDSA on P-256, P-384 or \
         P-521; reissue it with a new key"
    )]
    KeyKind,
    #[error("a certificate of the chain is signed with {0}; reissue it with SHA-256")]
    WeakHash(&'static str),
    #[error(
        "a certificate of the chain is signed with an algorithm that fleetgate lacks; reissue it \
         with SHA-256, and for RSA-PSS with a salt as long as the hash"
    )]
    Algorithm,
    #[error(
        "the peer did not sign the handshake with its certificate's key; check that they are a pair"
    )]
    NotItsKey,
    #[error("a certificate of the chain is malformed, or encoded in an unusual way; reissue it")]
    Encoding,
    #[error("{0}; reissue that certificate")]
    Flawed(Flaw),
}

impl Rejection {
    /// `chain` is what the peer sent, and `roots` what it was checked against.
    pub(super) fn of_chain(
        error: &webpki::Error,
        chain: &[&CertificateDer<'_>],
        roots: &[CertificateDer<'_>],
    ) -> Self {
        use webpki::Error::*;
        let chain = Vec::from_iter(chain.iter().filter_map(|der| x509(der)));
        // webpki reports a key that it will not use as a wrong signature.
        let weakness = || {
            let roots = roots.iter().filter_map(|der| x509(der));
            let roots = Vec::from_iter(
                roots.filter(|root| chain.iter().any(|c| c.issuer() == root.subject())),
            );
            let issued =
                chain.iter().filter(|certificate| certificate.issuer() != certificate.subject());
            let mut keys = chain.iter().chain(&roots).filter_map(Self::of_key);
            issued.filter_map(weak_hash).next().or_else(|| keys.next())
        };
        match error {
            UnknownIssuer => Self::UnknownIssuer,
            InvalidSignatureForPublicKey => weakness().unwrap_or(Self::UnknownIssuer),
            UnsupportedSignatureAlgorithmContext(_)
            | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                weakness().unwrap_or(Self::Algorithm)
            }
            CertExpired { not_after, .. } => Self::Expired(timestamp(*not_after)),
            CertNotValidYet { not_before, .. } => Self::NotValidYet(timestamp(*not_before)),
            CaUsedAsEndEntity => Self::CaAsLeaf,
            EndEntityUsedAsCa => Self::LeafAsCa,
            UnsupportedCriticalExtension => {
                let oid = chain.iter().flat_map(flaws::unusual_critical_extensions).next();
                let name =
                    |oid| flaws::policy_name(oid).map_or_else(|| oid.to_id_string(), String::from);
                Self::CriticalExtension(excerpt(&oid.map(name).unwrap_or_default(), 80))
            }
            RequiredEkuNotFoundContext(context)
                if context.required == webpki::KeyUsage::client_auth() =>
            {
                Self::Purpose("clientAuth")
            }
            RequiredEkuNotFoundContext(_) => Self::Purpose("serverAuth"),
            EmptyEkuExtension => Self::Purpose("any purpose"),
            UnsupportedCertVersion => Self::Version,
            NameConstraintViolation
            | MalformedNameConstraint
            | InvalidNetworkMaskConstraint
            | MalformedDnsIdentifier
            | UnsupportedNameType => Self::NameConstraints,
            PathLenConstraintViolated => Self::PathLength,
            MaximumPathDepthExceeded
            | MaximumPathBuildCallsExceeded
            | MaximumSignatureChecksExceeded
            | MaximumNameConstraintComparisonsExceeded => Self::TooComplex,
            // The others are about encoding, or about revocation lists, which are not given.
            _ => Self::Encoding,
        }
    }

    /// Why no signature by this certificate's key can be checked.
    pub(super) fn of_key(certificate: &X509Certificate<'_>) -> Option<Self> {
        let info = certificate.public_key();
        match info.parsed() {
            Ok(PublicKey::RSA(key)) if info.algorithm.algorithm == OID_PKCS1_RSAENCRYPTION => {
                let digits = key.modulus.iter().skip_while(|byte| **byte == 0);
                let unused = digits.clone().next().map_or(0, |byte| byte.leading_zeros() as usize);
                let bits = 8 * digits.count() - unused;
                (!(2048..=8192).contains(&bits)).then_some(Self::KeySize(bits))
            }
            Ok(PublicKey::EC(_)) => {
                let curve = info.algorithm.parameters().and_then(|curve| curve.as_oid().ok());
                let known = [OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521];
                (!curve.is_some_and(|curve| known.contains(&curve))).then_some(Self::KeyKind)
            }
            _ => (info.algorithm.algorithm != OID_SIG_ED25519).then_some(Self::KeyKind),
        }
    }
}

fn weak_hash(certificate: &X509Certificate<'_>) -> Option<Rejection> {
    let hash = match certificate.signature_algorithm.algorithm.to_id_string().as_str() {
        // With RSA under two names, with ECDSA, and with DSA.
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" | "1.2.840.10040.4.3" => {
            "SHA-1"
        }
        "1.2.840.113549.1.1.4" => "MD5",
        _ => return None,
    };
    Some(Rejection::WeakHash(hash))
}

pub(super) fn timestamp(time: UnixTime) -> Timestamp {
    let seconds = time.as_secs().try_into().unwrap_or(i64::MAX);
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}

impl From<Rejection> for rustls::Error {
    fn from(rejection: Rejection) -> Self {
        CertificateError::Other(OtherError(Arc::new(rejection))).into()
    }
}
