//! The HTTP/1.1 request with which a tunnel begins.

use std::convert::Infallible;
use std::future::ready;
use std::io;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{
    CONNECTION, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
    USER_AGENT,
};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::WebSocket;
use crate::model::names;
use crate::net::wire::{Io, request_upgrade};

/// The path of a request for a tunnel. It names a version, so that another protocol can get another
/// path.
const PATH: &str = "/tunnel/v1";
/// Where a balancer may ask whether to send agents here. Google's asks for the first.
const HEALTH_PATHS: [&str; 2] = ["/", "/healthz"];
const MAX_HEAD: usize = 8 << 10;
/// The constant of RFC 6455, section 1.3.
const WEBSOCKET_GUID: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

/// Asks for a tunnel, with `headers` to say who is asking. A balancer may route by `base_path`.
pub async fn request(
    io: Box<dyn Io>,
    host: &str,
    base_path: &str,
    headers: HeaderMap,
) -> io::Result<Response<WebSocket>> {
    let mut request = Request::get(format!("{base_path}{PATH}"))
        .header(HOST, host)
        .header(USER_AGENT, names::AGENT)
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, "13")
        .header(SEC_WEBSOCKET_KEY, STANDARD.encode(fastrand::u128(..).to_le_bytes()))
        .body(String::new())
        .map_err(io::Error::other)?;
    request.headers_mut().extend(headers);
    let reply = request_upgrade(io, request, StatusCode::SWITCHING_PROTOCOLS).await?;
    Ok(reply.map(WebSocket::client))
}

/// Answers one request. `admit` gets the headers of a request for a tunnel, and returns what it
/// makes of them and the headers for the reply. A refusal has a code, and says nothing else.
pub async fn accept<T>(
    io: Box<dyn Io>,
    is_healthy: impl Fn() -> bool,
    admit: impl Fn(&HeaderMap) -> Result<(T, HeaderMap), StatusCode>,
) -> io::Result<(WebSocket, T)> {
    let admitted = Mutex::new(None);
    let answer = |mut request: Request<_>| {
        if HEALTH_PATHS.contains(&request.uri().path()) && request.method().is_safe() {
            return Ok(plain(if is_healthy() {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            }));
        }
        let key = websocket_key(&request).ok_or(StatusCode::NOT_FOUND)?;
        let (verdict, headers) = admit(request.headers())?;
        let reply = switch(key, headers);
        *admitted.lock() = Some((hyper::upgrade::on(&mut request), verdict));
        Ok(reply)
    };
    let service =
        service_fn(|request| ready(Ok::<_, Infallible>(answer(request).unwrap_or_else(plain))));
    let connection = hyper::server::conn::http1::Builder::new()
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(io), service);
    connection.with_upgrades().await.map_err(io::Error::other)?;
    let (upgrade, verdict) = admitted.lock().take().ok_or(io::Error::other("it was refused"))?;
    let upgraded = upgrade.await.map_err(io::Error::other)?;
    // Take the connection out of hyper's wrapper, which would keep its buffer for the tunnel's life.
    let parts =
        upgraded.downcast::<TokioIo<Box<dyn Io>>>().ok().filter(|it| it.read_buf.is_empty());
    let parts = parts.ok_or(io::Error::other("it sent data before it had the reply"))?;
    Ok((WebSocket::server(parts.io.into_inner()), verdict))
}

fn websocket_key<B>(request: &Request<B>) -> Option<&HeaderValue> {
    let protocol = request.headers().get(UPGRADE)?;
    let is_for_tunnel = request.method() == "GET"
        && request.uri().path().ends_with(PATH)
        && protocol.as_bytes().eq_ignore_ascii_case(b"websocket");
    request.headers().get(SEC_WEBSOCKET_KEY).filter(|_| is_for_tunnel)
}

fn switch(key: &HeaderValue, mut headers: HeaderMap) -> Response<String> {
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key.as_bytes(), WEBSOCKET_GUID].concat());
    headers.extend(STANDARD.encode(hash).try_into().map(|value| (SEC_WEBSOCKET_ACCEPT, value)));
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    let mut reply = Response::default();
    *reply.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    *reply.headers_mut() = headers;
    reply
}

fn plain(code: StatusCode) -> Response<String> {
    let mut reply = Response::default();
    *reply.status_mut() = code;
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_has_the_value_that_the_rfc_gives_for_its_sample_key() {
        let reply = switch(&HeaderValue::from_static("dGhlIHNhbXBsZSBub25jZQ=="), HeaderMap::new());
        assert_eq!(reply.headers()[SEC_WEBSOCKET_ACCEPT], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    }
}
