//! An authenticated caller.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use http::HeaderValue;
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};

use super::user_agent::UserAgent;
use crate::cluster::credential::{Impersonation, token_expiry};
use crate::model::Identity;
use crate::util::digest::{Digest, sha256};
use crate::util::text::excerpt;

const AUTHENTICATED: &str = "system:authenticated";

pub struct Caller {
    identity: Identity,
    /// A digest of the whole identity, since an authorizer may look at any part of it.
    pub(super) digest: Digest,
    user_digest: Digest,
    /// The user name, cut short and made printable.
    short_name: Arc<str>,
    /// The token or certificate, kept so that the caller of an open stream can be authenticated
    /// again.
    pub(super) proof: Proof,
    impersonation: OnceLock<Option<Impersonation>>,
    user_agent: UserAgent,
    /// The positions, among the rules that are tried, of those that last allowed it. With these, a
    /// narrow grant costs no more look-ups than a broad one.
    pub(super) usual_rule_for_use: AtomicUsize,
    pub(super) usual_rule_for_requests: AtomicUsize,
}

#[derive(Clone)]
pub(super) enum Proof {
    Token(SecretString),
    Certificates { chain: Arc<[CertificateDer<'static>]>, expiry: Timestamp },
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
            identity,
            proof,
            impersonation: OnceLock::new(),
            user_agent: UserAgent::default(),
            usual_rule_for_use: AtomicUsize::default(),
            usual_rule_for_requests: AtomicUsize::default(),
        }))
    }

    /// Another user that this caller asks about. Its reviews count against this caller.
    pub fn asking_about(&self, identity: Identity) -> Option<Arc<Self>> {
        let other = Arc::into_inner(Self::new(identity, Proof::Token("".into()))?)?;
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
    pub fn account(&self) -> &Digest {
        &self.user_digest
    }

    /// Whether the caller's token or certificate says that it is over at this time.
    pub(super) fn has_expired_by(&self, time: Timestamp) -> bool {
        let expiry = match &self.proof {
            Proof::Token(token) => token_expiry(token.expose_secret()),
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
