//! Callers' client certificates.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::KeyUsage;
use x509_parser::x509::AttributeTypeAndValue;

use super::material::{self, Error};
use super::rejection::Rejection;
use super::verifier::Roots;
use crate::model::Identity;

/// The CAs of `tls.clientCAFile`.
pub struct CallerRoots(Arc<Roots>);

impl CallerRoots {
    pub fn parse(pem: &[u8]) -> Result<Self, Error> {
        Roots::new(material::certificates(pem), false).map(Self)
    }

    /// The subject of a trusted chain, and when the first of its certificates expires.
    pub fn identify(
        &self,
        chain: &[CertificateDer<'_>],
    ) -> Result<(Identity, Timestamp), Rejection> {
        let (leaf, issuers) = chain.split_first().ok_or(Rejection::UnknownCaller)?;
        let path = self.0.find_path(leaf, issuers, UnixTime::now(), KeyUsage::client_auth(), None);
        path.map_err(|error| {
            match Rejection::of_chain(&error, &Vec::from_iter(chain), &self.0.certificates) {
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
}
