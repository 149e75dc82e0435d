//! TokenReview and SubjectAccessReview on the management cluster.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tracing::{info, warn};

use super::audiences::{self, Audiences, WantedAudiences};
use super::caller::Caller;
use super::queue::{Queues, ReviewKind};
use crate::model::{Failure, Identity, Refusal};
use crate::net::budget::{Account, Budget, Charge, Need};
use crate::net::management::Management;
use crate::util::digest::Digest;
use crate::util::text::excerpt;

/// The memory of a review's task, apart from the text that it asks about.
const REVIEW_COST: usize = 4 << 10;
/// The copies of that text: in the task, in the review, and in the request's body.
const COPIES: usize = 3;

pub struct Reviewer {
    management: Management,
    budget: Arc<Budget>,
    queues: Queues,
    audiences: Audiences,
    /// Token and access failures are tracked apart, so that a stranger's token cannot affect access
    /// reviews.
    tokens_failing: LastFailure,
    access_failing: LastFailure,
    /// The same as `tokens_failing`, but only for tokens that were accepted before.
    known_tokens_failing: LastFailure,
}

/// When the last review of some kind ended, if it got no answer.
#[derive(Default)]
struct LastFailure(Mutex<Option<Instant>>);

/// Set when a review has had its turn and goes to the management cluster.
pub type SentAt = Arc<SetOnce<Instant>>;

/// A review whose memory has been charged, and which may so wait for its turn.
pub struct PendingReview {
    pub kind: ReviewKind,
    /// The user in whose own queue it waits first. An anonymous connection needs none, as it has
    /// one review at a time.
    pub user: Option<Digest>,
    pub sent_at: SentAt,
    pub _charge: Charge,
}

/// A review gave no answer, which says nothing about the caller.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    /// The review never had its turn, which says nothing about the management cluster either.
    #[error("too many reviews are waiting")]
    Busy,
    #[error("it kept answering 429 for all of management.timeout")]
    Throttled,
    #[error("{0}")]
    Failed(Arc<str>),
    /// An authorizer failed, and no other allowed or denied the request.
    #[error("an authorizer failed: {0}")]
    Inconclusive(Arc<str>),
}

impl PendingReview {
    /// Charges for a review of `text` bytes. It needs its own charge, since it outlives a cancelled
    /// request.
    pub fn new(
        kind: ReviewKind,
        user: Option<Digest>,
        account: &Arc<Account>,
        text: usize,
        sent_at: SentAt,
    ) -> Result<Self, Unavailable> {
        let charge = account.charge(REVIEW_COST + COPIES * text, Need::OpenRequest);
        Ok(Self { kind, user, sent_at, _charge: charge.map_err(|_| Unavailable::Busy)? })
    }
}

impl Reviewer {
    pub fn new(management: Management, budget: Arc<Budget>) -> Self {
        Self {
            queues: Queues::new(management.max_concurrent_calls, management.timeout),
            management,
            budget,
            audiences: Audiences::default(),
            tokens_failing: LastFailure::default(),
            access_failing: LastFailure::default(),
            known_tokens_failing: LastFailure::default(),
        }
    }

    pub fn runtime(&self) -> &Handle {
        &self.management.runtime
    }

    pub fn account_of(&self, caller: &Caller) -> Arc<Account> {
        self.budget.caller(caller.user_key())
    }

    /// Whether the last token review got no answer, and only just now.
    pub fn are_tokens_failing(&self) -> bool {
        self.tokens_failing.is_within(self.management.timeout)
    }

    /// Whether the last access review got no answer, and only just now.
    pub fn is_access_failing(&self) -> bool {
        self.access_failing.is_within(self.management.timeout)
    }

    /// Whether the last review of either kind that an open stream needs got no answer. Its age does
    /// not matter, since open streams keep asking.
    pub fn are_rechecks_failing(&self) -> bool {
        [&self.known_tokens_failing, &self.access_failing]
            .iter()
            .any(|it| it.is_within(Duration::MAX))
    }

    /// Reviews a token. `configured` is `authentication.tokenReview.audiences`.
    pub async fn token(
        &self,
        token: &str,
        configured: &[String],
        pending: PendingReview,
    ) -> Result<Option<Identity>, Unavailable> {
        let (wanted, unique) = match self.audiences.wanted(token, configured) {
            WantedAudiences::Among(wanted) => (wanted, None),
            WantedAudiences::FreshlyAmong(wanted) => (wanted, Some(audiences::unique())),
            WantedAudiences::NotKnownYet => {
                let status = self.token_status(token, Vec::new(), &pending).await?;
                match status.audiences.as_ref().filter(|_| status.authenticated == Some(true)) {
                    Some(confirmed) if !confirmed.is_empty() => {
                        self.audiences.learn(confirmed);
                        (confirmed.clone(), Some(audiences::unique()))
                    }
                    _ => return Ok(identity(status, &[])),
                }
            }
        };
        let named = wanted.iter().cloned().chain(unique).collect();
        Ok(identity(self.token_status(token, named, &pending).await?, &wanted))
    }

