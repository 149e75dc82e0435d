//! TLS towards callers and agents.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{DistinguishedName, ServerConfig};

use super::material::{Error, KeyPair};
use crate::util::digest::Digest;

/// The listener's certificate, which can be replaced while it serves.
pub struct ServingCertificate {
    current: ArcSwap<CertifiedKey>,
    secrets: Mutex<[Digest; 2]>,
    /// The [`KeyPair::lineage`] of the certificate that was loaded at start.
    pub lineage: Digest,
}

impl ServingCertificate {
    pub fn new(pair: KeyPair) -> Arc<Self> {
        Arc::new(Self {
            lineage: pair.lineage(),
            secrets: Mutex::new([pair.secret; 2]),
            current: ArcSwap::new(pair.certified),
        })
    }

    pub fn replace(&self, pair: KeyPair) {
        self.current.store(pair.certified);
        let mut secrets = self.secrets.lock();
        if secrets[0] != pair.secret {
            *secrets = [pair.secret, secrets[0]];
        }
    }

    /// Digests of the current private key and of the one before it.
    pub fn secrets(&self) -> [Digest; 2] {
        *self.secrets.lock()
    }

    pub fn config(
        self: Arc<Self>,
        provider: Arc<CryptoProvider>,
        ask_for_certificate: bool,
    ) -> Result<ServerConfig, Error> {
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Setup(error.to_string()))?;
        let builder = match ask_for_certificate {
            true => builder.with_client_cert_verifier(Arc::new(ProofOfPossession)),
            false => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(self);
        config.alpn_protocols = vec![super::ALPN_H2.into(), super::ALPN_HTTP1.into()];
        config.ignore_client_order = true;
        Ok(config)
    }
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

impl fmt::Debug for ServingCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ServingCertificate")
    }
}

/// Checks only that the caller holds its certificate's key.
///
/// The issuer is judged during authentication, as in kube-apiserver: an untrusted certificate
/// then gets a 401 that explains itself, and a replaced CA reaches open connections too.
#[derive(Debug)]
struct ProofOfPossession;

impl ClientCertVerifier for ProofOfPossession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    super::verify_handshake_signatures!();
}
