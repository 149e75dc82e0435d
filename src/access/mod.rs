//! Who a caller is, and whether it may make a request.

mod authenticate;
mod authorize;
mod cache;
mod caller;
mod request;
mod review;
mod token_file;

use std::sync::Arc;

use http::HeaderMap;

pub use authenticate::{Authenticator, BEARER_SUBPROTOCOL};
pub use authorize::Grant;
pub use caller::Caller;
pub use request::{ApiRequest, WatchStart};
pub use token_file::StaticTokens;

use crate::config::Config;
use crate::listener::Peer;
use crate::management::Management;
use crate::metrics::Metrics;
use crate::model::{ClusterId, Refusal};
use authorize::Authorizer;
use review::Reviewer;

pub struct Access {
    pub authenticator: Authenticator,
    authorizer: Authorizer,
}

impl Access {
    pub fn new(config: &Config, management: Option<Management>, metrics: &Metrics) -> Self {
        let reviewer = management.map(|management| Arc::new(Reviewer::new(management)));
        Self {
            authenticator: Authenticator::new(config, reviewer.clone(), metrics),
            authorizer: Authorizer::new(config, reviewer, metrics),
        }
    }

    pub async fn authenticate(
        &self,
        headers: &HeaderMap,
        peer: &Peer,
    ) -> Result<Arc<Caller>, Refusal> {
        self.authenticator.authenticate(headers, peer).await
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
        self.authorizer.check(caller, cluster, &ApiRequest::public()).await
    }

    /// The caller, if its proof is still good.
    pub async fn reauthenticate(&self, caller: &Caller) -> Result<Arc<Caller>, Refusal> {
        self.authenticator.recheck(caller).await
    }

    /// Whether the same request would still be let through.
    pub async fn recheck(&self, grant: &Grant) -> Result<(), Refusal> {
        let caller = self.reauthenticate(grant.caller()).await?;
        self.authorizer.check(&caller, grant.cluster(), grant.request()).await
    }
}
