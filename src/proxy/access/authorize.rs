//! RBAC on the management cluster, asked from broad to narrow.

use std::borrow::Cow;
use std::sync::Arc;

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use quick_cache::Equivalent;
use tokio::time::Instant;

use super::Rejection;
use super::cache::{Age, Backend, Cache, Verdict};
use super::caller::Caller;
use super::queue::Lane;
use super::request::ApiRequest;
use super::review::{Reviewer, Ticket, Unavailable};
use crate::config::{Authorization, Config};
use crate::metrics::Metrics;
use crate::model::{ClusterId, Failure, Refusal, SourceKind, Verb};
use crate::net::budget::Budget;
use crate::util::digest::Digest;
use crate::util::text::excerpt;

/// The memory of a cached decision, apart from the names in its key.
const DECISION_SIZE: usize = 320;

/// Proof that a caller may make a request of a cluster. Only this module can make one.
pub struct Grant {
    caller: Arc<Caller>,
    cluster: ClusterId,
    request: ApiRequest,
}

pub struct Authorizer {
    reviewer: Option<Arc<Reviewer>>,
    decisions: Cache<Stored, bool>,
    settings: Authorization,
}

/// One SubjectAccessReview. An empty namespace or name stands for all.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ReviewKey<'a> {
    caller: Digest,
    source: SourceKind,
    verb: Verb,
    resource: Cow<'a, str>,
    namespace: Cow<'a, str>,
    name: Cow<'a, str>,
}

/// An owned key. It is a distinct type, so that a borrowed key can look it up without allocating.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Stored(ReviewKey<'static>);

impl Grant {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn cluster(&self) -> &ClusterId {
        &self.cluster
    }

    pub fn request(&self) -> &ApiRequest {
        &self.request
    }
}

impl Authorizer {
    pub fn new(
        config: &Config,
        reviewer: Option<Arc<Reviewer>>,
        budget: &Budget,
        metrics: &Metrics,
    ) -> Self {
        Self {
            reviewer,
            decisions: Cache::new(
                config.limits.max_cached_decisions,
                budget.decision_cache_bytes,
                config.management.stale_answers_for.get(),
                metrics.access_cache.clone(),
            ),
            settings: config.authorization.clone(),
        }
    }

    pub async fn grant(
        &self,
        caller: Arc<Caller>,
        cluster: ClusterId,
        request: ApiRequest,
    ) -> Result<Grant, Refusal> {
        self.check(&caller, &cluster, &request, Lane::NewAccess).await?;
        Ok(Grant { caller, cluster, request })
    }

    /// Checks every right that a request needs. It never looks the cluster up, so a real and an
    /// absent one are refused alike. `lane` is the queue for reviews that have not been allowed
    /// before.
    pub async fn check(
        &self,
        caller: &Arc<Caller>,
        cluster: &ClusterId,
        request: &ApiRequest,
        lane: Lane,
    ) -> Result<Age, Rejection> {
        let groups = &caller.identity().groups;
        if self.settings.allow_groups.iter().any(|group| groups.contains(group)) {
            return Ok(Age::Fresh);
        }
        let Some(reviewer) = &self.reviewer else {
            return Err(Failure::Forbidden.because(format!(
                "user \"{}\" is in none of authorization.allowGroups, and there is no management \
                 cluster whose RBAC could allow it",
                excerpt(&caller.identity().user, 253)
            )).into());
        };
        let now = Instant::now();
        let mut oldest = Age::Fresh;
        for (verb, resource) in request.needs() {
            let broad_to_narrow = self.broad_to_narrow(caller, cluster, verb, resource);
            let remembered =
                broad_to_narrow.clone().any(|q| self.decisions.peek(&q, now) == Some(true));
            if !remembered {
                let allowed =
                    Box::pin(self.first_allowing(reviewer, caller, broad_to_narrow, lane)).await?;
                let age = allowed.ok_or_else(|| forbidden(caller, cluster, verb, resource))?;
                oldest = oldest.max(age);
            }
        }
        Ok(oldest)
    }

