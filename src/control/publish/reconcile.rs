//! One round for one cluster: makes each target's pointer match the view.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;
use tracing::{info, warn};

use super::evidence::{Evidence, check_interval};
use super::fields;
use super::objects::{Objects, published_for};
use super::plan::{Plan, Write};
use super::report::{Counted, State};
use super::view::{Place, Snapshot, is_current};
use super::{Forecast, Publisher};
use crate::cluster::pointer::{Kind, Reader};
use crate::config::{Form, Target};
use crate::model::{ClusterId, Status, names};
use crate::net::management::CallError;
use crate::util::backoff::Backoff;

const OVER_BUDGET: &str = "prune.maxPerHour is used up";

pub enum Mode {
    Live,
    /// Nothing is written, and evidence is taken to have lasted.
    DryRun {
        allowance: Cell<usize>,
    },
}

pub struct Round<'a> {
    publisher: &'a Publisher,
    mode: &'a Mode,
    id: &'a ClusterId,
    snapshot: &'a Snapshot<'a>,
    /// The writes so far, in words.
    writes: Vec<String>,
}

/// What a cluster's loop keeps between rounds, by the target's name.
#[derive(Default)]
pub struct Memory(HashMap<String, Record>);

struct Record {
    evidence: Evidence,
    /// The changes that the budget has counted and that have yet to succeed, so that a write which
    /// keeps failing cannot use it up.
    is_deletion_paid: bool,
    are_labels_paid: bool,
    /// The state that the last look at the evidence gave, if the pointer is not selected.
    pruning: Option<Outcome>,
    backoff: Backoff,
    retry_at: Option<Instant>,
    reported: Option<(Outcome, Counted)>,
}

/// A pointer's state, and the reason for any but `Current`.
type Outcome = (State, String);

/// Why a round stopped short for one target. It is tried again.
enum Stop {
    /// The view is behind the management cluster, which is no fault.
    Outdated,
    Fault(Outcome),
}

impl<'a> Round<'a> {
    pub fn new(
        publisher: &'a Publisher,
        mode: &'a Mode,
        id: &'a ClusterId,
        snapshot: &'a Snapshot<'a>,
    ) -> Self {
        Self { publisher, mode, id, snapshot, writes: Vec::new() }
    }

    /// Returns whether anything was written.
    pub async fn run(mut self, memory: &mut Memory) -> bool {
        let mut former = std::mem::take(&mut memory.0);
        for place @ Place { target, .. } in &self.snapshot.places {
            let mut record = former.remove(&target.name).unwrap_or_default();
            record.retry_at = None;
            let result = self.reconcile(place, &mut record).await;
            match result {
                Ok(_) => record.backoff.reset(),
                Err(_) => record.retry_at = Some(Instant::now() + record.backoff.step()),
            }
            if let Ok(outcome) | Err(Stop::Fault(outcome)) = result {
                self.report(target, outcome, &mut record);
            }
            memory.0.insert(target.name.clone(), record);
        }
        !self.writes.is_empty()
    }

    pub async fn forecast(mut self, forecast: &mut Forecast) {
        for place in &self.snapshot.places {
            let result = self.reconcile(place, &mut Record::default()).await;
            let line = |text: &str| format!("{}: {}: {text}", place.target.name, self.id);
            forecast.lines.extend(self.writes.drain(..).map(|write| line(&write)));
            match result {
                Ok((State::Current | State::Pruning, _)) | Err(Stop::Outdated) => {}
                Ok((_, reason)) => forecast.lines.push(line(&reason)),
                Err(Stop::Fault((_, reason))) => forecast.faults.push(line(&reason)),
            }
        }
    }

