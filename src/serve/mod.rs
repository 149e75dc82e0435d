//! `fleetgate serve`: how the proxy is wired together, and the order of its shutdown.

mod agent_listener;
mod panics;
mod reload;

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

pub use reload::check_files;

use crate::admin::{self, Admin, FleetCollector};
use crate::cluster::registry::{Coverage, OwnCluster, Registry};
use crate::config::{Config, InvalidSetting, Shutdown};
use crate::control::health::{Monitor, Reporter};
use crate::control::locks::LockWatcher;
use crate::control::renewal::{Minter, Renewal};
use crate::control::{own_client, source};
use crate::metrics::Metrics;
use crate::model::Failure;
use crate::net::budget::{Budget, Capacity, Extras};
use crate::net::listener::{DATA_THREAD, Listener, Workers};
use crate::net::management::Management;
use crate::net::tls::{self, CallerAcceptor, ServingCertificate};
use crate::net::wire::Via;
use crate::process::{ProcessError, Signals, bind, logging, raise_file_limit};
use crate::proxy::access::Access;
use crate::proxy::audit;
use crate::proxy::deletion_counter::DeletionCounter;
use crate::proxy::documents::DocumentStore;
use crate::proxy::forward::Forwarder;
use crate::proxy::in_flight::InFlightTables;
use crate::proxy::pipeline::Pipeline;
use crate::proxy::service::Service;
use crate::util::digest::sha256;

