//! Kubernetes Events on a cluster's object, so that `kubectl describe` shows what is wrong.
//!
//! Replicas do not coordinate. An Event's name follows from its condition and the time, so replicas
//! that see the same thing write the same name, and the API server keeps only the first.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::cluster::registry::Cluster;
use crate::model::{Stage, State, Status, WarningReason};
use crate::net::management::{Management, Occurrence};
use crate::util::backoff::jitter;

/// A condition must last this long to get an Event, which hides the brief 401s of a rotation.
const SETTLE: Duration = Duration::from_secs(2);
/// How often a cluster is looked at without a change. Some warnings come with time, and a failed
/// write is retried.
const REVIEW: Duration = Duration::from_mins(1);
/// However a cluster flaps, it gets at most [`PER_WINDOW`] Events in this many seconds.
const WINDOW: i64 = 300;
const PER_WINDOW: usize = 6;
/// Seconds after which a lasting fault is reported again. The API server deletes an Event after an
/// hour.
const REMINDER: i64 = 1800;
/// The pause between any two writes, which spares the API server when a whole fleet goes down.
const PACE: Duration = Duration::from_millis(50);

pub struct Reporter {
    management: Management,
    turn: Mutex<()>,
    is_failing: AtomicBool,
}

#[derive(Clone, Debug, PartialEq)]
struct Condition {
    state: State,
    stage: Option<Stage>,
    warnings: Vec<WarningReason>,
    /// The message of a Secret's fault. A connection's message is left out, since it varies from
    /// try to try.
    fault: Option<String>,
}

/// The Events that this replica has written for one cluster.
#[derive(Default)]
struct ReportHistory {
    last: Option<(Condition, i64)>,
    /// The conditions reported in the same window as the last Event.
    in_window: Vec<Condition>,
    was_ever_well: bool,
    /// The last Event's name was taken before this replica knew the cluster, so a newer Event may
    /// contradict it.
    may_be_outdated: bool,
}

impl Reporter {
    pub fn new(management: Management) -> Self {
        Self { management, turn: Mutex::new(()), is_failing: AtomicBool::new(false) }
    }

    pub(super) async fn report_forever(&self, cluster: &Cluster) {
        let mut history = ReportHistory::default();
        loop {
            let changed = cluster.changed();
            let is_due = {
                let status = cluster.status();
                history.was_ever_well |= Condition::of(&status).is_well();
                !cluster.is_left_out() && history.due(&status, Timestamp::now()).is_some()
            };
            if is_due {
                sleep(SETTLE).await;
                Box::pin(self.report(cluster, &mut history)).await;
            }
            let _ = timeout(jitter(REVIEW), changed).await;
        }
    }

    async fn report(&self, cluster: &Cluster, history: &mut ReportHistory) -> Option<()> {
        let _turn = self.turn.lock().await;
        let status = cluster.status();
        let window = history.due(&status, Timestamp::now()).filter(|_| !cluster.is_left_out())?;
        let object = cluster.spec().meta.object.clone()?;
        let event = event(object, &status, window, history.repeats(&status, window));
        // Write on the control thread, so that the connections which reviews share stay off the
        // probe thread.
        let management = self.management.clone();
        let outcome = self.management.runtime.spawn(management.write_event(event)).await.ok()?;
        match (self.is_failing.swap(outcome.is_err(), Relaxed), outcome) {
            (_, Ok(was_taken)) => history.note(&status, window, was_taken),
            (false, Err(error)) => {
                let error = error.to_string();
                warn!(error, "cannot write Events; allow it, or turn events off");
            }
            (true, Err(_)) => {}
        }
        sleep(PACE).await;
        Some(())
    }
}

impl Condition {
    fn of(status: &Status) -> Self {
        Self {
            state: status.state,
            stage: status.stage,
            warnings: status.warnings.iter().map(|warning| warning.reason).collect(),
            fault: (status.state == State::Invalid).then(|| status.message.clone()),
        }
    }

    fn is_well(&self) -> bool {
        self.state == State::Healthy && self.warnings.is_empty()
    }
}

