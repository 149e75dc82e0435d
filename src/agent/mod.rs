//! `fleetgate agent`, which runs in a managed cluster. It keeps one tunnel to the proxy, and joins
//! each connection in it to one fixed target.

mod dial;
mod process;

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use prometheus::IntGauge;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::BoxError;
use tracing::{info, warn};

pub use dial::Settings;
pub use process::run;

use crate::net::budget::Account;
use crate::net::reverse::{Exit, OpenError, Opened, Outlet};
use crate::net::upstream::{Connector, EndpointError};
use crate::process::ProcessError;
use crate::util::backoff::Backoff;
use crate::util::text::{BadFile, root_cause};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// A tunnel that lasts this long was no failed attempt, so the next one is tried soon.
const SETTLED: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    File(#[from] BadFile),
    #[error("cannot use --server and --certificate-authority: {0}")]
    Server(EndpointError),
    #[error("cannot use --target: {0}")]
    Target(EndpointError),
    #[error(transparent)]
    Dial(BoxError),
    /// The server was reached, and gave no tunnel.
    #[error("{0}")]
    Tunnel(String),
    #[error(transparent)]
    Process(#[from] ProcessError),
}

struct Agent {
    settings: Settings,
    target: Connector,
    pub tunnels: IntGauge,
    /// Why there is no tunnel, if there is none.
    pub fault: watch::Sender<Option<String>>,
    /// Marked as changed at each new tunnel.
    connected: watch::Sender<()>,
    draining: CancellationToken,
    relays: TaskTracker,
}

/// Where one tunnel's connections lead.
struct AgentOutlet {
    agent: Arc<Agent>,
    /// Cancelled when the proxy has asked for another tunnel.
    wants_successor: CancellationToken,
}

/// Why another tunnel is needed.
#[derive(PartialEq)]
enum Succession {
    /// A replica is stopping. It spreads its agents out itself, and waits only briefly for each.
    Asked,
    Ended,
}

impl Agent {
    /// Fails if the settings or their files cannot be used.
    pub fn new(settings: Settings) -> Result<Arc<Self>, AgentError> {
        settings.check()?;
        let tunnels = IntGauge::new("fleetgate_agent_connected", "This agent's open tunnels.");
        Ok(Arc::new(Self {
            target: settings.target()?,
            settings,
            tunnels: tunnels.map_err(ProcessError::Metrics)?,
            fault: watch::Sender::new(Some("there is no tunnel yet".into())),
            connected: watch::Sender::new(()),
            draining: CancellationToken::new(),
            relays: TaskTracker::new(),
        }))
    }

    pub async fn stay_connected(self: &Arc<Self>) {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        let mut last_cause = None;
        loop {
            match self.settings.dial().await.map_err(|error| error.to_string()) {
                Ok(exit) => {
                    let began = Instant::now();
                    last_cause = None;
                    if self.serve(exit).await == Succession::Asked {
                        backoff.reset();
                        continue;
                    }
                    if began.elapsed() >= SETTLED {
                        backoff.reset();
                    }
                }
                Err(cause) if last_cause.as_ref() == Some(&cause) => {}
                Err(cause) => {
                    warn!(cause, "cannot connect; trying again");
                    last_cause = Some(cause);
                }
            }
            // Spread the pause over all of its length, since a whole fleet loses a replica at once.
            sleep(backoff.step().mul_f64(fastrand::f64())).await;
        }
    }

    /// Tells the proxy to use other tunnels, and resolves when the last connection has closed.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.relays.close();
        self.relays.wait().await;
    }

    /// Returns when another tunnel is needed. This one serves on until the proxy closes it.
    async fn serve(self: &Arc<Self>, exit: Exit) -> Succession {
        info!(server = self.settings.server, cluster = %self.settings.cluster, "connected");
        self.tunnels.inc();
        self.fault.send_replace(None);
        self.connected.send_replace(());
        let wants_successor = CancellationToken::new();
        let target = AgentOutlet { agent: self.clone(), wants_successor: wants_successor.clone() };
        let agent = self.clone();
        let serving = tokio::spawn(async move {
            let cause = exit.serve(target, &agent.relays).await.err();
            info!(cause = cause.map(|error| root_cause(&error)), "a tunnel ended");
            agent.tunnels.dec();
            if agent.tunnels.get() == 0 {
                agent.fault.send_replace(Some("there is no tunnel".into()));
            }
        });
        tokio::select! {
            () = wants_successor.cancelled() => Succession::Asked,
            _ = serving => Succession::Ended,
        }
    }
}

impl Outlet for AgentOutlet {
    /// The request is not read, so the proxy has no say in where the connection goes.
    async fn open(&self, _: &HeaderMap) -> Result<Opened, OpenError> {
        let Agent { target, draining, .. } = &*self.agent;
        if draining.is_cancelled() {
            return Err(OpenError::Absent);
        }
        let io = target.connect().await.map_err(|error| OpenError::Failed(error.to_string()))?;
        Ok(Opened { io, account: Account::unlimited(), draining: draining.clone() })
    }

    async fn replace_tunnel(&self) {
        let mut connected = self.agent.connected.subscribe();
        self.wants_successor.cancel();
        let _ = connected.changed().await;
    }
}
