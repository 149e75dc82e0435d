//! Callers' client certificates.

use jiff::Timestamp;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::x509::AttributeTypeAndValue;

use super::material::{self, Error};
use super::rejection::Rejection;
use crate::model::Identity;

/// The CAs of `tls.clientCAFile`.
pub struct CallerRoots {
    certificates: Vec<CertificateDer<'static>>,
    anchors: RootCertStore,
}

impl CallerRoots {
    pub fn parse(pem: &[u8]) -> Result<Self, Error> {
        let certificates = material::certificates(pem);
        Ok(Self { anchors: material::roots(&certificates)?, certificates })
    }

    /// The subject of a trusted chain, and when the first of its certificates expires.
    pub fn identify(
        &self,
        chain: &[CertificateDer<'_>],
    ) -> Result<(Identity, Timestamp), Rejection> {
        let (leaf, issuers) = chain.split_first().ok_or(Rejection::UnknownCaller)?;
        self.verify(leaf, issuers).map_err(|error| {
            match Rejection::of_chain(&error, &Vec::from_iter(chain), &self.certificates) {
                Rejection::UnknownIssuer => Rejection::UnknownCaller,
                other => other,
            }
        })?;
        let leaf = material::x509(leaf).ok_or(Rejection::Encoding)?;
        let text = |value: &AttributeTypeAndValue<'_>| value.as_str().ok().map(String::from);
        let subject = leaf.subject();
        let identity = Identity {
            user: subject.iter_common_name().last().and_then(text).unwrap_or_default(),
            groups: subject.iter_organization().filter_map(text).collect(),
            ..Identity::default()
        };
        let ends = chain.iter().filter_map(|der| material::not_after(&material::x509(der)?));
        Ok((identity, ends.min().unwrap_or(Timestamp::MAX)))
    }

    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
    ) -> Result<(), webpki::Error> {
        let algorithms = super::provider().signature_verification_algorithms.all;
        let purpose = KeyUsage::client_auth();
        EndEntityCert::try_from(leaf)?
            .verify_for_usage(
                algorithms,
                &self.anchors.roots,
                issuers,
                UnixTime::now(),
                purpose,
                None,
                None,
            )
            .map(drop)
    }
}
