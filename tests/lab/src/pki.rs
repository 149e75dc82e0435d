//! Certificate authorities for tests, and the server and client certificates that they issue.

use std::sync::Arc;
use std::time::SystemTime;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub pem: String,
}

/// A certificate and its key, in PEM.
#[derive(Clone)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = subject(&format!("lab CA {}", fastrand::u64(..)));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { pem: issuer.pem(), issuer }
    }

    /// Issues a server certificate for `localhost` and 127.0.0.1.
    pub fn server(&self) -> Issued {
        self.server_named(&["localhost", "127.0.0.1"])
    }

    pub fn server_named(&self, names: &[&str]) -> Issued {
        let names: Vec<String> = names.iter().map(|name| (*name).into()).collect();
        self.issue(&CertificateParams::new(names).unwrap())
    }

    pub fn client(&self, user: &str, group: &str) -> Issued {
        self.client_until(user, group, 2100)
    }

    /// Issues a client certificate that expires at the start of `year`.
    pub fn client_until(&self, user: &str, group: &str, year: i32) -> Issued {
        self.client_expiring(user, group, rcgen::date_time_ymd(year, 1, 1).into())
    }

    pub fn client_expiring(&self, user: &str, group: &str, at: SystemTime) -> Issued {
        let mut params = subject(user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        params.not_after = at.into();
        params.use_authority_key_identifier_extension = true;
        self.issue(&params)
    }

    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    fn issue(&self, params: &CertificateParams) -> Issued {
        let key = KeyPair::generate().unwrap();
        Issued {
            certificate: params.signed_by(&key, &self.issuer).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

impl Default for Authority {
    fn default() -> Self {
        Self::new()
    }
}

impl Issued {
    pub fn der(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap()
    }

    /// Returns a TLS acceptor that presents this certificate and offers the protocols in `alpn`.
    pub fn acceptor(&self, alpn: &[&str]) -> TlsAcceptor {
        let builder = ServerConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config =
            builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(self.certified())));
        config.alpn_protocols = alpn.iter().map(|protocol| (*protocol).into()).collect();
        Arc::new(config).into()
    }

    pub(crate) fn certified(&self) -> Arc<CertifiedKey> {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        let key = provider().key_provider.load_private_key(key).unwrap();
        Arc::new(CertifiedKey::new(vec![self.der()], key))
    }
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub(crate) fn roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    roots
}

fn subject(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
