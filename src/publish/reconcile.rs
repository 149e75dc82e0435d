//! One round for one cluster: makes each target's pointer match the view.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use smart_default::SmartDefault;
use tokio::time::Instant;
use tracing::{info, warn};

use super::evidence::{Evidence, check_interval};
use super::objects::{PointerChange, describe, namesake, published_for};
use super::plan::PointerPlan;
use super::rebuild::{ABSENCE, served_uid};
use super::report::{PointerState, RaisedGauges};
use super::view::{TargetView, ViewSnapshot, is_current};
use super::writer::{Mode, PointerWriter};
use super::{Forecast, Publisher};
use crate::cluster::pointer::PointerReader;
use crate::config::{Form, PublishTarget};
use crate::model::{ClusterId, Status, names};
use crate::net::management::CallError;
use crate::util::backoff::Backoff;

const OVER_BUDGET: &str = "prune.maxPerHour is used up";
const HAS_FINALIZER: &str =
    "it has a finalizer, and a manager may uninstall from a cluster that is terminating";

pub struct Round<'a> {
    publisher: &'a Publisher,
    id: &'a ClusterId,
    snapshot: &'a ViewSnapshot<'a>,
    writer: PointerWriter<'a>,
}

/// What a cluster's loop keeps between rounds, by the target's name.
#[derive(Default)]
pub struct Memory(HashMap<String, TargetMemory>);

#[derive(SmartDefault)]
struct TargetMemory {
    evidence: Evidence,
    /// The state that the last look at the evidence gave, if the pointer is not selected.
    pruning: Option<RoundOutcome>,
    /// The last status that the proxy confirmed, or that the pointer already matched.
    confirmed: Option<Rc<Status>>,
    /// When the SveltosCluster of a rebuilt cluster was first seen to be gone.
    absent_since: Option<Instant>,
    #[default(Backoff::new(Duration::from_millis(500), Duration::from_secs(30)))]
    backoff: Backoff,
    retry_at: Option<Instant>,
    reported: Option<(RoundOutcome, RaisedGauges)>,
}

/// A pointer's state, and the reason for any but `Current`.
type RoundOutcome = (PointerState, String);

/// Why a round stopped short for one target. It is tried again.
enum RoundStop {
    /// The view is behind the management cluster, which is no fault.
    Outdated,
    Fault(RoundOutcome),
}

impl<'a> Round<'a> {
    pub fn new(
        publisher: &'a Publisher,
        mode: &'a Mode,
        id: &'a ClusterId,
        snapshot: &'a ViewSnapshot<'a>,
    ) -> Self {
        let writer = PointerWriter { publisher, mode, id, done: Vec::new() };
        Self { publisher, id, snapshot, writer }
    }

    /// Returns whether anything was written.
    pub async fn run(mut self, memory: &mut Memory) -> bool {
        let mut former = std::mem::take(&mut memory.0);
        for view @ TargetView { target, .. } in &self.snapshot.targets {
            let mut record = former.remove(&target.name).unwrap_or_default();
            record.retry_at = None;
            let result = self.reconcile(view, &mut record).await;
            match result {
                Ok(_) => record.backoff.reset(),
                Err(_) => record.retry_at = Some(Instant::now() + record.backoff.step()),
            }
            if let Ok(outcome) | Err(RoundStop::Fault(outcome)) = result {
                self.report(target, outcome, &mut record);
            }
            memory.0.insert(target.name.clone(), record);
        }
        !self.writer.done.is_empty()
    }

    pub async fn forecast(mut self, forecast: &mut Forecast) {
        for view in &self.snapshot.targets {
            let result = self.reconcile(view, &mut TargetMemory::default()).await;
            let line = |text: &str| format!("{}: {}: {text}", view.target.name, self.id);
            forecast.lines.extend(self.writer.done.drain(..).map(|write| line(&write)));
            match result {
                Ok((
                    PointerState::Current | PointerState::Pruning | PointerState::Rebuilding,
                    _,
                ))
                | Err(RoundStop::Outdated) => {}
                Ok((_, reason)) => forecast.lines.push(line(&reason)),
                Err(RoundStop::Fault((_, reason))) => forecast.faults.push(line(&reason)),
            }
        }
    }

