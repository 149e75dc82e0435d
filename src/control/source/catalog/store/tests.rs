//! The store keeps no time itself: it says how long to pause, and is told when that is over.

use super::*;

struct Rig {
    store: SecretStore,
    name: SecretRef,
    user: ClusterId,
}

fn found(version: &str) -> ReadOutcome {
    let secret = Secret::new(version.into(), &Default::default(), []);
    ReadOutcome::Found(Box::new(secret), Some(version.into()))
}

fn failed() -> ReadOutcome {
    ReadOutcome::Failed("500".into())
}

impl Rig {
    /// One cluster refers to one Secret, whose first read is in flight.
    fn reading() -> Self {
        let name = SecretRef::new("a", "s").unwrap();
        let user = ClusterId::parse("capi/a/c").unwrap();
        let mut store = SecretStore::default();
        store.refer(&user, &[], std::slice::from_ref(&name));
        assert_eq!(store.next_read().as_ref(), Some(&name));
        Self { store, name, user }
    }

    fn holding(version: &str) -> Self {
        let mut rig = Self::reading();
        rig.settle(found(version));
        rig
    }

    fn see(&mut self, version: Option<&str>) {
        self.store.note_version(&self.name, version.map(Into::into));
    }

    fn settle(&mut self, outcome: ReadOutcome) -> Settled {
        self.store.settle(&self.name, outcome)
    }

    fn starts_a_read(&mut self) -> bool {
        self.store.next_read().is_some()
    }

    /// Fails the read in flight, and starts the next.
    fn fail_and_retry(&mut self) -> Settled {
        let settled = self.settle(failed());
        self.store.retry(&self.name);
        assert!(self.starts_a_read());
        settled
    }

    fn content(&self) -> Option<Result<String, FaultKind>> {
        let content = self.store.get(&self.name)?;
        Some(content.map(|secret| secret.name.clone()).map_err(|fault| fault.kind))
    }
}

#[test]
fn a_read_that_races_an_update_is_repeated_unless_it_got_that_version() {
    for (got, is_repeated) in [("1", true), ("2", false)] {
        let mut rig = Rig::reading();
        rig.see(Some("2"));
        assert!(!rig.starts_a_read(), "two reads of one Secret are in flight");
        assert_eq!(rig.settle(found(got)).changed, [rig.user.clone()]);
        assert_eq!(rig.starts_a_read(), is_repeated);
    }
}

#[test]
fn a_version_that_is_held_is_not_read_again() {
    let mut rig = Rig::holding("1");
    rig.see(Some("1"));
    assert!(!rig.starts_a_read());
    rig.store.want_first(&rig.name);
    assert!(rig.starts_a_read());
    assert_eq!(rig.settle(found("1")).changed, []);
}

#[test]
fn a_deletion_wins_over_the_read_that_it_races_even_if_no_later_read_works() {
    for last in [ReadOutcome::Absent, failed(), ReadOutcome::Denied("403".into())] {
        let mut rig = Rig::reading();
        rig.see(None);
        rig.settle(found("1"));
        assert!(rig.starts_a_read());
        rig.settle(last);
        assert_eq!(rig.content(), Some(Err(FaultKind::Withdrawn)));
    }
}

#[test]
fn a_relist_reads_again_only_what_it_does_not_confirm() {
    for (namespace, mention, is_read) in
        [("a", Some("1"), false), ("a", Some("2"), true), ("a", None, true), ("other", None, false)]
    {
        let mut rig = Rig::holding("1");
        rig.store.begin_list(Some(namespace));
        if mention.is_some() {
            rig.see(mention);
        }
        rig.store.end_list(Some(namespace));
        assert_eq!(rig.starts_a_read(), is_read, "{namespace} {mention:?}");
    }
}

#[test]
fn a_read_that_a_relist_may_have_outdated_is_repeated() {
    let mut rig = Rig::reading();
    rig.store.begin_list(None);
    rig.store.end_list(None);
    rig.settle(found("1"));
    assert!(rig.starts_a_read());
}

#[test]
fn a_secret_that_keeps_failing_is_retried_ever_more_slowly_and_reported_at_the_third_try() {
    let mut rig = Rig::reading();
    let tries = Vec::from_iter((0..4).map(|_| (rig.fail_and_retry(), rig.content().is_some())));
    let reported =
        Vec::from_iter(tries.iter().map(|(settled, known)| (settled.changed.len(), *known)));
    assert_eq!(reported, [(0, false), (0, false), (1, true), (0, true)]);
    assert!(tries.is_sorted_by(|(a, _), (b, _)| a.retry_after < b.retry_after));
    assert_eq!(rig.content(), Some(Err(FaultKind::Unread)));
    rig.settle(found("1"));
    assert_eq!(rig.content(), Some(Ok("1".into())));
}

#[test]
fn giving_up_reports_only_a_secret_that_has_failed() {
    let mut rig = Rig::reading();
    assert_eq!(rig.store.give_up_on_failing(), []);
    rig.fail_and_retry();
    assert_eq!(rig.store.give_up_on_failing(), [rig.user.clone()]);
}

#[test]
fn what_is_held_stays_in_use_while_reads_fail_and_is_said_to_be_outdated() {
    let mut rig = Rig::holding("1");
    rig.see(Some("2"));
    assert!(rig.starts_a_read());
    for _ in 0..ATTEMPTS {
        assert_eq!(rig.store.why_outdated(&rig.name), None);
        rig.fail_and_retry();
    }
    assert_eq!(rig.content(), Some(Ok("1".into())));
    assert!(rig.store.why_outdated(&rig.name).is_some());
    assert_eq!(rig.settle(found("1")).changed.len(), 1);
    assert_eq!(rig.store.why_outdated(&rig.name), None);
}

#[test]
fn a_secret_that_nothing_refers_to_is_forgotten_once_its_read_ends() {
    let mut rig = Rig::reading();
    rig.store.refer(&rig.user, std::slice::from_ref(&rig.name), &[]);
    assert_eq!(rig.settle(found("1")).changed, []);
    assert!(rig.store.held.is_empty());
}
