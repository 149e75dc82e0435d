//! An authenticated caller.

use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};

use crate::cluster::credential::{Impersonation, token_expiry};
use crate::model::Identity;
use crate::util::digest::{Digest, sha256};

const AUTHENTICATED: &str = "system:authenticated";

pub struct Caller {
    identity: Identity,
    /// Of the whole identity, since an authorizer may look at any part of it.
    pub(super) digest: Digest,
    user_digest: Digest,
    /// Kept, so that the caller of an open stream can be authenticated again.
    pub(super) proof: Proof,
    impersonation: OnceLock<Option<Impersonation>>,
}

#[derive(Clone)]
pub(super) enum Proof {
    Token(SecretString),
    Certificates(Arc<[CertificateDer<'static>]>),
}

impl Caller {
    /// `None` for nobody: an authenticator that names no user has not authenticated one.
    pub(super) fn new(mut identity: Identity, proof: Proof) -> Option<Arc<Self>> {
        if matches!(identity.user.trim(), "" | "system:anonymous") {
            return None;
        }
        if !identity.groups.iter().any(|group| group == AUTHENTICATED) {
            identity.groups.push(AUTHENTICATED.into());
        }
        let Identity { user, uid, groups, extra } = &identity;
        let whole = serde_json::to_vec(&(user, uid, groups, extra)).ok()?;
        Some(Arc::new(Self {
            digest: sha256([&whole[..]]),
            user_digest: sha256([user.as_bytes()]),
            identity,
            proof,
            impersonation: OnceLock::new(),
        }))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The same for all of one user's tokens, so that a new token brings no new quota.
    pub fn account(&self) -> &Digest {
        &self.user_digest
    }

    /// Whether its token says of itself that it has expired.
    pub(super) fn has_expired(&self) -> bool {
        let Proof::Token(token) = &self.proof else {
            return false;
        };
        token_expiry(token.expose_secret()).is_some_and(|expiry| expiry <= Timestamp::now())
    }

    /// `None` if the caller's names cannot stand in a header.
    pub fn impersonation(&self) -> Option<&Impersonation> {
        let of_caller = || Impersonation::of_caller(&self.identity);
        self.impersonation.get_or_init(of_caller).as_ref()
    }
}
