//! Callers' client certificates.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, Error as TlsError};
use x509_parser::x509::AttributeTypeAndValue;

use super::material::{self, Error};
use crate::model::Identity;

/// The CAs of `tls.clientCAFile`.
pub struct CallerRoots(Arc<dyn ClientCertVerifier>);

impl CallerRoots {
    pub fn parse(pem: &[u8]) -> Result<Self, Error> {
        let roots = material::roots(&material::certificates(pem))?;
        WebPkiClientVerifier::builder_with_provider(roots.into(), super::provider())
            .build()
            .map(Self)
            .map_err(|_| Error::Authority)
    }

    /// The subject of a trusted chain, and when the first of its certificates expires.
    pub fn identify(
        &self,
        chain: &[CertificateDer<'_>],
    ) -> Result<(Identity, Timestamp), TlsError> {
        let (leaf, issuers) = chain.split_first().ok_or(TlsError::NoCertificatesPresented)?;
        self.0.verify_client_cert(leaf, issuers, UnixTime::now())?;
        let leaf = material::x509(leaf).ok_or(CertificateError::BadEncoding)?;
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
}
