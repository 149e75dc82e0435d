//! From a client certificate or a bearer token to a [`Caller`].

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::HeaderMap;
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;

use super::AccessError;
use super::cache::{Age, Backend, COPY_LASTS, Cache, Purpose, Verdict};
use super::caller::{Caller, Proof};
use super::certificates::CertificateVerdicts;
use super::queue::ReviewKind;
use super::recent::LastCaller;
use super::review::{PendingReview, Reviewer, Unavailable};
use super::token_file::StaticTokens;
use crate::cluster::credential::token_expiry;
use crate::config::{Config, TokenReview};
use crate::metrics::Metrics;
use crate::model::{Failure, Refusal};
use crate::net::budget::Budget;
use crate::net::listener::{ConnectionAccount, Peer};
use crate::net::tls::CallerRoots;
use crate::net::wire::values_of;
use crate::util::digest::{Digest, sha256};

/// Browsers cannot set headers on a WebSocket, so Kubernetes takes a token from a subprotocol.
pub const BEARER_SUBPROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
/// The memory of a cached caller, apart from its token.
const CALLER_SIZE: usize = 1 << 10;

pub struct Authenticator {
    static_tokens: ArcSwap<StaticTokens>,
    certificates: ArcSwapOption<CertificateVerdicts>,
    reviewer: Option<Arc<Reviewer>>,
    reviewed: Cache<Digest, Option<Arc<Caller>>>,
    settings: Arc<TokenReview>,
}