    /// The reviews, from broad to narrow, of which any one may allow a request. A controller with a
    /// fleet-wide role so costs a few reviews in all, and not a few for each cluster.
    fn broad_to_narrow<'a>(
        &self,
        caller: &Caller,
        cluster: &'a ClusterId,
        verb: Verb,
        resource: &'a str,
    ) -> impl Iterator<Item = ReviewKey<'a>> + Clone + use<'a> {
        let broad = self.settings.broad_reviews;
        let namespace = rbac_namespace(cluster);
        let rungs = [
            (broad && verb != Verb::Use).then_some(("*", "", "")),
            broad.then_some((resource, "", "")),
            (broad && !namespace.is_empty()).then_some((resource, namespace, "")),
            Some((resource, namespace, cluster.name())),
        ];
        let caller = caller.digest;
        rungs.into_iter().flatten().map(move |(resource, namespace, name)| ReviewKey {
            caller,
            source: cluster.source(),
            verb,
            resource: resource.into(),
            namespace: namespace.into(),
            name: name.into(),
        })
    }

    /// Asks each review in turn, and returns the age of the first answer that allows the request.
    async fn first_allowing<'a>(
        &self,
        reviewer: &Arc<Reviewer>,
        caller: &Arc<Caller>,
        broad_to_narrow: impl Iterator<Item = ReviewKey<'a>>,
        lane: Lane,
    ) -> Result<Option<Age>, Unavailable> {
        // Renew the review that allowed it last time first, so that a narrow grant does not wait
        // for broad denials.
        let mut broad_to_narrow: Vec<_> = broad_to_narrow.collect();
        broad_to_narrow.sort_by_cached_key(|key| self.decisions.last_answer(key) != Some(true));
        let mut inconclusive = None;
        for key in broad_to_narrow {
            match self.ask(reviewer, caller, &key, lane).await {
                Ok((true, age)) => return Ok(Some(age)),
                Ok((false, _)) => {}
                // Another authorizer may still allow a narrower question.
                Err(why @ Unavailable::Inconclusive(_)) => inconclusive = Some(why),
                Err(why) => return Err(why),
            }
        }
        inconclusive.map_or(Ok(None), Err)
    }

    async fn ask(
        &self,
        reviewer: &Arc<Reviewer>,
        caller: &Arc<Caller>,
        key: &ReviewKey<'_>,
        lane: Lane,
    ) -> Result<(bool, Age), Unavailable> {
        let text = key.resource.len() + key.namespace.len() + key.name.len();
        let review = |previous: Option<&bool>, sent_at| {
            let lane = if previous == Some(&true) { Lane::KnownAccess } else { lane };
            let account = reviewer.account_of(caller);
            let ticket = Ticket::new(lane, Some(*caller.account()), &account, text, sent_at);
            let reviewer = reviewer.clone();
            let caller = caller.clone();
            let what = key.attributes();
            let allowed_for = self.settings.cache_allowed_for.get();
            let denied_for = self.settings.cache_denied_for.get();
            async move {
                let allowed = reviewer.access(&caller, what, ticket?).await?;
                let fresh_for = if allowed { allowed_for } else { denied_for };
                Ok(Verdict { value: allowed, fresh_for, at_most: None })
            }
        };
        let backend =
            Backend { runtime: reviewer.runtime(), is_failing: &|| reviewer.is_access_failing() };
        self.decisions.get(key.stored(), DECISION_SIZE + text, backend, review).await
    }
}

impl ReviewKey<'_> {
    fn stored(&self) -> Stored {
        let own = |text: &str| Cow::Owned(text.to_owned());
        Stored(ReviewKey {
            resource: own(&self.resource),
            namespace: own(&self.namespace),
            name: own(&self.name),
            ..*self
        })
    }

    fn attributes(&self) -> ResourceAttributes {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        ResourceAttributes {
            group: Some(api_group(self.source)),
            verb: Some(self.verb.as_str().into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: Some(self.namespace.to_string()),
            name: Some(self.name.to_string()),
            ..ResourceAttributes::default()
        }
    }
}

impl Equivalent<Stored> for ReviewKey<'_> {
    fn equivalent(&self, Stored(stored): &Stored) -> bool {
        self == stored
    }
}

fn api_group(source: SourceKind) -> String {
    format!("{source}.fleetgate.dev")
}

/// The namespace in which a cluster's access is reviewed. It is empty for a file, so no tenant's
/// Role can reach one.
fn rbac_namespace(cluster: &ClusterId) -> &str {
    match cluster.source() {
        SourceKind::File => "",
        _ => cluster.namespace(),
    }
}

fn forbidden(caller: &Caller, cluster: &ClusterId, verb: Verb, resource: &str) -> Refusal {
    let role = match rbac_namespace(cluster) {
        "" => "a ClusterRole, bound cluster-wide,".into(),
        namespace => format!("a Role in namespace {namespace}"),
    };
    Failure::Forbidden.because(format!(
        "user \"{}\" lacks a grant for cluster {cluster}; in the management cluster it needs {role} \
         with the rule {{apiGroups: [{}], resources: [{}], resourceNames: [{}], verbs: [{}]}}",
        excerpt(&caller.identity().user, 253),
        api_group(cluster.source()),
        excerpt(resource, 253),
        cluster.name(),
        verb.as_str(),
    ))
}

#[cfg(test)]
impl Grant {
    /// A grant without a review, for tests.
    pub fn assumed(user: &str, cluster: ClusterId, request: ApiRequest) -> Self {
        let identity = crate::model::Identity { user: user.into(), ..Default::default() };
        let caller = Caller::new(identity, super::caller::Proof::Token(user.into())).unwrap();
        Self { caller, cluster, request }
    }
}
