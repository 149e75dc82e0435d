//! The one way to a cluster: DNS, the address policy, TCP and any proxy, or else an agent's
//! tunnel, and then TLS.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use super::address::AddressPolicy;
use super::endpoint::{Endpoint, HostPort};
use super::{egress, resolve};
use crate::model::Stage;
use crate::net::budget::{Account, Descriptor};
use crate::net::request::DialError;
use crate::net::reverse;
use crate::net::tls::{self, ALPN_H2, Rejection};
use crate::net::wire::{Io, Socket};
use crate::util::race::first_success;

/// How long one address has before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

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
}

impl Dial<'_> {
    /// Opens a connection to a cluster as far as TLS. One through a tunnel has no socket, and still
    /// keeps its descriptor, since that is what limits a cluster's connections.
    pub async fn connect_to_cluster(
        &self,
        descriptor: Descriptor,
        account: &Arc<Account>,
    ) -> Result<Box<dyn Io>, DialError> {
        let Some(route) = &self.endpoint.route else {
            return self.connect(Some(descriptor)).await;
        };
        let server = &self.endpoint.server.address;
        let opened =
            self.step(Stage::Connect, "go through an agent to", server, route.open(account));
        Ok(Box::new(opened.await?.keeping(descriptor)))
    }

    /// Opens a socket as far as TLS. Only a cluster's connections have a `descriptor`.
    pub async fn connect(&self, descriptor: Option<Descriptor>) -> Result<Box<dyn Io>, DialError> {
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
        let addresses = permitted(first_hop, found, policy)?;

        let connected = async {
            let first = addresses.first().copied();
            let attempt = async |address| {
                // An attempt that runs beside the first needs a descriptor of its own.
                let beside = descriptor.as_ref().filter(|_| Some(address) != first);
                let _beside =
                    beside.map(Descriptor::another).transpose().map_err(io::Error::other)?;
                TcpStream::connect(address).await
            };
            let stream = first_to_connect(addresses, attempt).await?;
            let (quiet, interval) = self.keep_alive;
            let socket = Socket::new(stream, quiet, interval)?;
            Ok(Box::new(match descriptor {
                Some(descriptor) => socket.counted_by(descriptor),
                None => socket,
            }) as Box<dyn Io>)
        };
        let io = self.step(Stage::Connect, "connect to", first_hop, connected).await?;
        let Some(proxy) = &endpoint.proxy else {
            return Ok(io);
        };
        let opened = egress::open(io, proxy, &endpoint.server);
        self.step(Stage::Connect, "tunnel through the proxy at", first_hop, opened).await
    }

    pub async fn start_tls(
        &self,
        io: Box<dyn Io>,
        alpn: &[&[u8]],
    ) -> Result<ClusterTls, DialError> {
        let endpoint = self.endpoint;
        let connector = TlsConnector::from(endpoint.tls.clone());
        let alpn = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        let handshake = connector.with_alpn(alpn).connect(endpoint.tls_name.clone(), io);
        let server = &endpoint.server.address;
        let stream = self.step(Stage::Tls, "set up TLS with", server, handshake).await;
        let mut stream = stream
            .inspect_err(|_| endpoint.route.iter().for_each(|route| route.prefer_another()))?;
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

/// For a connection through a tunnel, the token that is cancelled when the tunnel is about to end.
pub fn draining(stream: &ClusterTls) -> Option<CancellationToken> {
    let io: &dyn Any = &**stream.get_ref().0;
    io.downcast_ref::<reverse::TunnelStream>().map(|stream| stream.draining.clone())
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

/// Tries every address, starting the next when one fails or is slow.
async fn first_to_connect<T, F>(
    addresses: Vec<SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let attempts = Vec::from_iter(addresses.into_iter().map(connect));
    let outcome = first_success(attempts.into_iter(), HEAD_START).await;
    outcome.map_err(|mut all| all.pop().unwrap_or(io::Error::other("the name has no address")))
}

#[cfg(test)]
mod tests {
    use super::*;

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
    async fn every_address_is_tried_past_ones_that_refuse_or_hang() {
        let fake = async |address: SocketAddr| match address.ip().to_string().as_str() {
            "192.0.2.1" => Err(io::ErrorKind::ConnectionRefused.into()),
            "192.0.2.2" => std::future::pending().await,
            _ => Ok(address),
        };
        let all = addresses(&["192.0.2.1", "192.0.2.2", "192.0.2.3"]);
        assert_eq!(first_to_connect(all.clone(), fake).await.unwrap(), all[2]);
        let error = first_to_connect(all[..1].into(), fake).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }
}
