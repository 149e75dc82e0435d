//! Forward proxies: HTTP CONNECT, in the clear or over TLS, and SOCKS5.

use std::io;

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, StatusCode};
use tokio_rustls::TlsConnector;
use tokio_socks::tcp::Socks5Stream;

use super::endpoint::{ForwardProxy, HostPort, ProxyProtocol, Server, tls_name};
use crate::net::tls::Rejection;
use crate::net::wire::{Io, request_upgrade};

/// Turns a connection to `proxy` into one to the server. The proxy looks the server's name up.
///
/// As in Go, an HTTP proxy is asked for no tunnel to a server without TLS. It gets each request with
/// its whole URL instead.
pub async fn open(
    io: Box<dyn Io>,
    proxy: &ForwardProxy,
    server: &Server,
) -> io::Result<Box<dyn Io>> {
    let target = &server.address;
    let tunnel = async |io| if server.has_tls { connect(io, proxy, target).await } else { Ok(io) };
    match &proxy.protocol {
        ProxyProtocol::Http => tunnel(io).await,
        ProxyProtocol::Https(config) => {
            let name = tls_name(&proxy.address.host).ok_or(io::ErrorKind::InvalidInput)?;
            let io =
                TlsConnector::from(config.clone()).connect(name, io).await.map_err(about_proxy)?;
            tunnel(Box::new(io)).await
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

/// The usual advice for an unknown issuer would have the cluster's CA replaced.
fn about_proxy(error: io::Error) -> io::Error {
    if Rejection::behind(&error) != Some(&Rejection::UnknownIssuer) {
        return error;
    }
    io::Error::other(
        "its certificate is checked against the kubeconfig's CA, as in kubectl; add the proxy's CA \
         to that bundle",
    )
}

async fn connect(
    io: Box<dyn Io>,
    proxy: &ForwardProxy,
    target: &HostPort,
) -> io::Result<Box<dyn Io>> {
    let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
    if let Some(login) = proxy.authorization() {
        request = request.header(PROXY_AUTHORIZATION, login);
    }
    let request = request.body(String::new()).map_err(io::Error::other)?;
    Ok(request_upgrade(io, request, StatusCode::OK).await?.into_body())
}
