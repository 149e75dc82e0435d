//! TLS towards managed clusters.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::sign::SingleCertAndKey;

use super::material::{Error, KeyPair};
use super::verifier::Verifier;

pub fn client_config(
    verifier: Arc<Verifier>,
    own: Option<&KeyPair>,
) -> Result<Arc<ClientConfig>, Error> {
    let builder = ClientConfig::builder_with_provider(super::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Setup(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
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
