//! The admin listener: plain HTTP, read-only, and never the cause of a call to a cluster.

mod collector;
mod listener;
mod page;
pub mod probes;
mod reply;
mod unread;

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{CONTENT_SECURITY_POLICY, HOST};
use http::uri::Authority;
use http::{Request, Response, StatusCode};
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;

pub use collector::FleetCollector;
pub use listener::AdminListener;

use crate::cluster::registry::Registry;
use crate::metrics::Metrics;
use crate::model::{ClusterId, State, Status, StatusList};
use crate::net::reverse::TunnelRoutes;
use reply::{internal_error, plain, reply, scrape};

const PATHS: &str = "try /, /health, /callers, /metrics, /livez or /readyz";
const DETAILS_ONLY: &str = "callers are shown only through a port-forward, or with adminDetails";

pub struct Admin {
    pub registry: Arc<Registry>,
    pub metrics: Arc<Metrics>,
    pub details_for_all: bool,
    /// Whether no Secret's cluster is served until the management cluster's UID is known.
    pub needs_own_uid: bool,
    /// `None` if `agents` is off.
    pub routes: Option<Arc<TunnelRoutes>>,
    /// Cancelled at SIGTERM.
    pub stopping: CancellationToken,
    /// Replies about the whole fleet are made one at a time, off the control thread.
    pub rendering: Arc<Mutex<()>>,
}

impl Admin {
    pub async fn run(self, listener: AdminListener) {
        let admin = Arc::new(self);
        listener.run(move |request, is_loopback| admin.clone().answer(request, is_loopback)).await;
    }

    async fn answer(self: Arc<Self>, request: Request<()>, is_loopback: bool) -> Response<String> {
        let details = self.details_for_all || (is_loopback && asks_for_loopback(&request));
        match request.uri().path() {
            "/livez" => plain(StatusCode::OK, "ok"),
            "/readyz" => self.readiness(),
            "/metrics" => self.render(|admin| scrape(admin.metrics.gathered())).await,
            "/" => {
                let query = request.uri().query().unwrap_or_default().as_bytes();
                let only = form_urlencoded::parse(query).find(|(name, _)| name == "cluster");
                let only = match only.map(|(_, id)| self.registry.get(&id)) {
                    Some(None) => return no_such_cluster(),
                    only => only.flatten().map(|cluster| cluster.id.clone()),
                };
                self.render(move |admin| admin.page(only.as_ref(), details)).await
            }
            path if path == "/callers" || path.starts_with("/callers/") => {
                let only = match path.trim_start_matches("/callers").trim_matches('/') {
                    _ if !details => return plain(StatusCode::FORBIDDEN, DETAILS_ONLY),
                    "" => None,
                    id => match self.registry.get(id) {
                        Some(cluster) => Some(cluster.id.clone()),
                        None => return no_such_cluster(),
                    },
                };
                let report = move |admin: &Self| admin.metrics.traffic.report(only.as_ref());
                self.render(move |admin| json(StatusCode::OK, &report(admin))).await
            }
            "/health" | "/health/" => {
                self.render(move |admin| json(StatusCode::OK, &admin.statuses(details))).await
            }
            path => match path.strip_prefix("/health/").map(|id| self.registry.get(id)) {
                Some(Some(cluster)) if details => health(&cluster.status()),
                Some(Some(cluster)) => health(&cluster.status().without_details()),
                Some(None) => no_such_cluster(),
                None => plain(StatusCode::NOT_FOUND, PATHS),
            },
        }
    }

    fn statuses(&self, details: bool) -> StatusList {
        let all = self.registry.statuses();
        if details { all } else { all.without_details() }
    }

    fn page(&self, only: Option<&ClusterId>, details: bool) -> Response<String> {
        let mut list = self.statuses(details);
        list.items.retain(|status| only.is_none_or(|id| id.as_str() == status.id));
        let callers = details.then(|| self.metrics.traffic.report(only));
        let page = page::render(list, callers.as_ref(), self.registry.is_synced());
        let mut reply = reply(StatusCode::OK, "text/html; charset=utf-8", page);
        reply.headers_mut().extend(page::policy().map(|policy| (CONTENT_SECURITY_POLICY, policy)));
        reply
    }

