//! Who a caller is, and whether it may make a request.

mod audiences;
mod authenticate;
mod authorize;
mod cache;
mod caller;
mod certificates;
mod grant;
mod queue;
mod recent;
mod request;
mod review;
mod rules;
mod token_file;
mod user_agent;

use std::sync::Arc;

use http::HeaderMap;
use jiff::{SignedDuration, Timestamp};

pub use authenticate::{Authenticator, BEARER_SUBPROTOCOL};
pub use cache::Purpose;
pub use caller::Caller;
pub use grant::{Grant, GrantTarget};
pub use recent::LastCaller;
pub use request::{ApiRequest, ApiTarget, Question, SelfReview, WatchStart, query};
pub use token_file::StaticTokens;

use crate::cluster::registry::Cluster;
use crate::config::{Authorization, Config};
use crate::metrics::Metrics;
use crate::model::{Refusal, Verb};
use crate::net::budget::Budget;
use crate::net::listener::Peer;
use crate::net::management::Management;
use authorize::Authorizer;
use cache::Age;
use queue::ReviewKind;
use review::{Reviewer, Unavailable};

/// How much sooner than this replica the management cluster may find that a token has expired.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(10);

pub struct Access {
    pub authenticator: Authenticator,
    pub authorizer: Authorizer,
    reviewer: Option<Arc<Reviewer>>,
}

/// Decides whether an open stream may go on. Tests replace it.
pub trait Authority: Sync {
    fn recheck(&self, grant: &Grant, cluster: &Cluster) -> impl Future<Output = Recheck> + Send;
    fn are_reviews_failing(&self) -> bool;
}

/// Whether an open stream's request would still be let through.
#[derive(Clone, Debug)]
pub enum Recheck {
    Confirmed,
    /// Allowed by an expired answer, since the management cluster gave no new one.
    Stale,
    /// The management cluster gave no answer, and none is remembered.
    Unanswered(Refusal),
    /// The review got no turn or no memory, so nothing is known.
    Postponed,
    Refused(Refusal),
}

/// Why a caller or a request is not let through.
#[derive(derive_more::From)]
enum AccessError {
    Refused(Refusal),
    Unavailable(Unavailable),
}

impl Access {
    pub fn new(
        config: &Config,
        management: Option<Management>,
        budget: &Arc<Budget>,
        metrics: &Metrics,
    ) -> Self {
        let reviewer =
            management.map(|management| Arc::new(Reviewer::new(management, budget.clone())));
        Self {
            authenticator: Authenticator::new(config, reviewer.clone(), budget, metrics),
            authorizer: Authorizer::new(config, reviewer.clone(), budget, metrics),
            reviewer,
        }
    }

    pub async fn authenticate(
        &self,
        headers: &HeaderMap,
        peer: &Peer,
        last: &LastCaller,
        purpose: Purpose,
    ) -> Result<Arc<Caller>, Refusal> {
        if let Some(caller) = self.authenticator.recall(headers, last, purpose) {
            return Ok(caller);
        }
        Ok(Box::pin(self.authenticator.authenticate(headers, peer, last, purpose)).await?)
    }

    pub async fn authorize(
        &self,
        caller: Arc<Caller>,
        target: GrantTarget<'_>,
        request: ApiRequest,
    ) -> Result<Grant, Refusal> {
        let (_, conditions) =
            self.authorizer.check(&caller, target, &request, ReviewKind::NewAccess).await?;
        Ok(Grant { caller, request, conditions: conditions.into() })
    }

    /// Fails as the request would, and grants nothing.
    pub async fn check(
        &self,
        caller: &Arc<Caller>,
        target: GrantTarget<'_>,
        request: &ApiRequest,
    ) -> Result<(), Refusal> {
        self.authorizer.check(caller, target, request, ReviewKind::NewAccess).await?;
        Ok(())
    }

    /// Whether the caller has `use`, which is all that it takes to know of a cluster.
    pub async fn may_use(
        &self,
        caller: &Arc<Caller>,
        target: GrantTarget<'_>,
    ) -> Result<(), Refusal> {
        self.check(caller, target, &ApiRequest::public()).await
    }

    pub fn settings(&self) -> &Authorization {
        &self.authorizer.settings
    }

    /// Authenticates a caller again by its token or certificate.
    pub async fn reauthenticate(&self, caller: &Caller) -> Result<Arc<Caller>, Refusal> {
        Ok(self.authenticator.recheck(caller).await?.0)
    }
}

impl Authority for Access {
    /// A request that cannot be resumed outlives the expiry of its token, as on an API server. Its
    /// grant is then checked for the user that the token named.
    async fn recheck(&self, grant: &Grant, cluster: &Cluster) -> Recheck {
        let (caller, now) = (grant.caller(), Timestamp::now());
        let can_resume = grant.request().verb == Verb::Watch;
        let age = async {
            let (caller, token_age) = match !can_resume && caller.has_expired_by(now + CLOCK_SKEW) {
                true => (caller.clone(), Age::Fresh),
                false => match self.authenticator.recheck(caller).await? {
                    (again, age) if again.digest == caller.digest => (caller.clone(), age),
                    changed => changed,
                },
            };
            let spec = cluster.spec();
            let target = GrantTarget::of(&spec);
            let check =
                self.authorizer.check(&caller, target, grant.request(), ReviewKind::KnownAccess);
            let (access_age, conditions) = check.await?;
            *grant.conditions.lock() = conditions;
            Ok(token_age.max(access_age))
        };
        match age.await {
            Ok(Age::Fresh) => Recheck::Confirmed,
            Ok(Age::Stale) => Recheck::Stale,
            Err(AccessError::Unavailable(why)) if !(can_resume && caller.has_expired_by(now)) => {
                match why {
                    Unavailable::Busy if !self.are_reviews_failing() => Recheck::Postponed,
                    _ => Recheck::Unanswered(why.into()),
                }
            }
            Err(rejection) => Recheck::Refused(rejection.into()),
        }
    }

    fn are_reviews_failing(&self) -> bool {
        self.reviewer.as_ref().is_some_and(|reviewer| reviewer.are_rechecks_failing())
    }
}

impl From<AccessError> for Refusal {
    fn from(rejection: AccessError) -> Self {
        match rejection {
            AccessError::Refused(refusal) => refusal,
            AccessError::Unavailable(unavailable) => unavailable.into(),
        }
    }
}
