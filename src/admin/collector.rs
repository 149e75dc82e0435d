//! The series that are read from the registry and the budget at every scrape.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use prometheus::core::{Collector, Desc};
use prometheus::proto::{self, MetricFamily, MetricType};
use tokio::runtime::Handle;

use crate::cluster::locks::Brake;
use crate::cluster::registry::Registry;
use crate::metrics::{Gauge, Traffic};
use crate::model::{Labels, State};
use crate::net::budget::Budget;
use crate::net::listener::Workers;
use crate::net::reverse::TunnelRoutes;

pub struct FleetCollector {
    pub registry: Arc<Registry>,
    pub caller_connections: Gauge,
    pub traffic: Arc<Traffic>,
    /// `metricLabels`.
    pub shown_labels: Vec<String>,
    pub budget: Arc<Budget>,
    /// `None` if `agents` is off.
    pub routes: Option<Arc<TunnelRoutes>>,
    pub workers: Workers,
    pub probes: Workers,
    pub control: Handle,
}

struct Family(MetricFamily);

impl Collector for FleetCollector {
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let all = [
            self.of_clusters(),
            self.of_callers(),
            self.of_sources(),
            self.of_locks(),
            self.of_process(),
        ];
        all.into_iter().flatten().map(|Family(family)| family).collect()
    }
}

impl FleetCollector {
    fn of_callers(&self) -> Vec<Family> {
        let mut requests = Family::new("fleetgate_caller_requests_total", "The caller's requests.");
        let mut errors =
            Family::new("fleetgate_caller_errors_total", "Its replies with a code of 400 or more.");
        let mut streams = Family::new("fleetgate_caller_open_streams", "Its open streams.");
        let mut bytes =
            Family::new("fleetgate_caller_bytes_total", "The bodies of its requests and replies.");
        for (user, counts) in self.traffic.series() {
            let user = ("user", &*user);
            requests.add(&[user], counts.requests as f64);
            errors.add(&[user], counts.errors as f64);
            streams.add(&[user], counts.streams as f64);
            bytes.add(&[("direction", "request"), user], counts.request_bytes as f64);
            bytes.add(&[("direction", "response"), user], counts.response_bytes as f64);
        }
        vec![requests, errors, streams, bytes]
    }

    fn of_sources(&self) -> Vec<Family> {
        let coverage = &self.registry.shared.coverage;
        let mut sources = Family::new(
            "fleetgate_source_up",
            "1 while the source's objects are read and watched.",
        );
        for status in coverage.sources() {
            let labels = [("namespace", &*status.namespace), ("source", status.source.as_str())];
            sources.add(&labels, status.up.into());
        }
        let mut management =
            Family::new("fleetgate_management_up", "1 while the management cluster answers.");
        if let Some(status) = coverage.management() {
            management.add(&[], status.up.into());
        }
        vec![sources, management]
    }

    fn of_locks(&self) -> Vec<Family> {
        let mut up =
            Family::new("fleetgate_locks_up", "1 while locks and deletion budgets are watched.");
        let mut locks = Family::new("fleetgate_lock", "1 for each lock in force.");
        let mut used = Family::new(
            "fleetgate_deletion_budget_clusters",
            "The most clusters that count against any one caller.",
        );
        let mut allowed =
            Family::new("fleetgate_deletion_budget_max_clusters", "The budget's maxClusters.");
        let set = self.registry.shared.locks.lock();
        if set.is_on() {
            up.add(&[], set.is_watched.into());
        }
        let brakes = Vec::from_iter(set.brakes().cloned());
        drop(set);
        for brake in brakes {
            match brake {
                Brake::Lock(lock) => {
                    let budget = ("budget", lock.budget.as_deref().unwrap_or_default());
                    let level = lock.status.level.to_string();
                    locks.add(&[budget, ("level", &level), ("lock", &lock.status.name)], 1.0);
                }
                Brake::Budget(budget) => {
                    let name = format!("{}/{}", budget.namespace, budget.name);
                    let counts = budget.counts.load();
                    let most = counts.by_user(&budget.spec, Timestamp::now()).into_values().max();
                    used.add(&[("budget", &name)], most.unwrap_or(0) as f64);
                    allowed.add(&[("budget", &name)], budget.spec.max_clusters as f64);
                }
            }
        }
        vec![up, locks, used, allowed]
    }

