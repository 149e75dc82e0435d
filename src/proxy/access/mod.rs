//! Who a caller is, and whether it may make a request.

mod authenticate;
mod authorize;
mod cache;
mod caller;
mod queue;
mod request;
mod review;
mod token_file;

use std::sync::Arc;

use http::HeaderMap;

pub use authenticate::{Authenticator, BEARER_SUBPROTOCOL};
pub use authorize::Grant;
pub use caller::Caller;
pub use request::query::flag as query_flag;
pub use request::{ApiRequest, WatchStart};
pub use token_file::StaticTokens;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::model::{ClusterId, Refusal};
use crate::net::budget::Budget;
use crate::net::listener::Peer;
use crate::net::management::Management;
use authorize::Authorizer;
use cache::Age;
use queue::Lane;
use review::{Reviewer, Unavailable};

pub struct Access {
    pub authenticator: Authenticator,
    authorizer: Authorizer,
    reviewer: Option<Arc<Reviewer>>,
}

/// Whether an open stream's request would still be let through.
#[derive(Debug)]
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
enum Rejection {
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
    ) -> Result<Arc<Caller>, Refusal> {
        Ok(self.authenticator.authenticate(headers, peer).await?)
    }

    pub async fn authorize(
        &self,
        caller: Arc<Caller>,
        cluster: ClusterId,
        request: ApiRequest,
    ) -> Result<Grant, Refusal> {
        self.authorizer.grant(caller, cluster, request).await
    }

    /// Whether the caller has `use`, which is all that it takes to know of a cluster.
    pub async fn may_use(&self, caller: &Arc<Caller>, cluster: &ClusterId) -> Result<(), Refusal> {
        self.authorizer.check(caller, cluster, &ApiRequest::public(), Lane::NewAccess).await?;
        Ok(())
    }

    /// Authenticates a caller again by its token or certificate.
    pub async fn reauthenticate(&self, caller: &Caller) -> Result<Arc<Caller>, Refusal> {
        Ok(self.authenticator.recheck(caller).await?.0)
    }

    pub async fn recheck(&self, grant: &Grant) -> Recheck {
        let age = async {
            let (caller, token_age) = self.authenticator.recheck(grant.caller()).await?;
            let cluster = grant.cluster();
            let request = grant.request();
            let access_age = self.authorizer.check(&caller, cluster, request, Lane::KnownAccess);
            Ok(token_age.max(access_age.await?))
        };
        match age.await {
            Ok(Age::Fresh) => Recheck::Confirmed,
            Ok(Age::Stale) => Recheck::Stale,
            Err(Rejection::Unavailable(why)) if !grant.caller().has_expired() => match why {
                Unavailable::Busy if !self.are_reviews_failing() => Recheck::Postponed,
                _ => Recheck::Unanswered(why.into()),
            },
            Err(rejection) => Recheck::Refused(rejection.into()),
        }
    }

    pub fn are_reviews_failing(&self) -> bool {
        self.reviewer.as_ref().is_some_and(|reviewer| reviewer.are_rechecks_failing())
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Unavailable> for Rejection {
    fn from(unavailable: Unavailable) -> Self {
        Self::Unavailable(unavailable)
    }
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Refused(refusal) => refusal,
            Rejection::Unavailable(unavailable) => unavailable.into(),
        }
    }
}
