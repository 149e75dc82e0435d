//! The one way to a cluster: DNS, the address policy, TCP, any proxy, and TLS.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::CertificateError;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::address::AddressPolicy;
use super::endpoint::{Endpoint, HostPort};
use super::{egress, resolve};
use crate::config::Upstream;
use crate::model::Stage;
use crate::net::budget::Descriptor;
use crate::net::tls::ALPN_H2;
use crate::net::wire::Socket;
use crate::util::text::root_cause;

/// How long one address has before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

/// A socket, or a tunnel through a proxy.
pub trait Io: Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = TlsStream<Box<dyn Io>>;

/// Why a dial failed. The stage is `Resolve` if the name leads only to addresses that a Secret may
/// not name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DialError {
    pub stage: Stage,
    pub message: Arc<str>,
}

pub async fn dial(
    endpoint: &Endpoint,
    alpn: &[&[u8]],
    settings: &Upstream,
    descriptor: Descriptor,
    deadline: Instant,
) -> Result<Stream, DialError> {
    let server = &endpoint.server.address;
    let first_hop = endpoint.proxy.as_ref().map_or(server, |proxy| &proxy.address);

    let found = resolve(&first_hop.host, first_hop.port);
    let found = step(Stage::Dns, "look up", first_hop, deadline, found).await?;
    let addresses = permitted(first_hop, found, endpoint.policy)?;

    let connected = async {
        let first = addresses.first().copied();
        let attempt = async |address| {
            // An attempt that runs beside the first needs a descriptor of its own.
            let _beside = match Some(address) == first {
                true => None,
                false => Some(descriptor.another().map_err(io::Error::other)?),
            };
            TcpStream::connect(address).await
        };
        let stream = first_to_connect(addresses, attempt).await?;
        let socket =
            Socket::new(stream, settings.ping_interval.get(), settings.ping_timeout.get())?;
        Ok(Box::new(socket.counted_by(descriptor)) as Box<dyn Io>)
    };
    let mut io = step(Stage::Connect, "connect to", first_hop, deadline, connected).await?;
    if let Some(proxy) = &endpoint.proxy {
        let opened = egress::open(io, proxy, server);
        io = step(Stage::Connect, "tunnel through the proxy at", first_hop, deadline, opened)
            .await?;
    }

    let connector = TlsConnector::from(endpoint.tls.clone());
    let alpn = alpn.iter().map(|protocol| protocol.to_vec()).collect();
    let handshake = connector.with_alpn(alpn).connect(endpoint.tls_name.clone(), io);
    let mut stream = step(Stage::Tls, "set up TLS with", server, deadline, handshake).await?;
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
    stage: Stage,
    action: &str,
    peer: &HostPort,
    deadline: Instant,
    work: impl Future<Output = io::Result<T>>,
) -> Result<T, DialError> {
    let (stage, cause) = match timeout_at(deadline, work).await {
        Ok(Ok(done)) => return Ok(done),
        Ok(Err(error)) => (stage, explain(stage, &error)),
        // Report a TLS timeout as a failure to connect, since the kernel accepts connections for a
        // frozen server.
        Err(_) if stage == Stage::Tls => (
            Stage::Connect,
            "it accepts connections and does not answer within upstream.connectTimeout".into(),
        ),
        Err(_) => (stage, "no answer within upstream.connectTimeout".into()),
    };
    Err(DialError { stage, message: format!("cannot {action} {peer}: {cause}").into() })
}

fn explain(stage: Stage, error: &io::Error) -> String {
    use CertificateError::*;
    let remedy = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "; the CA in the kubeconfig did not issue the server's certificate, so update the CA"
        }
        Some(rustls::Error::InvalidCertificate(
            NotValidForName | NotValidForNameContext { .. },
        )) => "; set tls-server-name to a name that the certificate has",
        Some(rustls::Error::InvalidMessage(_)) => {
            "; that port does not seem to speak TLS, so check the server's URL"
        }
        Some(rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. })) => {
            "; renew the server's certificate"
        }
        _ if stage == Stage::Tls => {
            "; check the server's URL, and any load balancer in front of it"
        }
        _ => "",
    };
    format!("{}{remedy}", root_cause(error))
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
    let mut waiting = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(waiting.next().map(&connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_slow) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(ips: &[&str]) -> Vec<SocketAddr> {
        ips.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 443)).collect()
    }

    fn resolving_to(ips: &[&str]) -> Result<Vec<SocketAddr>, DialError> {
        let peer = HostPort { host: "api.example.com".into(), port: 443 };
        permitted(&peer, addresses(ips), AddressPolicy { allow_loopback: false })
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