impl ReportHistory {
    /// The start of the window for which an Event is due, if one is.
    fn due(&self, status: &Status, now: Timestamp) -> Option<i64> {
        let condition = Some(Condition::of(status)).filter(|c| c.state != State::Pending)?;
        let start = |period| now.as_second() / period * period;
        match &self.last {
            // A replica that has just started reports only faults.
            None => (!condition.is_well()).then(|| start(WINDOW)),
            Some((last, at)) if *last == condition => {
                let period = if self.may_be_outdated { WINDOW } else { REMINDER };
                Some(start(period)).filter(|start| start > at && !condition.is_well())
            }
            Some((_, at)) => {
                // Keep a window's last Event for a fault, so that the newest Event never wrongly
                // says that all is well.
                let has_place =
                    self.in_window.len() + usize::from(condition.is_well()) < PER_WINDOW;
                Some(start(WINDOW)).filter(|start| start > at || has_place)
            }
        }
    }

    /// How often this condition has been reported in the window. Replicas that saw the same agree
    /// on it.
    fn repeats(&self, status: &Status, window: i64) -> usize {
        let condition = Condition::of(status);
        let is_same_window = self.last.as_ref().is_some_and(|(_, at)| *at == window);
        self.in_window.iter().filter(|history| is_same_window && **history == condition).count()
    }

    fn note(&mut self, status: &Status, window: i64, was_taken: bool) {
        self.may_be_outdated = was_taken && self.last.is_none() && !self.was_ever_well;
        if self.last.replace((Condition::of(status), window)).is_none_or(|(_, at)| at != window) {
            self.in_window.clear();
        }
        self.in_window.push(Condition::of(status));
    }
}

fn event(object: ObjectReference, status: &Status, window: i64, repeats: usize) -> Occurrence {
    let condition = Condition::of(status);
    let (reason, mut lines) = match (status.state, status.stage, status.warnings.first()) {
        (State::Invalid, ..) => ("ClusterInvalid".into(), vec![status.message.clone()]),
        (_, Some(stage), _) => {
            ("ClusterUnhealthy".into(), vec![format!("at stage {stage}: {}", status.message)])
        }
        (_, _, Some(warning)) => (warning.reason.to_string(), Vec::new()),
        _ => ("ClusterHealthy".into(), vec![status.message.clone()]),
    };
    lines.extend(status.warnings.iter().map(|warning| warning.message.clone()));
    let key =
        format!("{} {:?} {condition:?} {window}{}", status.id, object.uid, "+".repeat(repeats));
    let message = format!("{}: {}", status.id, lines.join("; "));
    Occurrence { object, key, is_warning: !condition.is_well(), reason, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times at which Events are written for a cluster that is looked at every ten seconds.
    fn events(seconds: i64, is_up: impl Fn(i64) -> bool) -> Vec<(i64, bool)> {
        let mut history = ReportHistory::default();
        let look = |now: i64| {
            let state = if is_up(now) { State::Healthy } else { State::Unhealthy };
            let status = Status { state, ..Status::default() };
            let window = history.due(&status, Timestamp::from_second(now).unwrap())?;
            history.note(&status, window, false);
            Some((now, is_up(now)))
        };
        (0..seconds).step_by(10).filter_map(look).collect()
    }

    #[test]
    fn a_lasting_fault_is_told_again_before_it_is_forgotten_and_lasting_health_never() {
        assert_eq!(events(4000, |_| true), []);
        assert_eq!(events(4000, |now| now < 50), [(50, false), (1800, false), (3600, false)]);
    }

    #[test]
    fn flapping_gives_few_events_and_the_last_one_ends_up_true() {
        let flapping = |now| now < 200 && now % 20 == 0;
        let first = [(10, false), (20, true), (30, false), (40, true), (50, false)];
        assert_eq!(events(900, flapping), first);
        let recovering = |now| now >= 200 || now % 20 == 0;
        assert_eq!(events(900, recovering), [&first[..], &[(300, true)]].concat());
    }

    #[test]
    fn a_new_replica_whose_event_exists_already_tells_it_once_more() {
        let mut history = ReportHistory::default();
        let status = Status { state: State::Invalid, ..Status::default() };
        let due = |history: &ReportHistory, now| {
            history.due(&status, Timestamp::from_second(now).unwrap())
        };
        history.note(&status, 0, true);
        assert_eq!([299, 300].map(|now| due(&history, now)), [None, Some(300)]);
        history.note(&status, 300, true);
        assert_eq!(due(&history, 600), None);
    }
}