    async fn reconcile(&mut self, place: &Place<'_>, record: &mut Record) -> Result<Outcome, Stop> {
        let Snapshot { status, is_blind, .. } = self.snapshot;
        if place.is_selected || *is_blind {
            (record.evidence, record.pruning, record.is_deletion_paid) = Default::default();
        } else if record.evidence.is_check_due() {
            record.pruning = match self.prune(place, record).await {
                Ok(None) => return Ok((State::Pruning, "it has been deleted".into())),
                Ok(Some(outcome)) | Err(Stop::Fault(outcome)) => Some(outcome),
                Err(Stop::Outdated) => {
                    record.evidence.next_check = None;
                    return Err(Stop::Outdated);
                }
            };
        }
        let updated = match status.as_deref().filter(|_| place.target.trusts(self.id)) {
            Some(status) => self.update(place, status, record).await?,
            None => (State::Stale, "it stays as it is, since the fleet cannot be watched".into()),
        };
        Ok(record.pruning.clone().unwrap_or(updated))
    }

    /// Asks the proxy about a pointer that is not selected. Returns `None` if it was deleted.
    async fn prune(
        &mut self,
        place: &Place<'_>,
        record: &mut Record,
    ) -> Result<Option<Outcome>, Stop> {
        let target = place.target;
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
        let has_lasted = record.evidence.observe(evidence.is_ok(), after.get()) || !self.is_live();
        let reason = match evidence {
            Ok(reason) => format!("{reason}, and prune.after is {}", String::from(after)),
            Err(cause) => {
                return Ok(Some((State::Stale, format!("it is not deleted, since {cause}"))));
            }
        };
        let held =
            |cause| (State::DeletionHeld, format!("its deletion is held back, since {cause}"));
        if !has_lasted {
            return Ok(Some((State::Pruning, reason)));
        }
        if place.existing().any(|(_, object)| object["metadata"].get("finalizers").is_some()) {
            return Ok(Some(held(
                "it has a finalizer, and a manager may uninstall from a cluster that is terminating",
            )));
        }
        if !self.pay(&mut record.is_deletion_paid).await? {
            return Ok(Some(held(OVER_BUDGET)));
        }
        for (kind, object) in place.existing().rev() {
            if self.is_live() {
                self.objects(target, kind).delete(object).await?;
            }
            self.note(target, "delete", object, &format!(" ({reason})"));
        }
        Ok(None)
    }

    async fn update(
        &mut self,
        place: &Place<'_>,
        status: &Status,
        record: &mut Record,
    ) -> Result<Outcome, Stop> {
        let target = place.target;
        let objects = place.objects.as_deref().ok_or(Stop::Outdated)?;
        self.refuse_second_sveltos_pointer(place)?;
        let plan = Plan { target, reader: &self.reader(target), id: self.id, status, objects };

        let mut held = plan.labels_dropped_by_configuration();
        if held.is_empty() {
            record.are_labels_paid = false;
        } else if self.pay(&mut record.are_labels_paid).await? {
            held = BTreeSet::new();
        }
        let mut writes = plan
            .writes(&held, Timestamp::now())
            .map_err(|why| Stop::Fault((State::Failed, why)))?;
        writes.retain(|write| write.old.is_some() || place.is_selected);
        // Check every name first. Half a pointer would join up with somebody else's other half.
        for write in writes.iter().filter(|write| write.old.is_none()) {
            self.refuse_taken_name(target, write).await?;
        }
        for Write { kind, old, new } in &writes {
            if self.is_live() {
                self.objects(target, kind).write(old.as_deref(), new).await?;
            }
            match old {
                None => self.note(target, "create", new, ""),
                Some(old) => self.note(
                    target,
                    "update",
                    new,
                    &format!(" ({})", fields::differences(old, new)),
                ),
            }
        }

        Ok(if !held.is_empty() {
            record.retry_at =
                Some(Instant::now() + check_interval(self.publisher.config.prune.after.get()));
            let labels = Vec::from_iter(held).join(", ");
            (State::LabelsHeld, format!("it keeps the labels {labels}, since {OVER_BUDGET}"))
        } else if plan.withholds_labels() {
            (
                State::Withheld,
                format!(
                    "it gets no copied label until the cluster has {}=true",
                    names::HANDED_OVER
                ),
            )
        } else {
            (State::Current, String::new())
        })
    }

