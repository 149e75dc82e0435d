//! TLS towards managed clusters.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, RootCertStore};

use super::material::{self, Error, KeyPair};

/// Which server certificates to accept.
#[derive(Clone, Copy, Hash)]
pub enum Trust<'a> {
    /// Those issued by, or equal to, a certificate in this PEM bundle.
    Bundle(&'a [u8]),
    System,
    Anything,
}

pub fn client_config(trust: Trust<'_>, own: Option<&KeyPair>) -> Result<Arc<ClientConfig>, Error> {
    let builder = ClientConfig::builder_with_provider(super::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Setup(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trust)?));
    let mut config = match own {
        Some(pair) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.certified.clone()))),
        None => builder.with_no_client_auth(),
    };
    // Connections are long-lived, so a session cache for each cluster would cost more than it
    // saves.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub fn presenting(config: &ClientConfig, own: &KeyPair) -> Arc<ClientConfig> {
    let mut config = config.clone();
    config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(own.certified.clone()));
    Arc::new(config)
}

#[derive(Debug)]
enum Verifier {
    Roots {
        roots: Arc<RootCertStore>,
        /// The bundle's own certificates, accepted as they are, since people give a server's
        /// certificate as its CA.
        pinned: Vec<CertificateDer<'static>>,
    },
    Anything,
}

impl Verifier {
    fn new(trust: Trust<'_>) -> Result<Self, Error> {
        static SYSTEM: LazyLock<Option<Arc<RootCertStore>>> = LazyLock::new(|| {
            let certificates = rustls_native_certs::load_native_certs().certs;
            material::roots(&certificates).ok().map(Arc::new)
        });
        Ok(match trust {
            Trust::Bundle(pem) => {
                let pinned = material::certificates(pem);
                let roots = Arc::new(material::roots(&pinned)?);
                Self::Roots { roots, pinned }
            }
            Trust::System => Self::Roots {
                roots: SYSTEM.clone().ok_or(Error::NoSystemRoots)?,
                pinned: Vec::new(),
            },
            Trust::Anything => Self::Anything,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Self::Roots { roots, pinned } = self {
            let parsed = ParsedCertificate::try_from(leaf)?;
            if pinned.contains(leaf) {
                verify_dates(leaf, now)?;
            } else {
                let all = super::provider().signature_verification_algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    super::verify_handshake_signatures!();
}

fn verify_dates(der: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let certificate = material::x509(der).ok_or(CertificateError::BadEncoding)?;
    let validity = certificate.validity();
    match i64::try_from(now.as_secs()).unwrap_or(i64::MAX) {
        now if now < validity.not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > validity.not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}
