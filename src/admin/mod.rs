//! The admin listener: plain HTTP, read-only, and never the cause of a call to a cluster.

mod collector;
mod listener;
mod page;
pub mod probes;
mod reply;
mod unread;

use std::net::SocketAddr;
use std::sync::Arc;

use http::header::{CONTENT_SECURITY_POLICY, HOST};
use http::uri::Authority;
use http::{Request, Response, StatusCode};
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;

pub use collector::FleetCollector;
pub use listener::Listener;

use crate::cluster::registry::Registry;
use crate::metrics::Metrics;
use crate::model::{ClusterId, State, Status, StatusList};
use reply::{PLAIN, internal_error, reply, scrape};

const DETAILS_ONLY: &str = "callers are shown only through a port-forward, or with adminDetails\n";

pub struct Admin {
    pub registry: Arc<Registry>,
    pub metrics: Arc<Metrics>,
    pub details_for_all: bool,
    /// Cancelled at SIGTERM.
    pub stopping: CancellationToken,
    /// Replies about the whole fleet are made one at a time, off the control thread.
    pub rendering: Arc<Mutex<()>>,
}

impl Admin {
    pub async fn run(self, listener: Listener) {
        let admin = Arc::new(self);
        listener.run(move |request, peer| admin.clone().answer(request, peer)).await;
    }

    async fn answer(self: Arc<Self>, request: Request<()>, peer: SocketAddr) -> Response<String> {
        let details = self.details_for_all || is_local(&request, peer);
        let all = move |admin: &Self| match details {
            true => admin.registry.statuses(),
            false => admin.registry.statuses().without_details(),
        };
        match request.uri().path() {
            "/livez" => reply(StatusCode::OK, PLAIN, "ok\n"),
            "/readyz" => self.readiness(),
            "/metrics" => self.render(|admin| scrape(&admin.metrics.registry)).await,
            "/" => {
                let query = request.uri().query().unwrap_or_default().as_bytes();
                let only = form_urlencoded::parse(query).find(|(name, _)| name == "cluster");
                let only = match only.map(|(_, id)| self.registry.get(&id)) {
                    Some(None) => return no_such_cluster(),
                    only => only.flatten().map(|cluster| cluster.id.clone()),
                };
                self.render(move |admin| admin.page(all(admin), only.as_ref(), details)).await
            }
            path if path == "/callers" || path.starts_with("/callers/") => {
                let only = match path.trim_start_matches("/callers").trim_matches('/') {
                    _ if !details => return reply(StatusCode::FORBIDDEN, PLAIN, DETAILS_ONLY),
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
                self.render(move |admin| json(StatusCode::OK, &all(admin))).await
            }
            path => match path.strip_prefix("/health/").map(|id| self.registry.get(id)) {
                Some(Some(cluster)) if details => health(&cluster.status()),
                Some(Some(cluster)) => health(&cluster.status().without_details()),
                Some(None) => no_such_cluster(),
                None => reply(
                    StatusCode::NOT_FOUND,
                    PLAIN,
                    "try /, /health, /callers, /metrics, /livez or /readyz\n",
                ),
            },
        }
    }

    fn page(
        &self,
        mut list: StatusList,
        only: Option<&ClusterId>,
        details: bool,
    ) -> Response<String> {
        list.items.retain(|status| only.is_none_or(|id| id.as_str() == status.id));
        let callers = details.then(|| self.metrics.traffic.report(only));
        let page = page::render(list, callers.as_ref(), self.registry.is_synced());
        let mut reply = reply(StatusCode::OK, "text/html; charset=utf-8", page);
        reply.headers_mut().extend(page::policy().map(|policy| (CONTENT_SECURITY_POLICY, policy)));
        reply
    }

    /// A sick managed cluster never makes the proxy unready.
    fn readiness(&self) -> Response<String> {
        match (self.stopping.is_cancelled(), self.registry.is_synced()) {
            (true, _) => reply(StatusCode::SERVICE_UNAVAILABLE, PLAIN, "shutting down\n"),
            (_, false) => reply(
                StatusCode::SERVICE_UNAVAILABLE,
                PLAIN,
                "the sources have not synced; see the log\n",
            ),
            (_, true) => reply(StatusCode::OK, PLAIN, "ok\n"),
        }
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

/// Whether a request may see full statuses. The `Host` must be local as well as the peer, or a web
/// page could reach a port-forward by DNS rebinding.
fn is_local(request: &Request<()>, peer: SocketAddr) -> bool {
    let host = request.headers().get(HOST).map(|host| Authority::try_from(host.as_bytes()));
    let is_literal = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
    };
    peer.ip().to_canonical().is_loopback()
        && host.is_none_or(|host| host.is_ok_and(|host| is_literal(host.host())))
}

fn no_such_cluster() -> Response<String> {
    reply(StatusCode::NOT_FOUND, PLAIN, "no such cluster\n")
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
    fn details_are_for_a_peer_on_loopback_that_asked_for_a_local_host() {
        let sees_details = |peer: &str, host| {
            is_local(&Request::get("/").header(HOST, host).body(()).unwrap(), peer.parse().unwrap())
        };
        assert!(sees_details("127.0.0.1:5000", "localhost:8080"));
        assert!(sees_details("[::ffff:127.0.0.1]:5000", "[::1]:8080"));
        assert!(!sees_details("192.0.2.9:5000", "localhost:8080"));
        assert!(!sees_details("127.0.0.1:5000", "rebound.example:8080"));
    }
}
