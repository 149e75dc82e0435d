//! Whether the management cluster's RBAC gives a caller every right that a request needs.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use tokio::time::Instant;

use super::AccessError;
use super::cache::{Age, Backend, Cache, Purpose, Validity, Verdict};
use super::caller::Caller;
use super::grant::{Conditions, GrantTarget};
use super::queue::ReviewKind;
use super::request::{ApiRequest, Right};
use super::review::{PendingReview, Reviewer, SentAt, Unavailable};
use super::rules::{GrantRules, OwnedReviewKey, ReviewKey, qualified_names};
use crate::config::{Authorization, Config};
use crate::metrics::Metrics;
use crate::model::{ClusterId, Failure, Refusal, Verb};
use crate::net::budget::Budget;

/// The memory of a cached decision, apart from the names in its key.
const DECISION_SIZE: usize = 352;

pub struct Authorizer {
    reviewer: Option<Arc<Reviewer>>,
    decisions: Cache<OwnedReviewKey, bool>,
    qualified_names: HashMap<ClusterId, String>,
    pub settings: Authorization,
}

/// One check of a caller's rights in a cluster, and what its answers have rested on so far.
struct RightsCheck<'a> {
    authorizer: &'a Authorizer,
    reviewer: &'a Arc<Reviewer>,
    caller: &'a Arc<Caller>,
    /// The queue for reviews that have not been allowed before.
    kind: ReviewKind,
    purpose: Purpose,
    now: Instant,
    oldest: Age,
    conditions: Conditions,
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
            qualified_names: qualified_names(&config.sources.file),
            settings: config.authorization.clone(),
        }
    }

    /// Checks every right that a request needs. A real and an absent cluster are refused alike.
    pub(super) async fn check(
        &self,
        caller: &Arc<Caller>,
        target: GrantTarget<'_>,
        request: &ApiRequest,
        kind: ReviewKind,
    ) -> Result<(Age, Conditions), AccessError> {
        let Some(mut check) = self.begin(caller, kind)? else {
            return Ok((Age::Fresh, Conditions::default()));
        };
        check.purpose = Purpose::of(request);
        let by_namespace = self.settings.managed_namespaces();
        // A cluster that is sent an impersonated user makes the second checks itself, for that
        // user. Otherwise the proxy must make them (see `request::second_checks`).
        let has_second_checks = request.second_checks(by_namespace).next().is_some();
        check.conditions.is_impersonated = has_second_checks && target.impersonates(caller);
        let is_ours =
            has_second_checks && !check.conditions.is_impersonated && !request.names_another_user();
        let mut not_cached = Vec::new();
        let mut look_up = |right| {
            if !not_cached.is_empty() || !check.is_cached(&check.rules(&right, target)) {
                not_cached.push(right);
            }
        };
        request.for_each_need(by_namespace, &mut look_up);
        if is_ours {
            request.second_checks(by_namespace).for_each(look_up);
        }
        for right in &not_cached {
            let rules = check.rules(right, target);
            if !Box::pin(check.is_reviewed(&rules)).await? {
                return Err(rules.refusal().into());
            }
        }
        Ok((check.oldest, check.conditions))
    }

    /// Whether the last answers, however old, refuse the caller this request. This costs no review,
    /// and is only a hint.
    pub fn was_refused(
        &self,
        caller: &Arc<Caller>,
        target: GrantTarget<'_>,
        request: &ApiRequest,
    ) -> bool {
        let Ok(Some(check)) = self.begin(caller, ReviewKind::NewAccess) else {
            return false;
        };
        let mut is_refused = false;
        request.for_each_need(self.settings.managed_namespaces(), |right| {
            let rules = check.rules(&right, target);
            is_refused |=
                rules.find(|key| self.decisions.last_answer(key) != Some(false)).is_none();
        });
        is_refused
    }

    /// Whether the caller has `use` for one of `sets`, or for more, in the source and namespace of
    /// `cluster`. The answer does not depend on the cluster's own labels.
    pub async fn may_use_set(
        &self,
        caller: &Arc<Caller>,
        cluster: &ClusterId,
        sets: &[Arc<str>],
    ) -> Result<bool, Refusal> {
        if sets.is_empty() {
            return Ok(false);
        }
        let mut check = match self.begin(caller, ReviewKind::NewAccess) {
            Ok(Some(check)) => check,
            without_review => return Ok(without_review.is_ok()),
        };
        let (right, target) = (Right::USE, GrantTarget::new(cluster, None));
        let rules = GrantRules { sets, by_name: false, ..check.rules(&right, target) };
        Ok(check.is_cached(&rules) || check.is_reviewed(&rules).await?)
    }

    /// Whether the caller may ask the management cluster about other users' rights.
    pub async fn may_review_others(&self, caller: &Arc<Caller>) -> Result<bool, Refusal> {
        let Some(RightsCheck { reviewer, kind, .. }) = self.begin(caller, ReviewKind::NewAccess)?
        else {
            return Ok(true);
        };
        let what = ResourceAttributes {
            group: Some("authorization.k8s.io".into()),
            resource: Some("subjectaccessreviews".into()),
            verb: Some("create".into()),
            ..ResourceAttributes::default()
        };
        let account = reviewer.account_of(caller);
        let pending =
            PendingReview::new(kind, Some(*caller.user_key()), &account, 0, SentAt::default())?;
        Ok(reviewer.access(caller, what, pending).await?)
    }

    /// Returns `None` if the caller is allowed everything without a review.
    fn begin<'a>(
        &'a self,
        caller: &'a Arc<Caller>,
        kind: ReviewKind,
    ) -> Result<Option<RightsCheck<'a>>, Refusal> {
        if caller.identity().is_among(&[], &self.settings.allow_groups) {
            return Ok(None);
        }
        let Some(reviewer) = &self.reviewer else {
            return Err(Failure::Forbidden.because(format!(
                "user \"{}\" is in none of authorization.allowGroups, and there is no management \
                 cluster whose RBAC could allow it",
                caller.short_name()
            )));
        };
        Ok(Some(RightsCheck {
            authorizer: self,
            reviewer,
            caller,
            kind,
            purpose: Purpose::Read,
            now: Instant::now(),
            oldest: Age::Fresh,
            conditions: Conditions::default(),
        }))
    }
}