    /// One Sveltos sees all namespaces, so two pointers would make it deploy twice.
    fn refuse_second_sveltos_pointer(&self, place: &Place<'_>) -> Result<(), Stop> {
        let places = self.snapshot.places.iter().filter(|other| other.target.form == Form::Sveltos);
        let first = places.min_by_key(|other| !other.has_pointer());
        match first.filter(|_| place.target.form == Form::Sveltos && !place.has_pointer()) {
            Some(Place { target, .. }) if target.name != place.target.name => Err(Stop::Fault((
                State::Conflict,
                format!("Sveltos has the cluster through the target {}", target.name),
            ))),
            _ => Ok(()),
        }
    }

    async fn refuse_taken_name(&self, target: &Target, write: &Write) -> Result<(), Stop> {
        let name = write.new["metadata"]["name"].as_str().unwrap_or_default();
        match self.objects(target, write.kind).metadata(name).await? {
            None => Ok(()),
            Some(found) if published_for(target, &found).as_ref() == Some(self.id) => {
                Err(Stop::Outdated)
            }
            Some(_) => Err(Stop::Fault((
                State::Conflict,
                format!("{} exists, and was not published for it", name_of(&write.new)),
            ))),
        }
    }

    /// Returns whether the budget allows a change, which is counted unless it has been already.
    async fn pay(&self, is_paid: &mut bool) -> Result<bool, CallError> {
        *is_paid = *is_paid
            || match self.mode {
                Mode::Live => self.publisher.lease.spend().await?,
                Mode::DryRun { allowance } => {
                    allowance.replace(allowance.get().saturating_sub(1)) > 0
                }
            };
        Ok(*is_paid)
    }

    fn is_live(&self) -> bool {
        matches!(self.mode, Mode::Live)
    }

    fn objects(&self, target: &Target, kind: &Kind) -> Objects<'a> {
        let namespace = target.pointer_namespace(self.id.namespace());
        Objects::new(&self.publisher.management, kind, Some(&namespace))
    }

    fn reader(&self, target: &Target) -> Reader {
        Reader {
            address: self.publisher.address.clone(),
            tls_server_name: None,
            ca: self.snapshot.ca.as_deref().map(Into::into),
            ca_file: None,
            token_file: target.token_file.as_deref().unwrap_or(names::POD_TOKEN_FILE).into(),
            service_account: target.service_account.clone(),
        }
    }

    fn note(&mut self, target: &Target, action: &str, object: &Value, detail: &str) {
        let write = format!("{action} {}{detail}", name_of(object));
        info!(target = target.name, cluster = %self.id, write, "wrote a pointer");
        self.publisher.report.count_write(target, action);
        self.writes.push(write);
    }

    fn report(&self, target: &Target, outcome: Outcome, record: &mut Record) {
        if record.reported.as_ref().is_some_and(|(former, _)| *former == outcome) {
            return;
        }
        let (state, reason) = &outcome;
        let (name, _) = state.labels();
        match state {
            State::Current => {}
            // The failed watch has been logged, once for all its clusters.
            State::Stale if self.snapshot.is_blind => {}
            State::Withheld | State::Pruning => {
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
        self.0
            .values()
            .flat_map(|record| [record.retry_at, record.evidence.next_check])
            .flatten()
            .min()
    }
}

impl Default for Record {
    fn default() -> Self {
        Self {
            evidence: Evidence::default(),
            is_deletion_paid: false,
            are_labels_paid: false,
            pruning: None,
            backoff: Backoff::new(Duration::from_millis(500), Duration::from_secs(30)),
            retry_at: None,
            reported: None,
        }
    }
}

impl From<CallError> for Stop {
    fn from(error: CallError) -> Self {
        match error.code {
            Some(409) => Self::Outdated,
            _ => Self::Fault((State::Failed, error.to_string())),
        }
    }
}

fn name_of(object: &Value) -> String {
    let metadata = &object["metadata"];
    let [kind, namespace, name] = [&object["kind"], &metadata["namespace"], &metadata["name"]]
        .map(|text| text.as_str().unwrap_or_default());
    format!("{kind} {namespace}/{name}")
}
