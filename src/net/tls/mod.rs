//! TLS on both sides, accepting the certificates and keys that Go accepts.

mod acceptor;
mod callers;
mod client;
mod explain;
mod flaws;
mod material;
mod rejection;
mod server;
mod signature;
mod verifier;

use std::sync::{Arc, LazyLock};

use rustls::CipherSuite;
use rustls::crypto::{CryptoProvider, aws_lc_rs};

pub use acceptor::CallerAcceptor;
pub use callers::CallerRoots;
pub use client::{client_config, presenting};
pub use explain::explain;
pub use flaws::Flaw;
pub use material::{Error, KeyPair, bundle_digest, only_certificates};
pub use rejection::Rejection;
pub use server::ServingCertificate;
pub use verifier::{Trust, Verifier};

pub const ALPN_H2: &[u8] = b"h2";
pub const ALPN_HTTP1: &[u8] = b"http/1.1";

/// aws-lc-rs with AES-128 first, which is Go's choice too and the cheapest.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        provider.cipher_suites.sort_by_key(|suite| {
            !matches!(
                suite.suite(),
                CipherSuite::TLS13_AES_128_GCM_SHA256
                    | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
                    | CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
            )
        });
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// The handshake-signature methods, which are the same in rustls's two verifier traits.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            super::signature::verify_tls12(message, cert, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            super::signature::verify_tls13(message, cert, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            let algorithms = super::provider().signature_verification_algorithms;
            algorithms.supported_schemes()
        }
    };
}
use verify_handshake_signatures;
