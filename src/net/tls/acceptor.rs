//! The handshake with a caller, on the cheapest curve that it offers.
//!
//! Without ML-KEM, rustls picks P-384 whenever both sides have it. An OpenSSL client has sent a share for
//! X25519, so that costs it another round trip, and more CPU than all the rest of its handshake.

use std::io;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::{NamedGroup, ServerConfig};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::{Error, ServingCertificate};
use crate::net::wire::Socket;

pub struct CallerAcceptor {
    without_p384: Arc<ServerConfig>,
    with_p384: Arc<ServerConfig>,
}

impl CallerAcceptor {
    pub fn new(
        certificate: Arc<ServingCertificate>,
        ask_for_certificate: bool,
    ) -> Result<Self, Error> {
        let mut cheap = CryptoProvider::clone(&super::provider());
        cheap.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Ok(Self {
            without_p384: certificate.clone().config(cheap.into(), ask_for_certificate)?.into(),
            with_p384: certificate.config(super::provider(), ask_for_certificate)?.into(),
        })
    }

    pub async fn accept(&self, socket: Socket) -> io::Result<TlsStream<Socket>> {
        let started = LazyConfigAcceptor::new(Default::default(), socket).await?;
        let is_cheap =
            |group: &NamedGroup| matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1);
        let offers_cheap =
            started.client_hello().named_groups().is_some_and(|all| all.iter().any(is_cheap));
        started
            .into_stream(if offers_cheap { &self.without_p384 } else { &self.with_p384 }.clone())
            .await
    }
}
