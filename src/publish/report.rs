//! The publisher's metrics and readiness.

use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};
use strum::{VariantArray, VariantNames};
use tokio::sync::watch;

use super::objects::PointerChange;
use crate::config::{PublishConfig, PublishTarget};

const NO_LEASE: &str = "the Lease cannot be read or written";

pub struct Report {
    pub registry: Registry,
    /// Why the replica is not ready, or `None` if it is.
    pub fault: watch::Sender<Option<String>>,
    leader: IntGauge,
    watches: IntGaugeVec,
    pointers: IntGaugeVec,
    held_back: IntGaugeVec,
    writes: IntCounterVec,
}

/// How one target's pointer at one cluster stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum PointerState {
    Current,
    /// It has no copied label, since the cluster has not been handed over.
    Withheld,
    /// It is paused, since its cluster's hand-over label has vanished.
    Paused,
    /// Nothing is known of its cluster, or the target no longer trusts that. It stays as it is.
    Stale,
    /// It will be deleted if the evidence lasts.
    Pruning,
    /// Its SveltosCluster has been deleted, and is about to be made again.
    Rebuilding,
    DeletionHeld,
    LabelsHeld,
    /// Another object has its name, or the manager has the cluster through another pointer.
    Conflict,
    Failed,
}

/// Adds one to some gauges until it is dropped.
pub struct RaisedGauges(Vec<IntGauge>);

/// Shows the replica as the leader until it is dropped.
pub struct Leading<'a>(&'a Report);

impl Report {
    pub fn new(config: &PublishConfig) -> prometheus::Result<Self> {
        let gauges = |name, help, labels| IntGaugeVec::new(Opts::new(name, help), labels);
        let writes = Opts::new("fleetgate_publish_writes_total", "Objects written.");
        let report = Self {
            registry: Registry::new(),
            fault: watch::Sender::new(Some(NO_LEASE.into())),
            leader: IntGauge::new("fleetgate_publish_leader", "1 while it holds the Lease.")?,
            watches: gauges("fleetgate_publish_watch_up", "1 while the watch works.", &["watch"])?,
            pointers: gauges(
                "fleetgate_publish_pointers",
                "Pointers by state.",
                &["target", "state"],
            )?,
            held_back: gauges(
                "fleetgate_publish_held_back",
                "Changes that are due and not made.",
                &["target", "change"],
            )?,
            writes: IntCounterVec::new(writes, &["target", "action"])?,
        };
        report.registry.register(Box::new(report.leader.clone()))?;
        report.registry.register(Box::new(report.writes.clone()))?;
        for gauges in [&report.watches, &report.pointers, &report.held_back] {
            report.registry.register(Box::new(gauges.clone()))?;
        }
        // Start each series at zero, so that its first change shows.
        for target in &config.targets {
            for &state in PointerState::VARIANTS {
                report.count(target, state);
            }
            for &action in PointerChange::VARIANTS {
                report.writes.with_label_values(&[&target.name, action]);
            }
        }
        Ok(report)
    }

    pub(super) fn stand_by(&self, has_read_lease: bool) {
        self.fault.send_replace((!has_read_lease).then(|| NO_LEASE.into()));
    }

    pub(super) fn lead(&self) -> Leading<'_> {
        self.leader.set(1);
        Leading(self)
    }

    pub(super) fn set_watches<'a>(&self, watches: impl Iterator<Item = (&'a str, bool)>) {
        let mut down = Vec::new();
        for (name, is_up) in watches {
            self.watches.with_label_values(&[name]).set(is_up.into());
            down.extend((!is_up).then_some(name));
        }
        self.fault
            .send_replace((!down.is_empty()).then(|| format!("cannot read {}", down.join(", "))));
    }

    pub(super) fn count(&self, target: &PublishTarget, state: PointerState) -> RaisedGauges {
        let (name, held) = state.labels();
        let held = held.map(|change| self.held_back.with_label_values(&[&target.name, change]));
        let mut gauges = Vec::from_iter(held);
        gauges.push(self.pointers.with_label_values(&[&target.name, name]));
        gauges.iter().for_each(IntGauge::inc);
        RaisedGauges(gauges)
    }

    pub(super) fn count_write(&self, target: &PublishTarget, action: &str) {
        self.writes.with_label_values(&[&target.name, action]).inc();
    }
}

impl PointerState {
    /// Its name, and the change that is held back.
    pub fn labels(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Current => ("current", None),
            Self::Withheld => ("withheld", None),
            Self::Paused => ("paused", None),
            Self::Stale => ("stale", None),
            Self::Pruning => ("pruning", None),
            Self::Rebuilding => ("rebuilding", None),
            Self::DeletionHeld => ("held", Some("deletion")),
            Self::LabelsHeld => ("held", Some("labels")),
            Self::Conflict => ("conflict", None),
            Self::Failed => ("failed", None),
        }
    }
}

impl Drop for RaisedGauges {
    fn drop(&mut self) {
        self.0.iter().for_each(IntGauge::dec);
    }
}

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.leader.set(0);
        self.0.watches.reset();
        self.0.stand_by(false);
    }
}
