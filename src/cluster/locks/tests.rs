use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::api::DynamicObject;
use lab::fixtures::merged;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use super::counts::DeletionCounts;
use super::*;
use crate::model::{ClusterId, Identity, Labels, LockLevel};

fn object(namespace: &str, name: &str, spec: &Value) -> DynamicObject {
    let metadata = json!({"namespace": namespace, "name": name});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn lock(namespace: &str, name: &str, spec: &Value) -> DynamicObject {
    object(namespace, name, &merged(json!({"reason": "why"}), spec))
}

fn listed() -> LockSet {
    LockSet::new("own", &[])
}

fn names_on(set: &mut LockSet, id: &str) -> Vec<String> {
    let locks = set.of_cluster(&ClusterId::parse(id).unwrap(), &Labels::new());
    locks.statuses().iter().map(|status| status.name.clone()).collect()
}

fn budget(patch: &Value) -> BudgetSpec {
    let spec = json!({"maxClusters": 2, "window": "10m", "action": "Lock", "exceptResources": []});
    spec_of(&object("own", "budget", &merged(spec, patch))).unwrap()
}

fn add(
    counts: &mut DeletionCounts,
    spec: &BudgetSpec,
    user: &str,
    cluster: &str,
    minute: u64,
) -> CountVerdict {
    let deletion = Deletion { user: user.into(), cluster: cluster.into() };
    counts.add(&deletion, spec, Timestamp::UNIX_EPOCH + Duration::from_mins(minute))
}

/// A group shares its name with a resource, since the index keeps both in one table.
const PEOPLE: &[&str] = &["a", "b", "pods"];
const RESOURCES: &[&str] = &["pods", "pods/exec", "secrets", "leases.coordination.k8s.io", "*"];
const LEVELS: &[LockLevel] = &[LockLevel::Deletions, LockLevel::Writes, LockLevel::All];

fn any_lock() -> impl Strategy<Value = Arc<Lock>> {
    let some = |names| subsequence(names, 0..=2);
    (some(PEOPLE), some(PEOPLE), some(PEOPLE), some(RESOURCES), select(LEVELS)).prop_map(
        |(users, groups, except, resources, level)| {
            let spec = json!({"users": users, "groups": groups, "exceptGroups": except, "resources": resources, "level": level});
            Lock::read(&lock("own", "any", &spec)).unwrap().into()
        },
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_index_finds_a_lock_whenever_a_scan_of_all_would(
        locks in prop::collection::vec(any_lock(), 0..4),
        (user, groups) in (select(PEOPLE), subsequence(PEOPLE, 0..=2)),
        (level, resource, is_election_verb) in (select(LEVELS), select(RESOURCES), any::<bool>()),
    ) {
        let groups = groups.into_iter().map(String::from).collect();
        let caller = Identity { user: user.into(), groups, ..Identity::default() };
        let act = Act { level, resource, is_election_verb };
        let is_stopped = locks.iter().any(|lock| lock.stops(&caller, act));
        let index = ClusterLocks::new(locks, Vec::new());
        prop_assert_eq!(index.stopping(&caller, act).is_some(), is_stopped);
    }
}

#[test]
fn a_list_lifts_only_the_locks_that_it_covers_and_lacks() {
    let mut set = listed();
    for (namespace, name) in [("own", "x"), ("a", "kept"), ("a", "gone"), ("b", "other")] {
        set.put(BrakeKind::Lock, &lock(namespace, name, &json!({})));
    }
    set.set_listed(BrakeKind::DeletionBudget, "", |_| false);
    set.set_listed(BrakeKind::Lock, "a", |key| key.name == "kept");
    assert_eq!(names_on(&mut set, "capi/a/c"), ["own/x", "a/kept"]);
    assert_eq!(names_on(&mut set, "capi/b/c"), ["own/x", "b/other"]);
    assert_eq!(names_on(&mut set, "capi/own/c"), ["own/x"]);
}

#[test]
fn an_object_that_is_read_again_unchanged_concerns_no_cluster() {
    let mut set = listed();
    set.put(BrakeKind::Lock, &lock("a", "x", &json!({})));
    let is_concerned = set.take_changes().unwrap();
    assert_eq!(
        ["capi/a/c", "capi/b/c"].map(|id| is_concerned(&ClusterId::parse(id).unwrap())),
        [true, false]
    );
    set.put(BrakeKind::Lock, &lock("a", "x", &json!({})));
    assert!(set.take_changes().is_none());
}

#[test]
fn an_object_that_cannot_be_used_locks_its_namespace_and_no_other() {
    let mut set = listed();
    set.put(BrakeKind::Lock, &lock("a", "odd", &json!({"level": "newer", "users": ["one"]})));
    for number in 0..1001 {
        set.put(BrakeKind::Lock, &lock("b", &format!("n{number:04}"), &json!({"users": ["one"]})));
    }
    let read = Act { level: LockLevel::All, resource: "pods", is_election_verb: false };
    let mut reason = |id| {
        let locks = set.of_cluster(&ClusterId::parse(id).unwrap(), &Labels::new());
        locks.stopping(&Identity::default(), read).map(|lock| lock.status.reason.clone())
    };
    assert!(reason("capi/a/c").unwrap().contains("unknown variant `newer`"));
    assert!(reason("capi/b/c").unwrap().contains("over 1000 locks and budgets"));
    assert_eq!(reason("capi/c/c"), None);
}

#[test]
fn a_cluster_counts_once_and_for_one_window() {
    let (spec, mut counts) = (budget(&json!({})), DeletionCounts::default());
    for (user, cluster, minute, verdict) in [
        ("a", "1", 0, CountVerdict::Within),
        ("a", "2", 5, CountVerdict::Within),
        ("a", "1", 9, CountVerdict::Within),
        ("a", "3", 9, CountVerdict::Over),
        ("b", "3", 9, CountVerdict::Within),
        ("a", "3", 10, CountVerdict::Within),
        ("a", "1", 14, CountVerdict::Over),
        // A replica whose clock is behind.
        ("a", "1", 4, CountVerdict::Over),
    ] {
        assert_eq!(
            add(&mut counts, &spec, user, cluster, minute),
            verdict,
            "{user} {cluster} {minute}"
        );
    }
}

#[test]
fn one_namespace_cannot_fill_a_budget_for_another() {
    let entry =
        |n| json!({"user": format!("u{n}"), "cluster": "capi/a/c", "at": Timestamp::UNIX_EPOCH});
    let mut counts =
        serde_json::from_value(json!({"deletions": Vec::from_iter((0..2500).map(entry))})).unwrap();
    let spec = budget(&json!({}));
    assert_eq!(add(&mut counts, &spec, "new", "capi/a/c", 1), CountVerdict::Full);
    assert_eq!(add(&mut counts, &spec, "new", "capi/b/c", 1), CountVerdict::Within);
    assert_eq!(add(&mut counts, &spec, "new", "capi/a/c", 10), CountVerdict::Within);
}
