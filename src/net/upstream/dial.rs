//! The one way to a cluster: DNS, the address policy, TCP and any proxy, or else an agent's
//! tunnel, and then TLS.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::address::AddressPolicy;
use super::endpoint::{Endpoint, HostPort};
use super::{egress, resolve};
use crate::model::Stage;
use crate::net::budget::{Account, Descriptor, OverBudget};
use crate::net::request::DialError;
use crate::net::reverse::TunnelStream;
use crate::net::tls::{self, ALPN_H2, Rejection};
use crate::net::wire::{Io, Socket};
use crate::util::race::first_success;

pub type ClusterTls = TlsStream<Box<dyn Io>>;

/// How long a dial may take, and how a message names that.
#[derive(Clone, Copy)]
pub struct DialTimeout {
    pub duration: Duration,
    pub name: &'static str,
}

/// One attempt to open a connection.
pub struct Dial<'a> {
    pub endpoint: &'a Endpoint,
    pub began: Instant,
    pub timeout: DialTimeout,
    /// For TCP's keep-alive: the silence before a probe, and the pause between probes.
    pub keep_alive: (Duration, Duration),
    /// Counts each attempt's connection. Only a cluster's are counted.
    pub count: &'a (dyn Fn() -> Result<Descriptor, OverBudget> + Sync),
}

/// A connection, and the address that it was made to, unless it is in a tunnel.
pub type Reached<T> = (T, Option<SocketAddr>);

impl Dial<'_> {
    /// Opens a connection with TLS. `account` pays for what one in a tunnel holds.
    pub async fn connect_with_tls(
        &self,
        alpn: &[&[u8]],
        account: &Arc<Account>,
    ) -> Result<Reached<ClusterTls>, DialError> {
        let attempt = async || {
            let Some(route) = &self.endpoint.route else {
                return self.connect(|io| self.start_tls(io, alpn)).await;
            };
            let opened = async {
                let descriptor = (self.count)().map_err(io::Error::other)?;
                Ok(route.open(account).await?.keeping(descriptor))
            };
            let server = &self.endpoint.server.address;
            let io = self.step(Stage::Connect, "go through an agent to", server, opened).await?;
            let stream = self.start_tls(Box::new(io), alpn).await;
            Ok((stream.inspect_err(|_| route.prefer_another())?, None))
        };
        // A balancer may have given the first attempt to a frozen server.
        let second = async {
            sleep(self.timeout.duration / 2).await;
            Box::pin(attempt()).await
        };
        tokio::select! {
            biased;
            outcome = attempt() => outcome,
            Ok(reached) = second => Ok(reached),
        }
    }

    /// Tries every address, starting the next when one fails or is slow. An attempt has succeeded only
    /// once `finish` has, since the kernel accepts connections for a frozen server.
    pub async fn connect<T, F: Future<Output = Result<T, DialError>>>(
        &self,
        finish: impl Fn(Box<dyn Io>) -> F,
    ) -> Result<Reached<T>, DialError> {
        let endpoint = self.endpoint;
        let server = &endpoint.server.address;
        let (first_hop, policy) = match &endpoint.proxy {
            Some(proxy) => (&proxy.address, proxy.policy(endpoint.policy)),
            None => (server, endpoint.policy),
        };

        let found = async {
            match (resolve(&first_hop.host, first_hop.port).await, &endpoint.fallback_host) {
                (Err(error), Some(other)) => resolve(other, first_hop.port).await.or(Err(error)),
                (outcome, _) => outcome,
            }
        };
        let found = self.step(Stage::Dns, "look up", first_hop, found).await?;
        self.race(first_hop, permitted(first_hop, found, policy)?, finish).await
    }

    async fn race<T, F: Future<Output = Result<T, DialError>>>(
        &self,
        first_hop: &HostPort,
        mut addresses: Vec<SocketAddr>,
        finish: impl Fn(Box<dyn Io>) -> F,
    ) -> Result<Reached<T>, DialError> {
        let endpoint = self.endpoint;
        let head_start = endpoint.preference.sort(&mut addresses);

        let (finish, order) = (&finish, &addresses[..]);
        let attempts = order.iter().map(|&address| async move {
            let began = Instant::now();
            let done = finish(self.open_socket(first_hop, address).await?).await?;
            endpoint.preference.note_success(order, address, began.elapsed());
            Ok((done, Some(address)))
        });
        let failures = match first_success(Vec::from_iter(attempts).into_iter(), head_start).await {
            Ok(reached) => return Ok(reached),
            Err(failures) => failures,
        };
        // A refused certificate says more than another address's silence.
        let telling =
            failures.into_iter().max_by_key(|failure: &DialError| failure.stage == Stage::Tls);
        Err(telling.unwrap_or_else(|| DialError {
            stage: Stage::Dns,
            message: format!("cannot look up {first_hop}: the name has no address").into(),
            rejection: None,
        }))
    }

    /// Connects to one address of the server or of its proxy.
    async fn open_socket(
        &self,
        first_hop: &HostPort,
        address: SocketAddr,
    ) -> Result<Box<dyn Io>, DialError> {
        let endpoint = self.endpoint;
        let connected = async {
            let descriptor = (self.count)().map_err(io::Error::other)?;
            let (quiet, interval) = self.keep_alive;
            let socket = Socket::new(TcpStream::connect(address).await?, quiet, interval)?;
            Ok(Box::new(socket.counted_by(descriptor)) as Box<dyn Io>)
        };
        let io = self.step(Stage::Connect, "connect to", first_hop, connected).await?;
        let Some(proxy) = &endpoint.proxy else {
            return Ok(io);
        };
        let opened = egress::open(io, proxy, &endpoint.server);
        self.step(Stage::Connect, "tunnel through the proxy at", first_hop, opened).await
    }

    async fn start_tls(&self, io: Box<dyn Io>, alpn: &[&[u8]]) -> Result<ClusterTls, DialError> {
        let endpoint = self.endpoint;
        let connector = TlsConnector::from(endpoint.tls.clone());
        let alpn = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        let handshake = connector.with_alpn(alpn).connect(endpoint.tls_name.clone(), io);
        let server = &endpoint.server.address;
        let mut stream = self.step(Stage::Tls, "set up TLS with", server, handshake).await?;
        let (io, session) = stream.get_mut();
        // The HTTP/2 driver reads all that there is, so a larger buffer is never left full.
        if session.alpn_protocol() == Some(ALPN_H2)
            && let Some(socket) = (&mut **io as &mut dyn Any).downcast_mut::<Socket>()
        {
            socket.read_eagerly();
        }
        Ok(stream)
    }

    pub async fn step<T>(
        &self,
        stage: Stage,
        action: &str,
        peer: &HostPort,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, DialError> {
        let DialTimeout { duration, name } = self.timeout;
        let outcome = timeout_at(self.began + duration, work).await;
        let failure = outcome.as_ref().ok().and_then(|outcome| outcome.as_ref().err());
        let rejection = failure.and_then(|error| Rejection::behind(error)).cloned().map(Box::new);
        let (stage, mut cause) = match outcome {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(error)) => (stage, explain(stage, &error)),
            // Report a TLS timeout as a failure to connect, since the kernel accepts connections for
            // a frozen server.
            Err(_) if stage == Stage::Tls => (
                Stage::Connect,
                format!("it accepts connections and does not answer within {name}"),
            ),
            Err(_) => (stage, format!("no answer within {name}")),
        };
        if let Some(variable) = self.endpoint.ignored_variable {
            cause += &format!(
                " ({variable} is ignored; set upstream.proxyFromEnvironment to follow it; a \
                 kubeconfig can also name a proxy-url)"
            );
        }
        Err(DialError {
            stage,
            message: format!("cannot {action} {peer}: {cause}").into(),
            rejection,
        })
    }
}