    async fn token_status(
        &self,
        token: &str,
        audiences: Vec<String>,
        pending: &PendingReview,
    ) -> Result<TokenReviewStatus, Unavailable> {
        let review = || TokenReview {
            spec: TokenReviewSpec {
                token: Some(token.into()),
                audiences: (!audiences.is_empty()).then_some(audiences),
            },
            ..TokenReview::default()
        };
        Ok(self.create(review, pending, &self.tokens_failing).await?.status.unwrap_or_default())
    }

    pub async fn access(
        &self,
        caller: &Caller,
        what: ResourceAttributes,
        pending: PendingReview,
    ) -> Result<bool, Unavailable> {
        let who = caller.identity();
        let review = || SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: Some(who.user.clone()),
                uid: Some(who.uid.clone()),
                groups: Some(who.groups.clone()),
                extra: Some(who.extra.clone()),
                resource_attributes: Some(what),
                non_resource_attributes: None,
            },
            ..SubjectAccessReview::default()
        };
        let status = self.create(review, &pending, &self.access_failing).await?.status;
        let status = status.unwrap_or_default();
        let is_decided = status.allowed || status.denied == Some(true);
        match status.evaluation_error {
            Some(error) if !is_decided && !error.is_empty() => {
                Err(Unavailable::Inconclusive(excerpt(&error, 400).into()))
            }
            _ => Ok(status.allowed),
        }
    }

    async fn create<K>(
        &self,
        review: impl FnOnce() -> K,
        pending: &PendingReview,
        last_failure: &LastFailure,
    ) -> Result<K, Unavailable>
    where
        K: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned,
    {
        let _turn = self.queues.turn(pending.kind, pending.user).await.ok_or(Unavailable::Busy)?;
        let _ = pending.sent_at.set(Instant::now());
        // Boxed, so that a review that waits does not carry this future's size.
        let outcome = Box::pin(async { self.management.review(&review()).await }).await;
        if pending.kind == ReviewKind::KnownToken {
            self.known_tokens_failing.record(outcome.is_err());
        }
        match (last_failure.record(outcome.is_err()), &outcome) {
            (false, Err(error)) => {
                warn!(error = error.to_string(), "reviews on the management cluster are failing")
            }
            (true, Ok(_)) => info!("reviews on the management cluster work again"),
            _ => {}
        }
        outcome.map_err(|error| match error.code {
            Some(429) => Unavailable::Throttled,
            _ => Unavailable::Failed(error.to_string().into()),
        })
    }
}

/// Whom a review has accepted for one of `wanted`, or for any audience if that is empty.
fn identity(status: TokenReviewStatus, wanted: &[String]) -> Option<Identity> {
    // Check the confirmed audiences, since an authenticator that ignores them accepts a token and
    // confirms none.
    let mut confirmed = status.audiences.iter().flatten();
    let meant_for_us = wanted.is_empty() || confirmed.any(|audience| wanted.contains(audience));
    let user = status.user.filter(|_| status.authenticated == Some(true) && meant_for_us)?;
    Some(Identity {
        user: user.username.unwrap_or_default(),
        uid: user.uid.unwrap_or_default(),
        groups: user.groups.unwrap_or_default(),
        extra: user.extra.unwrap_or_default(),
    })
}

impl LastFailure {
    /// Returns whether the review before this one had failed.
    fn record(&self, has_failed: bool) -> bool {
        std::mem::replace(&mut *self.0.lock(), has_failed.then(Instant::now)).is_some()
    }

    fn is_within(&self, span: Duration) -> bool {
        self.0.lock().is_some_and(|at| at.elapsed() <= span)
    }
}

impl From<Unavailable> for Refusal {
    fn from(cause: Unavailable) -> Self {
        let failure = match cause {
            Unavailable::Busy | Unavailable::Throttled => Failure::ReviewThrottled,
            Unavailable::Failed(_) | Unavailable::Inconclusive(_) => Failure::AuthUnavailable,
        };
        failure.because(format!(
            "the management cluster could not review this request ({cause}); try again shortly"
        ))
    }
}