    async fn reconcile(
        &mut self,
        view: &'a TargetView<'_>,
        record: &mut TargetMemory,
    ) -> Result<RoundOutcome, RoundStop> {
        let status = self.snapshot.status.as_ref().filter(|_| view.target.trusts(self.id));
        let plan = status.and_then(|status| self.plan(view, status));
        // A sync that drops the hand-over label may drop those that select the cluster too.
        let is_paused = plan.as_ref().is_some_and(PointerPlan::has_lost_hand_over);
        if view.is_selected || self.snapshot.is_blind || is_paused {
            (record.evidence, record.pruning) = Default::default();
        } else if record.evidence.is_check_due() {
            record.pruning = match self.prune(view, record).await {
                Ok(None) => return Ok((PointerState::Pruning, "it has been deleted".into())),
                Ok(Some(outcome)) | Err(RoundStop::Fault(outcome)) => Some(outcome),
                Err(RoundStop::Outdated) => {
                    record.evidence.next_check = None;
                    return Err(RoundStop::Outdated);
                }
            };
        }
        let updated = if status.is_some() {
            self.update(view, &plan.ok_or(RoundStop::Outdated)?, record).await?
        } else {
            (PointerState::Stale, "it stays as it is, since the fleet cannot be watched".into())
        };
        Ok(record.pruning.clone().unwrap_or(updated))
    }

    /// Asks the proxy about a pointer that is not selected. Returns `None` if it was deleted.
    async fn prune(
        &mut self,
        view: &TargetView<'_>,
        record: &mut TargetMemory,
    ) -> Result<Option<RoundOutcome>, RoundStop> {
        let target = view.target;
        let evidence = match self.publisher.fleet.look_up(self.id).await {
            Ok(None) => Ok("the cluster is gone"),
            Ok(Some(_)) if !target.trusts(self.id) => {
                Err("the target no longer trusts the cluster's source or namespace".into())
            }
            Ok(Some(status)) if !is_current(&status) => Err("the cluster's source is down".into()),
            Ok(Some(status)) if target.label_selector.matches(&status.labels) => {
                Err("the fleet watch does not show the cluster yet".into())
            }
            Ok(Some(_)) => Ok("the cluster's labels no longer match"),
            Err(cause) => Err(format!("the proxy does not show the cluster: {cause}")),
        };
        let after = self.publisher.config.prune.after;
        let is_dry_run = matches!(self.writer.mode, Mode::DryRun { .. });
        let has_lasted = record.evidence.observe(evidence.is_ok(), after.get()) || is_dry_run;
        let reason = match evidence {
            Ok(reason) => format!("{reason}, and prune.after is {}", String::from(after)),
            Err(cause) => {
                let why = format!("it is not deleted, since {cause}");
                return Ok(Some((PointerState::Stale, why)));
            }
        };
        let held = |cause| {
            (PointerState::DeletionHeld, format!("its deletion is held back, since {cause}"))
        };
        if !has_lasted {
            return Ok(Some((PointerState::Pruning, reason)));
        }
        if view.has_finalizer() {
            return Ok(Some(held(HAS_FINALIZER)));
        }
        let deletions = view
            .existing()
            .rev()
            .map(|old| PointerChange::Delete { old: old.clone(), reason: reason.clone() });
        let deletions = &Vec::from_iter(deletions);
        // What is left of a pointer whose deletion was cut short has been counted already.
        if view.objects.iter().flatten().last().is_some_and(Option::is_none) {
            return Ok(self.writer.write(target, deletions).await.map(|()| None)?);
        }
        let is_deleted = self.writer.write_within_budget(target, deletions).await?;
        Ok((!is_deleted).then(|| held(OVER_BUDGET)))
    }

