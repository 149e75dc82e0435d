//! How replicas show each other that they hold the listener's key.
//!
//! A proof is a MAC of a value that only the two ends of one TLS session know, so it is worth
//! nothing on any other connection. That is why a replica need not verify another's certificate,
//! whose names and issuer it could not know without a further setting.

use std::io;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue};
use rustls::ConnectionCommon;

use crate::util::digest::Digest;

pub const HEADER: HeaderName = HeaderName::from_static("fleetgate-replica-proof");

/// The value that identifies one TLS session, as RFC 5705 exports it.
pub struct Binding([u8; 32]);

/// The two ends make different proofs, so that neither can send the other's back.
#[derive(Clone, Copy)]
pub enum HopEnd {
    Dialler,
    Listener,
}

impl Binding {
    pub fn of<T>(session: &ConnectionCommon<T>) -> io::Result<Self> {
        let exported = session.export_keying_material([0; 32], b"EXPORTER-fleetgate-hop", None);
        exported.map(Self).map_err(io::Error::other)
    }

    /// A header for each of `secrets`.
    pub fn prove(&self, end: HopEnd, secrets: &[Digest]) -> HeaderMap {
        let proof = |secret: &Digest| {
            let tag = hmac::sign(&Key::new(HMAC_SHA256, secret), &self.message(end));
            Some((HEADER, HeaderValue::try_from(STANDARD.encode(tag)).ok()?))
        };
        secrets.iter().filter_map(proof).collect()
    }

    /// The first of `secrets` that the other end has shown that it holds.
    pub fn verify(&self, end: HopEnd, secrets: &[Digest], headers: &HeaderMap) -> Option<Digest> {
        let proofs = headers.get_all(HEADER).iter().take(2);
        let proofs = Vec::from_iter(proofs.filter_map(|proof| STANDARD.decode(proof).ok()));
        secrets.iter().copied().find(|secret| {
            let key = Key::new(HMAC_SHA256, secret);
            proofs.iter().any(|proof| hmac::verify(&key, &self.message(end), proof).is_ok())
        })
    }

    fn message(&self, end: HopEnd) -> Vec<u8> {
        [&self.0[..], &[end as u8]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_key_its_session_and_its_end() {
        let [new, old, other] = [[1; 32], [2; 32], [3; 32]];
        let session = Binding([7; 32]);
        let proof = session.prove(HopEnd::Dialler, &[new, old]);
        assert_eq!(session.verify(HopEnd::Dialler, &[new, other], &proof), Some(new));
        assert_eq!(session.verify(HopEnd::Dialler, &[other, old], &proof), Some(old));
        assert_eq!(session.verify(HopEnd::Dialler, &[other], &proof), None);
        assert_eq!(session.verify(HopEnd::Listener, &[new], &proof), None);
        assert_eq!(Binding([8; 32]).verify(HopEnd::Dialler, &[new], &proof), None);
    }
}