impl<'a> RightsCheck<'a> {
    fn rules(&self, right: &'a Right<'a>, target: GrantTarget<'a>) -> GrantRules<'a> {
        let (cluster, sets) = (target.id, target.sets());
        let broad = self.authorizer.settings.broad_reviews;
        let qualified = self.authorizer.qualified_names.get(cluster);
        let name = qualified.map_or(cluster.name(), String::as_str);
        GrantRules { caller: self.caller, right, cluster, name, sets, broad, by_name: true }
    }

    /// Whether a fresh answer gives the caller one of the rules.
    fn is_cached(&mut self, rules: &GrantRules<'_>) -> bool {
        let (decisions, purpose, now) = (&self.authorizer.decisions, self.purpose, self.now);
        let mut recent = self.caller.recent_rules.lock();
        let is_valid = |validity: &Validity| decisions.is_valid(validity, purpose, now);
        if let Some(rule) = recent.find(rules, is_valid) {
            decisions.counters.count_hit();
            self.conditions.rest_on(rule.set());
            return true;
        }
        let longest = decisions.longest_validity(now);
        let usual = &mut recent.positions[usize::from(rules.right.verb != Verb::Use)];
        let allows = |rule: &ReviewKey<'_>| decisions.peek(rule, purpose, now) == Some(true);
        let Some((rule, position)) = rules.find_from(*usual, allows) else {
            return false;
        };
        *usual = position;
        recent.add(&rule, || decisions.validity(&rule, longest), is_valid);
        self.conditions.rest_on(rule.set());
        true
    }

    /// Asks about each rule in turn, until the caller has one.
    async fn is_reviewed(&mut self, rules: &GrantRules<'_>) -> Result<bool, Unavailable> {
        // Renew the review that allowed it last time first, so that a narrow grant does not wait
        // for broad denials.
        let mut keys = rules.all();
        keys.sort_by_cached_key(|key| self.authorizer.decisions.last_answer(key) != Some(true));
        let mut inconclusive = None;
        for key in keys {
            match self.ask(&key).await {
                Ok((true, age)) => {
                    self.oldest = self.oldest.max(age);
                    self.conditions.rest_on(key.set());
                    return Ok(true);
                }
                Ok((false, _)) => {}
                // Another authorizer may still allow a narrower question.
                Err(why @ Unavailable::Inconclusive(_)) => inconclusive = Some(why),
                Err(why) => return Err(why),
            }
        }
        inconclusive.map_or(Ok(false), Err)
    }

    async fn ask(&self, key: &ReviewKey<'_>) -> Result<(bool, Age), Unavailable> {
        let Self { authorizer, reviewer, caller, .. } = *self;
        let text = key.text_size();
        let review = |previous: Option<&bool>, sent_at| {
            let kind = if previous == Some(&true) { ReviewKind::KnownAccess } else { self.kind };
            let account = reviewer.account_of(caller);
            let pending =
                PendingReview::new(kind, Some(*caller.user_key()), &account, text, sent_at);
            let reviewer = reviewer.clone();
            let caller = caller.clone();
            let what = key.attributes();
            let allowed_for = authorizer.settings.cache_allowed_for.get();
            let denied_for = authorizer.settings.cache_denied_for.get();
            async move {
                let allowed = reviewer.access(&caller, what, pending?).await?;
                let fresh_for = if allowed { allowed_for } else { denied_for };
                Ok(Verdict { value: allowed, is_permissive: allowed, fresh_for, at_most: None })
            }
        };
        let backend =
            Backend { runtime: reviewer.runtime(), is_failing: &|| reviewer.is_access_failing() };
        let size = DECISION_SIZE + text;
        authorizer.decisions.get(key.stored(), size, self.purpose, backend, review).await
    }
}
