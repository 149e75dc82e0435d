//! Wiring for the proxy's listener for agents.

use std::sync::Arc;

use prometheus::IntCounter;
use tracing::info;

use super::{App, Error};
use crate::config::Config;
use crate::net::listener::Workers;
use crate::net::reverse::TunnelRoutes;
use crate::net::tls::{self, ALPN_HTTP1, ServingCertificate};
use crate::process::bind;
use crate::proxy::agents::{AgentListener, Peers, Roster};

impl App {
    pub(super) fn listen_for_agents(
        &mut self,
        config: &Config,
        routes: Arc<TunnelRoutes>,
        certificate: Arc<ServingCertificate>,
        workers: &Workers,
    ) -> Result<(), Error> {
        let Some(settings) = &config.agents else { return Ok(()) };
        let socket = bind(settings.listen)?;
        let address = socket.local_addr()?;
        let mut tls = certificate.clone().config(tls::provider(), false)?;
        tls.alpn_protocols = vec![ALPN_HTTP1.into()];
        // A tunnel lasts for days, so its session would never be resumed.
        tls.send_tls13_tickets = 0;

        let mut peers = None;
        if !settings.peers.is_empty() {
            let linker = Peers::new(settings.peers.clone(), routes, certificate, address.port())?;
            self.tasks.spawn(linker.clone().link_forever(workers.clone()));
            peers = Some(linker);
        }
        let refusals = IntCounter::new(
            "fleetgate_agent_refusals_total",
            "Requests for a tunnel with a wrong token or a wrong proof.",
        )?;
        self.pipeline.metrics.registry.register(Box::new(refusals.clone()))?;
        let agents = AgentListener {
            tls: Arc::new(tls).into(),
            registry: self.pipeline.registry.clone(),
            budget: self.pipeline.budget.clone(),
            roster: Roster::new(self.pipeline.budget.tunnels.clone()),
            peers,
            stopping: self.stopping.clone(),
            refusals,
            closing: self.closing.clone(),
            drain: config.shutdown.drain.get(),
            unfinished: self.tunnels.clone(),
        };
        info!(%address, "listening for agents");
        Ok(self.accept(socket, workers, |socket, workers| agents.run(socket, workers))?)
    }
}
