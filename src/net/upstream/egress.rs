//! A kubeconfig's `proxy-url`: HTTP CONNECT, in the clear or over TLS, and SOCKS5.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_rustls::TlsConnector;
use tokio_socks::tcp::Socks5Stream;

use super::dial::Io;
use super::endpoint::{HostPort, Proxy, ProxyProtocol, tls_name};

/// Turns a connection to `proxy` into one to `target`. The proxy looks the target's name up.
pub async fn open(io: Box<dyn Io>, proxy: &Proxy, target: &HostPort) -> io::Result<Box<dyn Io>> {
    match &proxy.protocol {
        ProxyProtocol::Http => connect(io, proxy, target).await,
        ProxyProtocol::Https(tls) => {
            let name = tls_name(&proxy.address.host).ok_or(io::ErrorKind::InvalidInput)?;
            let io = TlsConnector::from(tls.clone()).connect(name, io).await?;
            connect(Box::new(io), proxy, target).await
        }
        ProxyProtocol::Socks5 => {
            let target = (target.host.as_str(), target.port);
            let stream = match proxy.login() {
                Some((user, password)) => {
                    Socks5Stream::connect_with_password_and_socket(io, target, user, password).await
                }
                None => Socks5Stream::connect_with_socket(io, target).await,
            };
            Ok(stream.map_err(io::Error::other)?.into_inner())
        }
    }
}

async fn connect(io: Box<dyn Io>, proxy: &Proxy, target: &HostPort) -> io::Result<Box<dyn Io>> {
    let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
    if let Some((user, password)) = proxy.login() {
        let login = STANDARD.encode(format!("{user}:{password}"));
        request = request.header(PROXY_AUTHORIZATION, format!("Basic {login}"));
    }
    let request = request.body(String::new()).map_err(io::Error::other)?;

    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(io)).await;
    let (mut sender, connection) = handshake.map_err(io::Error::other)?;
    let exchange = async {
        let reply = sender.send_request(request).await.map_err(io::Error::other)?;
        match reply.status() {
            StatusCode::OK => hyper::upgrade::on(reply).await.map_err(io::Error::other),
            refusal => Err(io::Error::other(format!("it answered {refusal}"))),
        }
    };
    let driver = async {
        // Ignore the connection's error, since the exchange gets it too.
        let _ = connection.with_upgrades().await;
        std::future::pending().await
    };
    tokio::select! {
        upgraded = exchange => Ok(Box::new(TokioIo::new(upgraded?))),
        never = driver => never,
    }
}
