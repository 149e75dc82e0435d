//! The contents of one context of a kubeconfig, before validation.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use secrecy::{ExposeSecret, SecretSlice, SecretString};

use super::request::CredentialRequest;
use crate::model::Identity;
use crate::net::tls::{self, KeyPair};

/// A server and a way to sign in to it, with every file reference already followed.
///
/// Formats other than kubeconfig are read into this too, so that one validator covers all.
#[derive(Default)]
pub struct Profile {
    pub server: String,
    pub tls_server_name: Option<String>,
    pub proxy_url: Option<SecretString>,
    pub insecure: bool,
    pub ca: Option<Vec<u8>>,
    pub certificate: Option<Vec<u8>>,
    pub key: Option<SecretSlice<u8>>,
    pub token: Option<SecretString>,
    /// The reference from which the token is read, if there is one.
    pub token_file: Option<String>,
    pub username: Option<String>,
    pub password: Option<SecretString>,
    pub act_as: Option<Identity>,
    pub credential_request: Option<CredentialRequest>,
}

#[derive(Debug, thiserror::Error)]
pub enum KeyPairError {
    #[error("its client certificate has no key")]
    NoKey,
    #[error("client certificate: {0}")]
    Invalid(tls::Error),
}

impl Profile {
    /// Keeps only what says where the server is and how to trust it.
    pub fn without_user(self) -> Self {
        let Self { server, tls_server_name, proxy_url, insecure, ca, .. } = self;
        Self { server, tls_server_name, proxy_url, insecure, ca, ..Self::default() }
    }

    /// The client certificate with its key, or why they cannot be used.
    pub fn key_pair(&self) -> Result<Option<KeyPair>, KeyPairError> {
        let Some(chain) = &self.certificate else { return Ok(None) };
        let key = self.key.as_ref().ok_or(KeyPairError::NoKey)?;
        KeyPair::parse(chain, key.expose_secret()).map(Some).map_err(KeyPairError::Invalid)
    }
}

/// Decodes base64 that may be wrapped or unpadded.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true),
    );
    let compact: String = text.split_whitespace().collect();
    LENIENT.decode(compact).ok()
}

/// Treats an empty string as absent, as Go does. Writers rely on that.
pub fn present(field: &Option<String>) -> Option<&str> {
    field.as_deref().map(str::trim).filter(|text| !text.is_empty())
}
