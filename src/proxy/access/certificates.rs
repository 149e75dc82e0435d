//! The callers' CA and the verdicts under it. Both are replaced together, so no verdict outlives
//! its CA.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use quick_cache::sync::Cache;
use rustls::pki_types::CertificateDer;

use super::caller::{Caller, Proof};
use crate::net::tls::CallerRoots;
use crate::util::digest::{Digest, sha256};

const MAX_VERDICTS: usize = 4096;
/// A refusal does not last, since its certificate may only be not valid yet.
const REFUSAL_LASTS: SignedDuration = SignedDuration::from_secs(5);

pub struct CertificateVerdicts {
    roots: CallerRoots,
    /// Each verdict, by its chain's digest, with the time until which it holds.
    accepted: Cache<Digest, (Arc<Caller>, Timestamp)>,
    /// Refusals are kept apart, so that strangers cannot push out the callers.
    refused: Cache<Digest, (Arc<str>, Timestamp)>,
}

impl CertificateVerdicts {
    pub fn new(roots: CallerRoots) -> Self {
        Self { roots, accepted: Cache::new(MAX_VERDICTS), refused: Cache::new(MAX_VERDICTS) }
    }

    /// The chain's subject, or why it is not trusted. Every request of a connection asks, and
    /// verifying a chain costs several signatures.
    pub fn identify(
        &self,
        chain: &Arc<[CertificateDer<'static>]>,
        now: Timestamp,
    ) -> Result<Arc<Caller>, Arc<str>> {
        let key = sha256(chain.iter().map(AsRef::as_ref));
        if let Some((caller, _)) = self.accepted.get(&key).filter(|(_, until)| now <= *until) {
            return Ok(caller);
        }
        if let Some((cause, _)) = self.refused.get(&key).filter(|(_, until)| now <= *until) {
            return Err(cause);
        }
        let (caller, expiry) = self.verify(chain).inspect_err(|cause| {
            self.refused.insert(key, (cause.clone(), now + REFUSAL_LASTS));
        })?;
        self.accepted.insert(key, (caller.clone(), expiry));
        Ok(caller)
    }

    fn verify(
        &self,
        chain: &Arc<[CertificateDer<'static>]>,
    ) -> Result<(Arc<Caller>, Timestamp), Arc<str>> {
        let (identity, expiry) = self.roots.identify(chain).map_err(|error| error.to_string())?;
        let caller = Caller::new(identity, Proof::Certificates { chain: chain.clone(), expiry });
        Ok((caller.ok_or("it has no common name")?, expiry))
    }
}

#[cfg(test)]
mod tests {
    use lab::Authority;

    use super::*;

    #[test]
    fn an_untrusted_chain_is_verified_once_in_a_while_and_not_for_each_request() {
        let roots = CallerRoots::parse(Authority::new().pem.as_bytes()).unwrap();
        let certificates = CertificateVerdicts::new(roots);
        let chain = Arc::from([Authority::new().client("eve", "operators").der()]);
        let cause_at = |now| certificates.identify(&chain, now).err().unwrap();

        let now = Timestamp::now();
        let first = cause_at(now);
        assert!(Arc::ptr_eq(&first, &cause_at(now + REFUSAL_LASTS)));
        assert!(!Arc::ptr_eq(&first, &cause_at(now + REFUSAL_LASTS * 2)));
    }
}
