//! The contents of one context of a kubeconfig, before validation.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use secrecy::{SecretSlice, SecretString};

use super::request::CredentialRequest;
use crate::model::Identity;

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
    pub username: Option<String>,
    pub password: Option<SecretString>,
    pub act_as: Option<Identity>,
    pub credential_request: Option<CredentialRequest>,
}

/// Decodes base64 that may be wrapped or unpadded.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true),
    );
    let compact: String = text.split_ascii_whitespace().collect();
    LENIENT.decode(compact).ok()
}

/// Treats an empty string as absent, as Go does. Writers rely on that.
pub fn present(field: &Option<String>) -> Option<&str> {
    field.as_deref().map(str::trim).filter(|text| !text.is_empty())
}