    async fn update(
        &mut self,
        view: &TargetView<'_>,
        plan: &PointerPlan<'_>,
        record: &mut TargetMemory,
    ) -> Result<RoundOutcome, RoundStop> {
        let PointerPlan { target, status, .. } = *plan;
        if !view.has_pointer() {
            self.refuse_second_pointer(target).await?;
            // A restore may have taken the pointer, and the cluster with it.
            record.confirmed = None;
        }
        let held = match self.rebuild(view, plan, record).await? {
            Some(outcome @ (PointerState::Rebuilding, _)) => return Ok(outcome),
            held => held,
        };
        let writes = self.writes(view, plan, &BTreeSet::new()).await?;
        if !writes.is_empty() {
            self.confirm(status, record).await?;
        } else if held.is_none() && record.confirmed.is_none() {
            // The pointer matches this status, so repairing it from the status undoes no newer change.
            record.confirmed = Some(status.clone());
        }
        let dropped = plan.labels_dropped_by_configuration();
        if dropped.is_empty() {
            self.writer.write(target, &writes).await?;
        } else if !self.writer.write_within_budget(target, &writes).await? {
            let writes = self.writes(view, plan, &dropped).await?;
            self.writer.write(target, &writes).await?;
            self.look_again_later(record);
            let labels = Vec::from_iter(dropped).join(", ");
            let why = format!("it keeps the labels {labels}, since {OVER_BUDGET}");
            return Ok((PointerState::LabelsHeld, why));
        }
        let label = names::HANDED_OVER;
        Ok(if let Some(held) = held {
            held
        } else if plan.has_lost_hand_over() {
            let remedy = "set it to true, or to pending to move the cluster back";
            (PointerState::Paused, format!("the cluster has lost {label}=true; {remedy}"))
        } else if plan.withholds_labels() {
            let why = format!("it gets no copied label until the cluster has {label}=true");
            (PointerState::Withheld, why)
        } else {
            (PointerState::Current, String::new())
        })
    }

    /// Fails unless the status is the newest. The watch may be on a replica that lags behind the one
    /// whose status the pointer has.
    async fn confirm(
        &self,
        status: &Rc<Status>,
        record: &mut TargetMemory,
    ) -> Result<(), RoundStop> {
        let is_same = |other: &Status| {
            (&other.labels, &other.restrictions, served_uid(other))
                == (&status.labels, &status.restrictions, served_uid(status))
        };
        if record.confirmed.as_deref().is_some_and(is_same) {
            return Ok(());
        }
        let stale =
            |cause| RoundStop::Fault((PointerState::Stale, format!("it stays as it is: {cause}")));
        let newest = self.publisher.fleet.look_up(self.id).await.map_err(stale)?;
        if !newest.as_ref().is_some_and(is_same) {
            return Err(RoundStop::Outdated);
        }
        record.confirmed = Some(status.clone());
        Ok(())
    }

    /// Takes the next step in making a rebuilt cluster's SveltosCluster anew, if one is to be taken
    /// before the usual writes.
    async fn rebuild(
        &mut self,
        view: &TargetView<'_>,
        plan: &PointerPlan<'_>,
        record: &mut TargetMemory,
    ) -> Result<Option<RoundOutcome>, RoundStop> {
        let Some(pointer) = plan.sveltos_pointer().filter(|_| view.is_selected) else {
            return Ok(None);
        };
        let rebuilding = (PointerState::Rebuilding, "its cluster has been rebuilt".to_owned());
        if pointer.cluster.is_none() && pointer.kept().is_some() {
            let due = *record.absent_since.get_or_insert_with(Instant::now) + ABSENCE;
            record.retry_at = Some(due).filter(|due| Instant::now() < *due);
            return Ok(record.retry_at.map(|_| rebuilding));
        }
        record.absent_since = None;
        let Some(removal) = pointer.removal(plan.status) else { return Ok(None) };
        self.confirm(plan.status, record).await?;
        let cause = if view.has_finalizer() {
            HAS_FINALIZER
        } else if plan.are_restrictions_unknown() {
            "the cluster's restrictions are not known"
        } else if pointer.kept().is_some() {
            // A removal that was cut short has been counted already.
            self.writer.write(view.target, &removal).await?;
            return Ok(Some(rebuilding));
        } else if self.writer.write_within_budget(view.target, &removal).await? {
            return Ok(Some(rebuilding));
        } else {
            OVER_BUDGET
        };
        self.look_again_later(record);
        let reason =
            format!("its cluster has been rebuilt, and it is not made again, since {cause}");
        Ok(Some((PointerState::DeletionHeld, reason)))
    }

    fn look_again_later(&self, record: &mut TargetMemory) {
        let pause = check_interval(self.publisher.config.prune.after.get());
        record.retry_at = Some(Instant::now() + pause);
    }

