use std::collections::HashMap;
use std::sync::atomic::AtomicBool;

use http::{HeaderMap, Method};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::*;
use crate::cluster::registry::Cluster;
use crate::proxy::access::{Authority, Recheck};
use crate::testing::fixtures::{self, kubeconfig_of};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);
const WATCH: (&str, &str) = ("/api/v1/pods", "watch=true");
const LIST: (&str, &str) = ("/api/v1/pods", "");

struct Rig {
    streams: &'static InFlightTables,
    cluster: Arc<Cluster>,
    authority: Arc<Scripted>,
}

/// Confirms every stream but those of the users that it has an answer for.
#[derive(Default)]
struct Scripted {
    /// `None` is an answer that never comes.
    answers: Mutex<HashMap<&'static str, Option<Recheck>>>,
    is_failing: AtomicBool,
}

fn refused() -> Recheck {
    Recheck::Refused(Failure::Forbidden.because(""))
}

impl Authority for Scripted {
    async fn recheck(&self, grant: &Grant, _: &Cluster) -> Recheck {
        let answer = self.answers.lock().get(grant.caller().identity().user.as_str()).cloned();
        match answer {
            None => Recheck::Confirmed,
            Some(Some(answer)) => answer,
            Some(None) => std::future::pending().await,
        }
    }

    fn are_reviews_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }
}

impl Rig {
    fn new(settings: &Value) -> Self {
        let config = fixtures::config(settings);
        let spec = fixtures::spec(&[kubeconfig_of("https://api.example", "token")]);
        let streams =
            InFlightTables::new(&config, fixtures::budget(&config), Traffic::new(0).into());
        let streams = &*Box::leak(Box::new(streams));
        let rig =
            Self { streams, cluster: fixtures::cluster(&config, spec), authority: Arc::default() };
        let authority = rig.authority.clone();
        tokio::spawn(async move { streams.supervise(&*authority).await });
        rig
    }

    fn unanswered(&self, user: &str, (path, query): (&str, &str)) -> Admission {
        let request = ApiRequest::parse(&Method::GET, path, query, &HeaderMap::new()).unwrap();
        let cluster = ClusterView::of(&self.cluster);
        self.streams.enter(Grant::assumed(user, request), &self.cluster.id, cluster).unwrap()
    }

    fn open(&self, user: &str, target: (&str, &str)) -> Admission {
        let guard = self.unanswered(user, target);
        guard.open.set_answered(Cow::Owned(self.cluster.generations().remove(0)));
        guard
    }

    fn answer(&self, user: &'static str, answer: Option<Recheck>) {
        self.authority.answers.lock().insert(user, answer);
    }
}