/// Who pays for a token's review.
#[derive(Clone, Copy)]
enum Payer<'a> {
    Connection(&'a ConnectionAccount),
    Caller(&'a Caller),
}

impl Authenticator {
    pub(super) fn new(
        config: &Config,
        reviewer: Option<Arc<Reviewer>>,
        budget: &Budget,
        metrics: &Metrics,
    ) -> Self {
        Self {
            static_tokens: ArcSwap::default(),
            certificates: ArcSwapOption::empty(),
            reviewer,
            reviewed: Cache::new(
                config.limits.max_cached_tokens,
                budget.token_cache_bytes,
                config.management.stale_answers_for.get(),
                metrics.token_cache.clone(),
            ),
            settings: Arc::new(config.authentication.token_review.clone().unwrap_or_default()),
        }
    }

    pub fn set_static_tokens(&self, tokens: StaticTokens) {
        self.static_tokens.store(Arc::new(tokens));
        self.reviewed.void_copies();
    }

    pub fn set_caller_roots(&self, roots: CallerRoots) {
        self.certificates.store(Some(Arc::new(CertificateVerdicts::new(roots))));
        self.reviewed.void_copies();
    }

    /// The connection's last caller, if this request shows the same proof and that needs no new look.
    pub(super) fn recall(
        &self,
        headers: &HeaderMap,
        last: &LastCaller,
        purpose: Purpose,
    ) -> Option<Arc<Caller>> {
        let last = last.0.lock();
        let (caller, validity) = last.as_ref()?;
        if !self.reviewed.is_valid(validity.as_ref()?, purpose, Instant::now()) {
            return None;
        }
        if let Proof::Token { .. } = &*caller.proof {
            // A load balancer may put several callers on one connection.
            caller.proof.digest_if_it_is(bearer(headers).ok()??)?;
            if self.reviewer.is_some() {
                self.reviewed.counters.count_hit();
            }
        }
        Some(caller.clone())
    }

    /// Identifies a caller, and returns the connection's own copy of it.
    pub(super) async fn authenticate(
        &self,
        headers: &HeaderMap,
        peer: &Peer,
        last: &LastCaller,
        purpose: Purpose,
    ) -> Result<Arc<Caller>, AccessError> {
        let longest = self.reviewed.longest_validity(Instant::now());
        let caller = self.identify(headers, peer, last, purpose).await?;
        let validity = match &*caller.proof {
            Proof::Token { digest, .. } if self.static_tokens.load().get(digest).is_none() => {
                self.reviewed.validity(digest, longest)
            }
            _ => (!caller.has_expired_by(Timestamp::now() + COPY_LASTS)).then_some(longest),
        };
        let mut last = last.0.lock();
        // A caller gets a copy only at its second request in a row, so that neither a connection with
        // one request nor one whose callers take turns keeps any.
        let remembered =
            match last.take().filter(|(before, _)| Arc::ptr_eq(&before.proof, &caller.proof)) {
                Some((shared, _)) if Arc::ptr_eq(&shared, &caller) => (caller.copy(), validity),
                Some((copy, _)) => (copy, validity),
                None => (caller, None),
            };
        Ok(last.insert(remembered).0.clone())
    }

    /// As in kube-apiserver, a trusted certificate comes first, and a token is tried after an
    /// untrusted one.
    async fn identify(
        &self,
        headers: &HeaderMap,
        peer: &Peer,
        last: &LastCaller,
        purpose: Purpose,
    ) -> Result<Arc<Caller>, AccessError> {
        let untrusted = match peer.certificates.as_ref().map(|chain| self.by_certificate(chain)) {
            Some(Ok(caller)) => return Ok(caller),
            Some(Err(refusal)) => Some(refusal),
            None => None,
        };
        let token = bearer(headers)?.map(Cow::from);
        let Some(token) = token.or_else(|| subprotocol_bearer(headers).map(Cow::from)) else {
            let why = "the request has no bearer token; send the caller's own ServiceAccount token";
            return Err(untrusted.unwrap_or_else(|| Failure::Unauthenticated.because(why)).into());
        };
        let known = last.0.lock().as_ref().and_then(|(last, _)| last.proof.digest_if_it_is(&token));
        let digest = known.unwrap_or_else(|| sha256([&token[..]]));
        Ok(self.by_token(&token, digest, Payer::Connection(&peer.account), purpose).await?.0)
    }

    pub(super) async fn recheck(&self, caller: &Caller) -> Result<(Arc<Caller>, Age), AccessError> {
        match &*caller.proof {
            Proof::Token { text, digest } => {
                let token = text.expose_secret().as_bytes();
                self.by_token(token, *digest, Payer::Caller(caller), Purpose::Read).await
            }
            Proof::Certificates { chain, .. } => Ok((self.by_certificate(chain)?, Age::Fresh)),
        }
    }

    fn by_certificate(
        &self,
        chain: &Arc<[CertificateDer<'static>]>,
    ) -> Result<Arc<Caller>, Refusal> {
        let certificates = self.certificates.load();
        let verdict = match certificates.as_ref() {
            Some(certificates) => certificates.identify(chain, Timestamp::now()),
            None => Err("no CA is configured".into()),
        };
        verdict.map_err(|cause| {
            Failure::Unauthenticated
                .because(format!("the client certificate is not accepted: {cause}"))
        })
    }

    async fn by_token(
        &self,
        token: &[u8],
        key: Digest,
        payer: Payer<'_>,
        purpose: Purpose,
    ) -> Result<(Arc<Caller>, Age), AccessError> {
        let refuse = |why: &str| AccessError::Refused(Failure::Unauthenticated.because(why));
        if let Some(caller) = self.static_tokens.load().get(&key) {
            return Ok((caller, Age::Fresh));
        }
        let Some(reviewer) = &self.reviewer else {
            return Err(refuse("the token is not in fleetgate's token file"));
        };
        let (caller, age) = match self.reviewed.peek(&key, purpose, Instant::now()) {
            Some(remembered) => (remembered, Age::Fresh),
            None => Box::pin(self.by_review(reviewer, token, key, payer, purpose)).await?,
        };
        match caller {
            Some(caller) => Ok((caller, age)),
            None => Err(refuse(
                "the management cluster does not accept this token; it may have expired, or be for \
                 another cluster or audience",
            )),
        }
    }

    async fn by_review(
        &self,
        reviewer: &Arc<Reviewer>,
        token: &[u8],
        key: Digest,
        payer: Payer<'_>,
        purpose: Purpose,
    ) -> Result<(Option<Arc<Caller>>, Age), Unavailable> {
        let Ok(token) = str::from_utf8(token) else {
            return Ok((None, Age::Fresh));
        };
        let ask = |previous: Option<&Option<Arc<Caller>>>, sent_at| {
            // Charge a known token's renewal to its own user, whichever connection presents it.
            let payer = previous.and_then(Option::as_deref).map_or(payer, Payer::Caller);
            let (kind, user, account) = match payer {
                Payer::Connection(account) => {
                    (ReviewKind::NewToken, account.owner().copied(), account.payer().clone())
                }
                Payer::Caller(caller) => {
                    (ReviewKind::KnownToken, Some(*caller.user_key()), reviewer.account_of(caller))
                }
            };
            let pending = PendingReview::new(kind, user, &account, token.len(), sent_at);
            review(reviewer.clone(), self.settings.clone(), token.into(), pending)
        };
        let backend =
            Backend { runtime: reviewer.runtime(), is_failing: &|| reviewer.are_tokens_failing() };
        self.reviewed.get(key, CALLER_SIZE + token.len(), purpose, backend, ask).await
    }
}

async fn review(
    reviewer: Arc<Reviewer>,
    settings: Arc<TokenReview>,
    token: SecretString,
    pending: Result<PendingReview, Unavailable>,
) -> Result<Verdict<Option<Arc<Caller>>>, Unavailable> {
    let text = token.expose_secret();
    let identity = reviewer.token(text, &settings.audiences, pending?).await?;
    let caller = identity.and_then(|identity| Caller::new(identity, Proof::token(text)));
    let life_left = |expiry: Timestamp| {
        Duration::try_from(expiry.duration_since(Timestamp::now())).unwrap_or_default()
    };
    let is_permissive = caller.is_some();
    let (fresh_for, at_most) = match caller {
        Some(_) => (settings.cache_accepted_for.get(), token_expiry(text).map(life_left)),
        None => (settings.cache_rejected_for.get(), None),
    };
    Ok(Verdict { value: caller, is_permissive, fresh_for, at_most })
}

/// Some Java clients send the same header twice. Two that differ leave it unclear who is calling.
fn bearer(headers: &HeaderMap) -> Result<Option<&[u8]>, Refusal> {
    let mut values = values_of(headers, AUTHORIZATION);
    let Some(value) = values.next() else {
        return Ok(None);
    };
    let is_only_value = values.all(|other| other == value);
    match value.as_bytes().split_at_checked("bearer ".len()) {
        Some((scheme, token))
            if is_only_value
                && scheme.eq_ignore_ascii_case(b"bearer ")
                && !token.trim_ascii().is_empty() =>
        {
            Ok(Some(token.trim_ascii()))
        }
        _ => Err(Failure::Unauthenticated
            .because("the request must have one Authorization header, `Bearer` and a token")),
    }
}

fn subprotocol_bearer(headers: &HeaderMap) -> Option<Vec<u8>> {
    let offers = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let mut offers =
        offers.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(','));
    let encoded = offers.find_map(|offer| offer.trim().strip_prefix(BEARER_SUBPROTOCOL))?;
    URL_SAFE_NO_PAD.decode(encoded).ok().filter(|token| !token.is_empty())
}