    /// The plan's writes, if each name that they need is free. Every name is checked before any is
    /// used, since half a pointer would join up with somebody else's other half.
    async fn writes(
        &self,
        view: &TargetView<'_>,
        plan: &PointerPlan<'_>,
        held: &BTreeSet<String>,
    ) -> Result<Vec<PointerChange>, RoundStop> {
        let writes = plan.writes(held, Timestamp::now());
        let mut writes = writes.map_err(|why| RoundStop::Fault((PointerState::Failed, why)))?;
        writes.retain(|write| view.is_selected || !matches!(write, PointerChange::Create(_)));
        for write in &writes {
            let PointerChange::Create(new) = write else { continue };
            let Some(found) = namesake(&self.publisher.management, new).await? else { continue };
            if published_for(&view.target.name, &found).as_ref() == Some(self.id) {
                return Err(RoundStop::Outdated);
            }
            let why = format!("{} exists, and was not published for it", describe(new));
            return Err(RoundStop::conflict(why));
        }
        Ok(writes)
    }

    async fn refuse_second_pointer(&self, target: &PublishTarget) -> Result<(), RoundStop> {
        if target.form == Form::Sveltos {
            self.refuse_second_sveltos_pointer(target)?;
        }
        let in_the_way = self.publisher.leftover_in_the_way(target, self.id).await?;
        in_the_way.map_or(Ok(()), |why| Err(RoundStop::conflict(why)))
    }

    /// One Sveltos sees all namespaces, so two pointers would make it deploy twice. The target that
    /// has one keeps it, and otherwise the first gets it.
    fn refuse_second_sveltos_pointer(&self, target: &PublishTarget) -> Result<(), RoundStop> {
        if self.snapshot.is_any_sveltos_unlisted {
            return Err(RoundStop::Outdated);
        }
        let all = self.snapshot.targets.iter().filter(|other| other.target.form == Form::Sveltos);
        match all.min_by_key(|other| !other.has_pointer()).map(|first| &first.target.name) {
            Some(first) if *first != target.name => Err(RoundStop::conflict(format!(
                "Sveltos has the cluster through the target {first}"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns `None` if the target's pointers have not been listed.
    fn plan(&self, view: &'a TargetView<'_>, status: &'a Rc<Status>) -> Option<PointerPlan<'a>> {
        let target = view.target;
        let reader = PointerReader {
            address: self.publisher.address.clone(),
            tls_server_name: None,
            ca: self.snapshot.ca.as_deref().map(Into::into),
            ca_file: None,
            token_file: target.token_file.as_deref().unwrap_or(names::POD_TOKEN_FILE).into(),
            service_account: target.service_account.clone(),
        };
        Some(PointerPlan { target, reader, id: self.id, status, objects: view.objects.as_deref()? })
    }

    fn report(&self, target: &PublishTarget, outcome: RoundOutcome, record: &mut TargetMemory) {
        if record.reported.as_ref().is_some_and(|(former, _)| *former == outcome) {
            return;
        }
        let (state, reason) = &outcome;
        let (name, _) = state.labels();
        match state {
            PointerState::Current => {}
            // The failed watch has been logged, once for all its clusters.
            PointerState::Stale if self.snapshot.is_blind => {}
            PointerState::Withheld | PointerState::Pruning | PointerState::Rebuilding => {
                info!(target = target.name, cluster = %self.id, reason, "a pointer is {name}")
            }
            _ => {
                warn!(target = target.name, cluster = %self.id, state = name, reason, "a pointer is not current")
            }
        }
        let counted = self.publisher.report.count(target, *state);
        record.reported = Some((outcome, counted));
    }
}

impl Memory {
    pub fn next_round(&self) -> Option<Instant> {
        let times = self.0.values().flat_map(|it| [it.retry_at, it.evidence.next_check]);
        times.flatten().min()
    }
}

impl RoundStop {
    fn conflict(reason: String) -> Self {
        Self::Fault((PointerState::Conflict, reason))
    }
}

impl From<CallError> for RoundStop {
    fn from(error: CallError) -> Self {
        match error.code {
            Some(409) => Self::Outdated,
            _ => Self::Fault((PointerState::Failed, error.to_string())),
        }
    }
}
