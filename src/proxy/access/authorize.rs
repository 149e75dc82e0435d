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

/// What a remembered decision takes, apart from the names in its question.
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

/// A distinct type, so that a borrowed question can look it up without allocating.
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

    /// Never looks the cluster up, so that a real and an absent one are refused alike.
    /// `lane` is for the questions that have not been answered with a yes before.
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
        let (now, mut oldest) = (Instant::now(), Age::Fresh);
        for (verb, resource) in request.needs() {
            let ladder = self.ladder(caller, cluster, verb, resource);
            let remembered = ladder.clone().any(|q| self.decisions.peek(&q, now) == Some(true));
            if !remembered {
                let allowed = Box::pin(self.climb(reviewer, caller, ladder, lane)).await?;
                let age = allowed.ok_or_else(|| forbidden(caller, cluster, verb, resource))?;
                oldest = oldest.max(age);
            }
        }
        Ok(oldest)
    }

    /// The questions of which any one may say yes. A controller with a fleet-wide role costs a
    /// few reviews, and not a few for each cluster.
    fn ladder<'a>(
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

    /// The age of the answer that says yes, if one does.
    async fn climb<'a>(
        &self,
        reviewer: &Arc<Reviewer>,
        caller: &Arc<Caller>,
        ladder: impl Iterator<Item = ReviewKey<'a>>,
        lane: Lane,
    ) -> Result<Option<Age>, Unavailable> {
        // What said yes last time is renewed first, so that a narrow grant waits for no broad no.
        let mut ladder: Vec<_> = ladder.collect();
        ladder.sort_by_cached_key(|question| self.decisions.last_answer(question) != Some(true));
        let mut inconclusive = None;
        for question in ladder {
            match self.ask(reviewer, caller, &question, lane).await {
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
        question: &ReviewKey<'_>,
        lane: Lane,
    ) -> Result<(bool, Age), Unavailable> {
        let text = question.resource.len() + question.namespace.len() + question.name.len();
        let review = |previous: Option<&bool>, sent_at| {
            let lane = if previous == Some(&true) { Lane::KnownAccess } else { lane };
            let account = reviewer.account_of(caller);
            let ticket = Ticket::new(lane, Some(*caller.account()), &account, text, sent_at);
            let (reviewer, caller, what) =
                (reviewer.clone(), caller.clone(), question.attributes());
            let (allowed_for, denied_for) =
                (self.settings.cache_allowed_for.get(), self.settings.cache_denied_for.get());
            async move {
                let allowed = reviewer.access(&caller, what, ticket?).await?;
                let fresh_for = if allowed { allowed_for } else { denied_for };
                Ok(Verdict { value: allowed, fresh_for, at_most: None })
            }
        };
        let backend =
            Backend { runtime: reviewer.runtime(), is_failing: &|| reviewer.is_access_failing() };
        self.decisions.get(question.stored(), DECISION_SIZE + text, backend, review).await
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

/// File clusters belong to the operator, so no tenant's Role can reach them.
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
    /// A grant that nobody was asked for.
    pub fn assumed(user: &str, cluster: ClusterId, request: ApiRequest) -> Self {
        let identity = crate::model::Identity { user: user.into(), ..Default::default() };
        let caller = Caller::new(identity, super::caller::Proof::Token(user.into())).unwrap();
        Self { caller, cluster, request }
    }
}
