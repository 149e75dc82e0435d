//! Certificates and keys from PEM. No error quotes its input.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::oid_registry::{
    OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER, OID_X509_EXT_SUBJECT_ALT_NAME,
};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::util::digest::{Digest, sha256};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the CA holds no valid PEM certificate")]
    Authority,
    #[error("the certificate is not a valid PEM certificate")]
    Certificate,
    #[error("the key is not an RSA (2048 to 8192 bits), ECDSA or Ed25519 private key in PEM")]
    Key,
    #[error("the key is protected by a passphrase; store it decrypted")]
    EncryptedKey,
    #[error("the key does not belong to the certificate")]
    Mismatch,
    #[error("there is no CA, and this system has no root certificates")]
    NoSystemRoots,
    #[error("TLS cannot be set up: {0}")]
    Setup(String),
}

/// A certificate chain and the key that belongs to it.
#[derive(Clone)]
pub struct KeyPair {
    pub(super) certified: Arc<CertifiedKey>,
    pub expires_at: Option<Timestamp>,
    /// A digest of the private key, which only its holders know.
    pub(super) secret: Digest,
}

impl KeyPair {
    pub fn parse(chain_pem: &[u8], key_pem: &[u8]) -> Result<Self, Error> {
        let chain = certificates(chain_pem);
        let leaf = chain.first().and_then(|der| x509(der)).ok_or(Error::Certificate)?;
        let key = private_key(key_pem)?;
        let secret = sha256([key.secret_der()]);
        let key = super::provider().key_provider.load_private_key(key).map_err(|_| Error::Key)?;
        // Compare the key with the certificate here, since rustls's own check refuses X.509 v1.
        if key.public_key().is_some_and(|ours| *ours != *leaf.public_key().raw) {
            return Err(Error::Mismatch);
        }
        let expires_at = not_after(&leaf);
        Ok(Self { certified: Arc::new(CertifiedKey::new(chain, key)), expires_at, secret })
    }

    /// A digest of the issuer, its key's id and the names, which a renewal keeps and every replica shares.
    pub fn lineage(&self) -> Digest {
        let leaf = self.chain().first().and_then(|der| x509(der));
        let names = leaf.iter().flat_map(|leaf| leaf.extensions());
        let wanted = [OID_X509_EXT_SUBJECT_ALT_NAME, OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER];
        let names = names.filter(|extension| wanted.contains(&extension.oid));
        sha256(leaf.iter().map(|leaf| leaf.issuer().as_raw()).chain(names.map(|names| names.value)))
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.certified.cert
    }
}

/// The same for two bundles with the same certificates, however their text is laid out.
pub fn bundle_digest(pem: &[u8]) -> Digest {
    sha256(certificates(pem).iter().map(AsRef::as_ref))
}

pub fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    blocks(pem)
        .filter(|block| block.tag() == "CERTIFICATE")
        .map(|block| block.into_contents().into())
        .collect()
}

/// The bundle as PEM with nothing but its certificates, since the file may hold a key too.
pub fn only_certificates(bundle: &[u8]) -> String {
    let block = |der: &CertificateDer| pem::Pem::new("CERTIFICATE", der.to_vec());
    let format = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_many_config(&Vec::from_iter(certificates(bundle).iter().map(block)), format)
}

pub(super) fn x509(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(der).ok().map(|(_, parsed)| parsed)
}

pub(super) fn not_after(certificate: &X509Certificate<'_>) -> Option<Timestamp> {
    Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
}

fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, Error> {
    let block = blocks(pem).find(|block| block.tag().ends_with("PRIVATE KEY"));
    let block = block.ok_or(Error::Key)?;
    if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
        return Err(Error::EncryptedKey);
    }
    // The encoding is read from the DER, since tools mislabel it and Go does not mind.
    PrivateKeyDer::try_from(block.into_contents()).map_err(|_| Error::Key)
}

fn blocks(bytes: &[u8]) -> impl Iterator<Item = pem::Pem> + use<> {
    // Bytes that are not text are ignored, since they can only be in a comment between blocks.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let starts = text.match_indices("-----BEGIN ").map(|(at, _)| at);
    let ends = starts.clone().skip(1).chain([text.len()]);
    let parsed = starts.zip(ends).map(|(from, to)| pem::parse(&text[from..to]));
    parsed.flatten().collect::<Vec<_>>().into_iter()
}
