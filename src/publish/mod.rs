//! `fleetgate publish`: keeps a pointer for each cluster that a target selects.
//!
//! Watches on the fleet and on the pointers fill a [`FleetView`]. Each cluster has a loop that wakes when
//! its part of the view changes, and has [`reconcile`] make its pointers match.

mod evidence;
mod fields;
mod fleet;
mod lease;
mod leftovers;
mod objects;
mod plan;
mod process;
mod profile;
mod rebuild;
mod reconcile;
mod report;
mod view;
mod watches;
mod writer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Uri;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::{sleep, timeout_at};

pub use process::{forecast, run};
pub use watches::read_ca;

use crate::config::PublishConfig;
use crate::control::own_client::{self, connect_management};
use crate::model::ClusterId;
use crate::net::management::Management;
use crate::process::ProcessError;
use fleet::FleetClient;
use lease::Lease;
use process::PublishError;
use reconcile::{Memory, Round};
use report::Report;
use view::{Change, FleetView};
use writer::Mode;

/// The pause after a cluster's pointers were written. It lets the watch report the write, and keeps
/// a dispute with another controller slow.
const PAUSE_AFTER_WRITE: Duration = Duration::from_secs(1);
const EVENT_QUEUE: usize = 256;

pub struct Publisher {
    config: PublishConfig,
    address: Uri,
    management: Management,
    fleet: FleetClient,
    lease: Lease,
    report: Report,
}

/// What the clusters' loops share while this replica holds the Lease.
struct Term {
    view: RefCell<FleetView>,
    /// What wakes each loop.
    loops: RefCell<HashMap<ClusterId, Rc<Notify>>>,
    turns: Semaphore,
}

/// What `--dry-run` has found.
#[derive(Default)]
pub struct Forecast {
    pub lines: Vec<String>,
    pub notes: Vec<String>,
    /// What could not be read or would fail, so that `lines` is not all that is wanted.
    pub faults: Vec<String>,
}

impl Publisher {
    async fn connect(config: PublishConfig) -> Result<Self, PublishError> {
        let report = Report::new(&config).map_err(ProcessError::Metrics)?;
        let management = connect_management(&config.management).await?;
        let management = management.ok_or(own_client::Error::Needed("publishing"))?;
        Ok(Self {
            address: config.proxy.address()?,
            fleet: FleetClient::connect(&config).await?,
            lease: Lease::new(&config, management.clone()),
            config,
            management,
            report,
        })
    }

    /// Publishes whenever this replica holds the Lease, until `stop` resolves.
    pub async fn run(&self, stop: impl Future<Output = ()>) {
        let terms = async {
            loop {
                self.lease.acquire(&self.report).await;
                let _leading = self.report.lead();
                tokio::select! {
                    biased;
                    () = self.lease.keep() => {}
                    never = self.publish() => match never {},
                }
            }
        };
        tokio::select! {
            () = stop => self.lease.release().await,
            () = terms => {}
        }
    }

    /// Looks at every cluster once, and writes nothing.
    pub async fn dry_run(&self) -> Forecast {
        let (events, mut incoming) = mpsc::channel(EVENT_QUEUE);
        let mut view = FleetView::new(&self.config);
        let mut watching = pin!(self.watch(&events));
        while !view.has_tried_all() {
            tokio::select! {
                never = &mut watching => match never {},
                Some(event) = incoming.recv() => drop(view.apply(event)),
            }
        }
        let mut forecast = Forecast { faults: view.faults().collect(), ..Forecast::default() };
        let allowance = self.lease.allowance().await.unwrap_or_else(|error| {
            forecast.faults.push(format!("cannot read the Lease: {error}"));
            0
        });
        let mode = Mode::DryRun { allowance: allowance.into() };
        let mut idle = Vec::from_iter(self.config.targets.iter().map(|target| &target.name));
        for id in view.ids() {
            let snapshot = view.snapshot(&self.config, &id);
            idle.retain(|name| {
                !snapshot.targets.iter().any(|it| it.is_selected && it.target.name == **name)
            });
            Round::new(self, &mode, &id, &snapshot).forecast(&mut forecast).await;
        }
        let advice = "selects no cluster; check its sources, namespaces and selector, and the publisher's grant of `use`";
        forecast.notes = idle.iter().map(|name| format!("the target {name} {advice}")).collect();
        forecast
    }

    async fn publish(&self) -> Infallible {
        let (events, mut incoming) = mpsc::channel(EVENT_QUEUE);
        let term = Term {
            view: FleetView::new(&self.config).into(),
            loops: RefCell::default(),
            turns: Semaphore::new(self.management.max_concurrent_calls),
        };
        self.report.set_watches(term.view.borrow().watches());
        let mut watching = pin!(self.watch(&events));
        let mut loops = FuturesUnordered::new();
        loop {
            let event = tokio::select! {
                never = &mut watching => return never,
                Some(()) = loops.next() => continue,
                Some(event) = incoming.recv() => event,
            };
            let mut view = term.view.borrow_mut();
            let mut wakers = term.loops.borrow_mut();
            let changed = match view.apply(event) {
                Change::Clusters(ids) => ids,
                Change::Everything => {
                    self.report.set_watches(view.watches());
                    view.ids().into_iter().chain(wakers.keys().cloned()).collect()
                }
            };
            for id in changed {
                let wake = wakers.entry(id.clone()).or_insert_with(|| {
                    let wake = Rc::new(Notify::new());
                    loops.push(self.keep_cluster(&term, id, wake.clone()));
                    wake
                });
                wake.notify_one();
            }
        }
    }

    /// One cluster's loop. It ends once no target has or wants a pointer at the cluster.
    async fn keep_cluster(&self, term: &Term, id: ClusterId, wake: Rc<Notify>) {
        let mut memory = Memory::default();
        wake.notified().await;
        loop {
            let turn = term.turns.acquire().await;
            let snapshot = term.view.borrow().snapshot(&self.config, &id);
            if snapshot.targets.is_empty() {
                term.loops.borrow_mut().remove(&id);
                return;
            }
            let has_written = Round::new(self, &Mode::Live, &id, &snapshot).run(&mut memory).await;
            drop(turn);
            if has_written {
                sleep(PAUSE_AFTER_WRITE).await;
            }
            match memory.next_round() {
                Some(deadline) => drop(timeout_at(deadline, wake.notified()).await),
                None => wake.notified().await,
            }
        }
    }
}