    /// A sick managed cluster never makes the proxy unready.
    fn readiness(&self) -> Response<String> {
        let shared = &self.registry.shared;
        // In an outage of the management cluster, the replica still serves what it can.
        let lacks_own_uid = self.needs_own_uid
            && shared.own_cluster.as_ref().is_some_and(|own| own.uid.get().is_none())
            && shared.coverage.management().is_some_and(|management| management.up);
        let why_not = if self.stopping.is_cancelled() {
            "shutting down"
        } else if !shared.locks.lock().is_fleet_listed() {
            "the locks have not been read; see the log"
        } else if !self.registry.is_synced() {
            "the sources have not synced; see the log"
        } else if lacks_own_uid {
            "the management cluster's namespace kube-system has not been read; see the log"
        } else if let Some(why) =
            self.routes.as_ref().and_then(|routes| routes.peers.why_not_ready())
        {
            return plain(StatusCode::SERVICE_UNAVAILABLE, &why);
        } else {
            return plain(StatusCode::OK, "ok");
        };
        plain(StatusCode::SERVICE_UNAVAILABLE, why_not)
    }

    async fn render(
        self: Arc<Self>,
        make: impl FnOnce(&Self) -> Response<String> + Send + 'static,
    ) -> Response<String> {
        let rendered = one_at_a_time(self.rendering.clone(), move || make(&self)).await;
        rendered.unwrap_or_else(|error| internal_error(&error))
    }
}

/// Runs a render on the blocking pool. The task holds the lock, since it runs on after its client
/// leaves.
async fn one_at_a_time<T: Send + 'static>(
    turns: Arc<Mutex<()>>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let turn = turns.lock_owned().await;
    tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    })
    .await
}

/// A sidecar that dials loopback passes on its own caller's `Host`, and so does a browser that a web
/// page has sent to a port-forward by DNS rebinding.
fn asks_for_loopback(request: &Request<()>) -> bool {
    let host = request.headers().get(HOST).map(|host| Authority::try_from(host.as_bytes()));
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    host.and_then(Result::ok).is_some_and(|host| {
        host.host() == "localhost"
            || host.host().trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    })
}

fn no_such_cluster() -> Response<String> {
    plain(StatusCode::NOT_FOUND, "no such cluster")
}

fn health(status: &Status) -> Response<String> {
    match status.state {
        State::Healthy => json(StatusCode::OK, status),
        _ => json(StatusCode::SERVICE_UNAVAILABLE, status),
    }
}

fn json(code: StatusCode, value: &impl Serialize) -> Response<String> {
    match serde_json::to_string_pretty(value) {
        Ok(text) => reply(code, "application/json", text + "\n"),
        Err(error) => internal_error(&error),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_render_keeps_its_turn_after_its_client_has_left() {
        let turns = Arc::<Mutex<()>>::default();
        let (finish, finished) = std::sync::mpsc::channel();
        assert!(one_at_a_time(turns.clone(), move || finished.recv()).now_or_never().is_none());
        assert!(turns.try_lock().is_err());
        finish.send(()).unwrap();
        one_at_a_time(turns, || ()).await.unwrap();
    }

    #[test]
    fn only_localhost_and_loopback_addresses_ask_for_loopback() {
        let asks =
            |host| asks_for_loopback(&Request::get("/").header(HOST, host).body(()).unwrap());
        for host in ["localhost:8080", "127.0.0.1", "[::1]:8080", "[::ffff:127.0.0.1]:8080"] {
            assert!(asks(host), "{host}");
        }
        for host in ["192.0.2.9:8080", "0.0.0.0:8080", "rebound.example:8080", ""] {
            assert!(!asks(host), "{host}");
        }
        assert!(!asks_for_loopback(&Request::new(())));
    }
}
