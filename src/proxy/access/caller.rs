//! An authenticated caller.

use std::sync::{Arc, OnceLock};

use http::HeaderValue;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};

use super::recent::RecentRules;
use super::user_agent::UserAgent;
use crate::cluster::credential::{Impersonation, token_expiry};
use crate::model::Identity;
use crate::util::digest::{Digest, is_same, sha256};
use crate::util::text::excerpt;

const AUTHENTICATED: &str = "system:authenticated";

/// Each connection has a copy of its own, so that its requests write to nothing that threads share.
pub struct Caller {
    identity: Arc<Identity>,
    /// A digest of the whole identity, since an authorizer may look at any part of it.
    pub(super) digest: Digest,
    user_digest: Digest,
    /// The user name, cut short and made printable.
    short_name: Arc<str>,
    /// The token or certificate, kept so that the caller of an open stream can be authenticated
    /// again.
    pub(super) proof: Arc<Proof>,
    impersonation: Arc<OnceLock<Option<Impersonation>>>,
    user_agent: UserAgent,
    pub(super) recent_rules: Mutex<RecentRules>,
}

pub(super) enum Proof {
    Token { text: SecretString, digest: Digest },
    Certificates { chain: Arc<[CertificateDer<'static>]>, expiry: Timestamp },
}

impl Proof {
    pub fn token(text: &str) -> Self {
        Self::Token { text: text.into(), digest: sha256([text.as_bytes()]) }
    }

    /// Comparing a token costs a fraction of hashing it.
    pub fn digest_if_it_is(&self, token: &[u8]) -> Option<Digest> {
        match self {
            Self::Token { text, digest } if is_same(text.expose_secret().as_bytes(), token) => {
                Some(*digest)
            }
            _ => None,
        }
    }
}

impl Caller {
    /// Returns `None` if the identity has no user name, which authenticates nobody.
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
            short_name: excerpt(user, 253).into(),
            identity: identity.into(),
            proof: proof.into(),
            impersonation: Arc::default(),
            user_agent: UserAgent::default(),
            recent_rules: Mutex::default(),
        }))
    }

    pub(super) fn copy(&self) -> Arc<Self> {
        Arc::new(Self {
            identity: self.identity.clone(),
            short_name: self.short_name.clone(),
            proof: self.proof.clone(),
            impersonation: self.impersonation.clone(),
            user_agent: UserAgent::default(),
            recent_rules: Mutex::default(),
            ..*self
        })
    }

    /// Another user that this caller asks about. Its reviews count against this caller.
    pub fn asking_about(&self, identity: Identity) -> Option<Arc<Self>> {
        let other = Arc::into_inner(Self::new(identity, Proof::token(""))?)?;
        Some(Arc::new(Self { user_digest: self.user_digest, ..other }))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn short_name(&self) -> &Arc<str> {
        &self.short_name
    }

    /// The key of the caller's quotas. It is the same for all of a user's tokens, so a new token
    /// brings no new quota.
    pub fn user_key(&self) -> &Digest {
        &self.user_digest
    }

    /// Whether the caller's token or certificate says that it is over at this time.
    pub(super) fn has_expired_by(&self, time: Timestamp) -> bool {
        let expiry = match &*self.proof {
            Proof::Token { text, .. } => token_expiry(text.expose_secret()),
            Proof::Certificates { expiry, .. } => Some(*expiry),
        };
        expiry.is_some_and(|expiry| expiry <= time)
    }

    /// The caller's own `User-Agent`, with its name at the end.
    pub fn user_agent(&self, own: &[u8]) -> HeaderValue {
        self.user_agent.naming(&self.identity.user, own)
    }

    /// The headers that impersonate this caller, or `None` if its names are not valid header
    /// values.
    pub fn impersonation(&self) -> Option<&Impersonation> {
        let of_caller = || Impersonation::of_caller(&self.identity);
        self.impersonation.get_or_init(of_caller).as_ref()
    }
}
