//! What a connection remembers of the caches' answers, so that a warm request consults neither.

use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::Equivalent;

use super::cache::Validity;
use super::caller::Caller;
use super::rules::{GrantRules, OwnedReviewKey, ReviewKey};

/// Enough for `use`, and for each verb that a controller sends.
const MAX_RULES: usize = 12;
/// A rule with longer names is not remembered, since nobody is charged for this memory.
const MAX_RULE_TEXT: usize = 256;

/// The caller of a connection's last request.
#[derive(Default)]
pub struct LastCaller(pub(super) Mutex<Option<(Arc<Caller>, Option<Validity>)>>);

/// The rules that have lately allowed a caller's requests.
#[derive(Default)]
pub struct RecentRules {
    allowing: Vec<(OwnedReviewKey, Validity)>,
    /// The position, among the rules that are tried, of the one that last gave `use`, and of the one
    /// that last gave any other right. With these, a narrow grant costs no more than a broad one.
    pub positions: [usize; 2],
}

impl RecentRules {
    /// One of `rules` that the caller had, if that answer is still valid.
    pub fn find(
        &self,
        rules: &GrantRules<'_>,
        is_valid: impl Fn(&Validity) -> bool,
    ) -> Option<&ReviewKey<'static>> {
        let mut allowing = self.allowing.iter();
        allowing
            .find(|(rule, validity)| rules.include(rule) && is_valid(validity))
            .map(|(rule, _)| &rule.0)
    }

    /// Remembers a rule, if there is room once those that are no longer valid have gone.
    pub fn add(
        &mut self,
        rule: &ReviewKey<'_>,
        validity: impl FnOnce() -> Option<Validity>,
        is_valid: impl Fn(&Validity) -> bool,
    ) {
        self.allowing.retain(|(known, validity)| is_valid(validity) && !rule.equivalent(known));
        if self.allowing.len() < MAX_RULES && rule.text_size() <= MAX_RULE_TEXT {
            self.allowing.extend(validity().map(|validity| (rule.stored(), validity)));
        }
    }
}