/// The connection's stream in a tunnel, if it runs in one.
pub fn in_tunnel(stream: &ClusterTls) -> Option<&TunnelStream> {
    (&**stream.get_ref().0 as &dyn Any).downcast_ref()
}

fn explain(stage: Stage, error: &io::Error) -> String {
    let is_tls_error = error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    let remedy = match stage == Stage::Tls && !is_tls_error {
        true => "; check the server's URL, and any load balancer in front of it",
        false => "",
    };
    format!("{}{remedy}", tls::explain(error))
}

/// Keeps the resolved addresses that the policy allows. A harmless name can resolve to anything.
fn permitted(
    peer: &HostPort,
    found: Vec<SocketAddr>,
    policy: AddressPolicy,
) -> Result<Vec<SocketAddr>, DialError> {
    let verdict = |address: &SocketAddr| policy.judge(address.ip());
    let (allowed, refused): (Vec<_>, Vec<_>) = found.into_iter().partition(|a| verdict(a).is_ok());
    match refused.first().map(verdict) {
        Some(Err(why)) if allowed.is_empty() => Err(DialError {
            stage: Stage::Resolve,
            message: format!("{} resolves to {why}", peer.host).into(),
            rejection: None,
        }),
        _ => Ok(allowed),
    }
}

#[cfg(test)]
mod tests {
    use lab::{Relay, Scripted};
    use serde_json::json;

    use super::*;
    use crate::testing::fixtures;

    fn addresses(ips: &[&str]) -> Vec<SocketAddr> {
        ips.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 443)).collect()
    }

    fn resolving_to(ips: &[&str]) -> Result<Vec<SocketAddr>, DialError> {
        let peer = HostPort { host: "api.example.com".into(), port: 443 };
        permitted(&peer, addresses(ips), AddressPolicy::default())
    }

    #[test]
    fn a_name_that_resolves_to_a_forbidden_address_is_refused() {
        for ip in ["169.254.169.254", "127.0.0.1", "::ffff:127.0.0.1"] {
            assert_eq!(resolving_to(&[ip]).unwrap_err().stage, Stage::Resolve, "{ip}");
        }
    }

    #[test]
    fn forbidden_addresses_are_dropped_from_a_mixed_answer() {
        let answer = resolving_to(&["169.254.169.254", "192.0.2.1", "::1"]);
        assert_eq!(answer, Ok(addresses(&["192.0.2.1"])));
    }

    #[tokio::test]
    async fn an_address_that_accepts_and_never_answers_is_passed_over_and_then_tried_last() {
        let server = Scripted::plain().await;
        let frozen = Relay::to(server.address).await;
        frozen.freeze();
        let spec = fixtures::spec(&[server.kubeconfig().to_string()]);
        let pool =
            fixtures::cluster(&fixtures::config(&json!({})), spec).generations()[0].pool.clone();
        let dial = Dial {
            endpoint: pool.endpoint(),
            began: Instant::now(),
            timeout: DialTimeout { duration: Duration::from_secs(90), name: "a test's patience" },
            keep_alive: Default::default(),
            count: &|| Ok(Descriptor::default()),
        };
        let mut both = [frozen.address, server.address];
        let reached =
            dial.race(&dial.endpoint.server.address, both.into(), |io| dial.start_tls(io, &[]));
        assert_eq!(reached.await.unwrap().1, Some(server.address));
        dial.endpoint.preference.sort(&mut both);
        assert_eq!(both, [server.address, frozen.address]);
    }
}