    fn of_process(&self) -> Vec<Family> {
        let mut callers =
            Family::new("fleetgate_caller_connections", "Open connections from callers.");
        callers.add(&[], self.caller_connections.get() as f64);

        let mut tasks = Family::new("fleetgate_tasks", "Asynchronous tasks alive.");
        tasks.add(&[("thread", "data")], self.workers.tasks() as f64);
        tasks.add(&[("thread", "probe")], self.probes.tasks() as f64);
        tasks.add(&[("thread", "control")], self.control.metrics().num_alive_tasks() as f64);

        let budget = &self.budget;
        let mut limit = Family::new(
            "fleetgate_memory_budget_bytes",
            "The size of this part of limits.memoryBudget.",
        );
        let mut held = Family::new("fleetgate_memory_held_bytes", "What is charged to this part.");
        let mut dropped = Family::new(
            "fleetgate_memory_drops_total",
            "Watches and connections that were ended for lack of room in this part.",
        );
        for (part, pool, evicted) in
            [("shared", &budget.shared, 0), ("anonymous", &budget.anonymous, budget.evictions())]
        {
            limit.add(&[("part", part)], pool.limit as f64);
            held.add(&[("part", part)], pool.used() as f64);
            dropped.add(&[("part", part)], (pool.dropped() + evicted) as f64);
        }
        let mut socket_limit = Family::new(
            "fleetgate_socket_budget",
            "The sockets that authenticated callers and clusters share.",
        );
        socket_limit.add(&[], budget.sockets.limit as f64);
        let mut sockets = Family::new("fleetgate_sockets_held", "How many of those are open.");
        sockets.add(&[], budget.sockets.used() as f64);
        let mut peers =
            Family::new("fleetgate_agent_peers", "Other replicas whose tunnels this one can use.");
        if let Some(routes) = &self.routes {
            peers.add(&[], routes.hops() as f64);
        }
        vec![callers, tasks, limit, held, dropped, socket_limit, sockets, peers]
    }

    fn of_clusters(&self) -> Vec<Family> {
        let mut requests =
            Family::new("fleetgate_requests_total", "Authorized requests, by their reply's code.");
        let mut rotations = Family::new(
            "fleetgate_credential_rotations_total",
            "Changes of the credential in use.",
        );
        let mut up = Family::new("fleetgate_cluster_up", "1 if the cluster is healthy.");
        let mut state =
            Family::new("fleetgate_cluster_state", "1 for the cluster's state and failing stage.");
        let mut warnings =
            Family::new("fleetgate_cluster_warning", "1 for each warning in the cluster's status.");
        let mut expiry = Family::new(
            "fleetgate_credential_expiry_timestamp_seconds",
            "When the credential in use expires, if that is known.",
        );
        let mut connections =
            Family::new("fleetgate_upstream_connections", "Open connections to the cluster.");
        let mut streams =
            Family::new("fleetgate_open_streams", "Open watches, followed logs and sessions.");
        let mut tunnels = Family::new(
            "fleetgate_agent_tunnels",
            "Tunnels from the cluster's agents to this replica.",
        );
        let mut labels =
            Family::new("fleetgate_cluster_labels", "1, with the labels that metricLabels lists.");
        let mut round_trip = Family::new(
            "fleetgate_cluster_round_trip_seconds",
            "The round trip to the cluster's API server, once it has been measured.",
        );
        for cluster in self.registry.all().into_iter().filter(|it| !it.is_left_out()) {
            let status = cluster.status();
            let counters = &cluster.counters;
            let id = ("cluster", cluster.id.as_str());
            for ((verb, code), count) in counters.requests() {
                requests
                    .add(&[id, ("code", &code.to_string()), ("verb", verb.as_str())], count as f64);
            }
            rotations.add(&[id], counters.rotations.load(Relaxed) as f64);
            up.add(&[id], (status.state == State::Healthy).into());
            let stage = status.stage.map(|stage| stage.to_string()).unwrap_or_default();
            state.add(&[id, ("stage", &stage), ("state", &status.state.to_string())], 1.0);
            for warning in &status.warnings {
                warnings.add(&[id, ("reason", &warning.reason.to_string())], 1.0);
            }
            if let Some(at) = status.credential.expires_at {
                expiry.add(&[id], at.as_second() as f64);
            }
            if let Some(agent) = status.agent {
                tunnels.add(&[id], agent.tunnels as f64);
            }
            if !self.shown_labels.is_empty() {
                let shown = self.series_labels(&status.labels);
                let pairs = shown.iter().map(|(name, value)| (&**name, *value));
                labels.add(&Vec::from_iter([id].into_iter().chain(pairs)), 1.0);
            }
            if let Some(time) =
                cluster.active_generation().and_then(|it| it.pool.link().round_trip())
            {
                round_trip.add(&[id], time.as_secs_f64());
            }
            connections.add(&[id], counters.connections.get() as f64);
            streams.add(&[id], counters.streams() as f64);
        }
        vec![
            requests,
            rotations,
            up,
            state,
            warnings,
            expiry,
            connections,
            streams,
            tunnels,
            labels,
            round_trip,
        ]
    }

    /// The listed labels that a cluster has, under the names that kube-state-metrics would give them.
    fn series_labels<'a>(&self, labels: &'a Labels) -> BTreeMap<String, &'a str> {
        let name =
            |key: &str| format!("label_{}", key.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        self.shown_labels.iter().filter_map(|key| Some((name(key), &**labels.get(key)?))).collect()
    }
}

impl Family {
    /// By Prometheus's convention, the name says whether it is a counter.
    fn new(name: &str, help: &str) -> Self {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        Self(family)
    }

    fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        let mut metric = proto::Metric::from_label(labels.iter().map(pair).collect());
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.0.mut_metric().push(metric);
    }
}