/// The whole seconds until the stream gets this order, unless that takes an hour.
async fn until(order: Order, guard: &Admission) -> Option<u64> {
    let began = Instant::now();
    let given = timeout(HOUR, guard.open.interrupt.given(order)).await;
    given.ok().map(|()| began.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_reset_once_its_caller_has_read_nothing_for_the_stall_timeout() {
    let rig = Rig::new(&json!({"timeouts": {"stall": "20s"}}));
    let slow = rig.open("ann", LIST);
    let quiet = rig.open("ann", WATCH);
    for _ in 0..5 {
        slow.open.set_waiting_for_caller(true);
        sleep(19 * SECOND).await;
    }
    assert_eq!(until(Order::Abort, &slow).await, Some(1));
    assert_eq!(until(Order::Finish, &quiet).await, None);
}

#[tokio::test(start_paused = true)]
async fn only_the_wait_for_headers_has_a_deadline_and_not_behind_a_proxy_subresource() {
    let rig = Rig::new(&json!({"upstream": {"responseTimeout": "40s"}}));
    let workload = rig.unanswered("ann", ("/api/v1/nodes/n/proxy/poll", ""));
    assert_eq!(until(Order::Finish, &rig.unanswered("ann", LIST)).await, Some(40));
    assert_eq!(until(Order::Finish, &workload).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_revoked_stream_is_asked_to_finish_at_the_next_recheck_and_only_then_reset() {
    for (interval, expected) in [("3s", Some(3)), ("2h", None)] {
        let rig = Rig::new(&json!({"authorization": {"recheckInterval": interval}}));
        let watch = rig.open("ann", WATCH);
        rig.answer("ann", Some(refused()));
        assert_eq!(until(Order::Finish, &watch).await, expected);
        if expected.is_some() {
            assert_eq!(watch.open.why_ended().failure, Failure::Forbidden);
            assert_eq!(until(Order::Abort, &watch).await, Some(2));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_spreads_the_watches_over_its_period_and_leaves_other_streams() {
    let rig = Rig::new(&json!({}));
    let watches = Vec::from_iter((0..400).map(|_| rig.open("ann", WATCH)));
    let list = rig.open("ann", LIST);
    let ended =
        || watches.iter().filter(|watch| watch.open.interrupt.is_given(Order::Finish)).count();
    rig.streams.drain(100 * SECOND);
    sleep(50 * SECOND).await;
    assert!((100..300).contains(&ended()), "{} have ended", ended());
    sleep(51 * SECOND).await;
    assert_eq!(ended(), 400);
    assert_eq!(until(Order::Finish, &list).await, None);
}

#[tokio::test(start_paused = true)]
async fn watches_leave_a_retired_pool_within_the_period_and_other_streams_stay() {
    let rig = Rig::new(&json!({"upstream": {"retireOver": "30s"}}));
    let watch = rig.open("ann", WATCH);
    let list = rig.open("ann", LIST);
    rig.cluster.generations()[0].pool.retire();
    assert!(until(Order::Finish, &watch).await.unwrap() <= 30);
    assert_eq!(until(Order::Finish, &list).await, None);
}

#[tokio::test(start_paused = true)]
async fn an_outage_ends_a_stream_only_when_its_last_confirmation_is_too_old() {
    let rig = Rig::new(&json!({"management": {"staleAnswersFor": "5m"}}));
    let watch = rig.open("ann", WATCH);
    sleep(HOUR + SECOND).await;
    // A stale answer confirms nothing, and then the cache evicts it.
    rig.answer("ann", Some(Recheck::Stale));
    sleep(100 * SECOND).await;
    rig.answer("ann", Some(Recheck::Unanswered(Failure::AuthUnavailable.because(""))));
    assert_eq!(until(Order::Finish, &watch).await, Some(199));
}

#[tokio::test(start_paused = true)]
async fn a_user_whose_reviews_never_end_loses_its_streams_and_delays_no_other_users_check() {
    let rig = Rig::new(&json!({"authorization": {"recheckInterval": "10s"}}));
    let stuck = Vec::from_iter((0..100).map(|_| rig.open("ann", WATCH)));
    let other = rig.open("bob", WATCH);
    rig.answer("ann", None);
    sleep(15 * SECOND).await;
    rig.answer("bob", Some(refused()));
    assert_eq!(until(Order::Finish, &other).await, Some(5));
    assert_eq!(until(Order::Finish, &stuck[99]).await, Some(20));
}

#[tokio::test(start_paused = true)]
async fn a_check_that_is_put_off_ends_a_stream_only_at_the_deadline() {
    let rig = Rig::new(&json!({"authorization": {"recheckInterval": "10s"}}));
    let watch = rig.open("ann", WATCH);
    rig.answer("ann", Some(Recheck::Postponed));
    assert_eq!(until(Order::Finish, &watch).await, Some(40));
}

#[tokio::test(start_paused = true)]
async fn slow_checks_end_no_stream_while_reviews_are_failing() {
    let rig = Rig::new(&json!({}));
    let watch = rig.open("ann", WATCH);
    rig.answer("ann", None);
    rig.authority.is_failing.store(true, Relaxed);
    assert_eq!(until(Order::Finish, &watch).await, None);
}