/// How long the sessions that a shutdown cuts have to read why.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long a slow audit sink may hold up the exit.
const AUDIT_FLUSH: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Management(#[from] own_client::Error),
    #[error(transparent)]
    File(#[from] reload::Error),
    #[error(transparent)]
    Tls(#[from] tls::Error),
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error("cannot open audit.path: {0}")]
    Audit(io::Error),
    #[error("cannot tell how much memory there is; set limits.memoryBudget")]
    Memory,
    #[error("a background task panicked on thread {0}")]
    Panicked(String),
}

impl From<prometheus::Error> for Error {
    fn from(error: prometheus::Error) -> Self {
        Self::Process(error.into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Process(error.into())
    }
}

/// Serves until SIGTERM or SIGINT. The calling thread becomes the control thread: it runs the
/// sources, reviews and admin listener, and neither the data path nor the probes.
pub fn run(
    config: Config,
    on_listening: impl FnOnce(Addresses) -> io::Result<()>,
) -> Result<(), Error> {
    logging::init(config.log);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(Arc::new(config), on_listening));
    // Do not wait for blocking tasks, since the loop that reloads files never ends.
    runtime.shutdown_background();
    outcome
}

async fn serve(
    config: Arc<Config>,
    on_listening: impl FnOnce(Addresses) -> io::Result<()>,
) -> Result<(), Error> {
    let mut signals = Signals::new()?;
    let panic = panics::in_background();
    let mut app = App::start(config.clone()).await?;
    on_listening(app.addresses)?;
    tokio::select! {
        () = signals.next() => {}
        Some(thread) = panic => return Err(Error::Panicked(thread)),
        _ = app.tasks.join_next() => return Err(ProcessError::Stopped.into()),
    }
    tokio::select! {
        () = app.shut_down(&config.shutdown) => {}
        () = signals.next() => warn!("second signal; exiting at once"),
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Addresses {
    pub proxy: SocketAddr,
    pub admin: SocketAddr,
}

struct App {
    addresses: Addresses,
    pipeline: &'static Pipeline,
    /// Background tasks. None ends before the shutdown, so one that does ends the process.
    tasks: JoinSet<()>,
    stopping: CancellationToken,
    closing: CancellationToken,
    connections: TaskTracker,
    /// Tunnels that have yet to move, and the connections that other replicas have through them.
    tunnels: TaskTracker,
}

impl App {
    async fn start(config: Arc<Config>) -> Result<Self, Error> {
        raise_file_limit();
        let management = own_client::connect_management(&config.management).await?;
        if let (None, Some(setting)) = (&management, config.needs_management()) {
            return Err(own_client::Error::Needed(setting).into());
        }
        let metrics = Arc::new(Metrics::new(&config)?);
        let capacity = Capacity::of_this_process(&config.limits).ok_or(Error::Memory)?;
        let document_bytes = config.document_cache.size_within(capacity.memory)?;
        let cores = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let threads = config.threads.map_or_else(cores, NonZeroUsize::from);
        let extras = Extras {
            // The control thread and the probe thread charge accounts too.
            threads: threads.get() + 2,
            has_agents: config.agents.is_some(),
            document_bytes: document_bytes.unwrap_or(0),
        };
        let budget = Arc::new(Budget::with_extras(capacity, &config.limits, extras));
        let documents =
            document_bytes.map(|size| DocumentStore::new(size, &metrics.registry)).transpose()?;
        let rules = source::SourceRules::new(&config).with_management(management.is_some());
        let access = Arc::new(Access::new(&config, management.clone(), &budget, &metrics));
        let (certificates, reloading) = reload::start(&config, &access)?;
        let certificate = certificates.for_callers;
        let via = via(&config, management.as_ref(), &certificate);
        let coverage = Coverage::new(&config, management.as_ref().map(|m| m.heartbeat.clone()));
        let own = management.as_ref().map(|management| OwnCluster::new(management.authority));
        let registry =
            Arc::new(Registry::new(config.upstream.clone(), budget.clone(), via, coverage, own));
        let workers = Workers::start(DATA_THREAD, threads)?;
        let probes = Workers::start("probe", NonZeroUsize::MIN)?;
        metrics.registry.register(Box::new(FleetCollector {
            workers: workers.clone(),
            probes: probes.clone(),
            budget: budget.clone(),
            routes: rules.routes.clone(),
            control: tokio::runtime::Handle::current(),
            registry: registry.clone(),
            caller_connections: metrics.caller_connections.clone(),
            traffic: metrics.traffic.clone(),
            shown_labels: config.metric_labels.clone(),
        }))?;
        let pipeline = &*Box::leak(Box::new(Pipeline {
            access,
            registry: registry.clone(),
            budget: budget.clone(),
            in_flight: InFlightTables::new(&config, budget.clone(), metrics.traffic.clone()),
            forwarder: Forwarder::new(&config, metrics.clone(), documents),
            deletions: management.clone().map(|it| DeletionCounter::new(it, config.events.enabled)),
            metrics: metrics.clone(),
            audit: audit::AuditLog::open(&config.audit, metrics.audit_dropped.clone())
                .map_err(Error::Audit)?,
        }));
        let socket = bind(config.listen)?;
        let admin_socket = bind(config.admin_listen)?;
        let addresses =
            Addresses { proxy: socket.local_addr()?, admin: admin_socket.local_addr()? };
        let mut app = Self {
            addresses,
            pipeline,
            tasks: JoinSet::new(),
            stopping: CancellationToken::new(),
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
            tunnels: TaskTracker::new(),
        };
        if let Some(routes) = rules.routes.clone() {
            app.listen_for_agents(&config, routes, certificates.for_agents, &workers)?;
        }

        let service = &*Box::leak(Box::new(Service::new(&config, pipeline, management.clone())));
        let listener = Listener {
            handler_for: Box::new(|peer| service.connect(peer)),
            tls: CallerAcceptor::new(certificate, config.tls.client_ca_file.is_some())?,
            budget: budget.clone(),
            limits: config.limits.clone(),
            timeouts: config.timeouts.clone(),
            open_connections: metrics.caller_connections.clone(),
            closing: app.closing.clone(),
            draining: CancellationToken::new(),
            connections: app.connections.clone(),
        };
        let admin = Admin {
            registry,
            metrics,
            details_for_all: config.admin_details,
            needs_own_uid: config.needs_own_uid(),
            routes: rules.routes.clone(),
            stopping: app.stopping.clone(),
            rendering: Arc::default(),
        };
        info!(
            version = env!("CARGO_PKG_VERSION"),
            proxy = %addresses.proxy,
            admin = %addresses.admin,
            threads,
            memory_budget = capacity.memory,
            "listening"
        );

        app.start_control_plane(&config, management, rules, probes);
        let traffic = pipeline.metrics.traffic.clone();
        app.tasks.spawn(async move { traffic.collect_forever().await });
        for supervising in workers.spawn_on_each(|| pipeline.supervise()) {
            app.tasks.spawn(async { drop(supervising.await) });
        }
        app.tasks.spawn(pipeline.in_flight.prune_forever());
        app.tasks.spawn(reloading);
        app.tasks.spawn(admin.run(admin::AdminListener {
            socket: admin_socket,
            max_connections: budget.max_admin_connections,
            max_unread_bytes: budget.admin_reply_bytes,
        }));

        app.accept(socket, &workers, |socket, workers| listener.run(socket, workers))?;
        Ok(app)
    }

    /// Starts all that keeps the registry current.
    fn start_control_plane(
        &mut self,
        config: &Arc<Config>,
        management: Option<Management>,
        rules: source::SourceRules,
        probes: Workers,
    ) {
        let registry = self.pipeline.registry.clone();
        let mut locks_settled = None;
        if let Some(management) = management.clone() {
            self.tasks.spawn(management.clone().keep_heartbeat());
            if let Some(settings) = &config.locks {
                let watcher =
                    LockWatcher::new(config, settings, management.clone(), registry.clone());
                locks_settled = Some(watcher.settled.clone());
                self.tasks.spawn(watcher.run());
            }
            let (shared, uid) = (registry.shared.clone(), management.uid(config.needs_own_uid()));
            tokio::spawn(async move {
                let uid = uid.await;
                shared.own_cluster.as_ref().map(|own| own.uid.set(uid))
            });
        }
        let reporter = management.clone().filter(|_| config.events.enabled).map(Reporter::new);
        let minter = Minter::new(&config.credentials, config.upstream.clone(), management.clone());
        let (updates, unfilled) = mpsc::unbounded_channel();
        let (filled, incoming) = mpsc::unbounded_channel();
        let (rejections, rejected) = mpsc::unbounded_channel();
        self.tasks.spawn(Renewal::run(minter, unfilled, rejected, filled));
        let (refresher, sources) = source::follow(config.clone(), rules, management, updates);
        let monitor = Monitor::new(config.health.clone(), refresher, rejections, reporter, probes);
        self.tasks.spawn(sources);
        self.tasks.spawn(async move {
            // No cluster is served before its locks are known. Until then, requests wait as for a source.
            if let Some(settled) = locks_settled {
                settled.wait().await;
            }
            registry.apply(incoming, |cluster| monitor.watch(cluster)).await;
        });
    }

    /// Accepts on a data thread, so that nobody waits while the control thread reads a fleet.
    fn accept<F: Future<Output = ()> + Send>(
        &mut self,
        socket: TcpListener,
        workers: &Workers,
        run: impl FnOnce(TcpListener, Workers) -> F + Send + 'static,
    ) -> io::Result<()> {
        let socket = socket.into_std()?;
        let all = workers.clone();
        let accepting = workers.spawn(async move {
            match TcpListener::from_std(socket) {
                Ok(socket) => run(socket, all).await,
                Err(error) => tracing::error!(%error, "cannot accept connections"),
            }
        });
        self.tasks.spawn(async { drop(accepting.await) });
        Ok(())
    }

    async fn shut_down(&self, settings: &Shutdown) {
        info!("shutting down");
        self.stopping.cancel();
        sleep(settings.delay.get()).await;

        // GOAWAY first, so that each watch that ends comes back on a connection to another replica.
        let in_flight = &self.pipeline.in_flight;
        self.closing.cancel();
        in_flight.drain(settings.drain.get());
        let drained = async {
            self.connections.wait().await;
            // An upgraded connection is no longer one of the listener's, but is still in flight.
            in_flight.all_ended().await;
            self.tunnels.close();
            self.tunnels.wait().await;
        };
        if timeout(settings.timeout.get(), drained).await.is_err() {
            warn!(open = in_flight.count(), "shutdown.timeout is over; cutting what is still open");
            in_flight.end_all(&Failure::NotReady.because("fleetgate is shutting down"));
            let _ = timeout(LAST_WORDS, in_flight.all_ended()).await;
        }
        if let Some(audit) = &self.pipeline.audit {
            let _ = timeout(AUDIT_FLUSH, audit.flushed()).await;
        }
        info!("stopped");
    }
}

/// This installation's `Via` entry. The management cluster's CA is part of it, since two management
/// clusters may have installations of the same name.
fn via(config: &Config, management: Option<&Management>, certificate: &ServingCertificate) -> Via {
    match &config.installation_id {
        Some(id) => {
            let authority = management.map(|management| management.authority).unwrap_or_default();
            Via::new(&sha256([id.as_bytes(), &authority]))
        }
        None => Via::new(&certificate.lineage),
    }
}
