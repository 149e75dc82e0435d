//! The dialler as a connector for hyper-util's client, which makes fleetgate's own calls: to the
//! management cluster, to token services, and those of the commands.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::dial::{Dial, DialTimeout};
use super::endpoint::Endpoint;
use crate::net::budget::{Account, Descriptor};
use crate::net::tls::ALPN_HTTP1;
use crate::net::wire::Io;

const KEEP_ALIVE: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(15));

type CurrentEndpoint = dyn Fn() -> Result<Endpoint, BoxError> + Send + Sync;

/// Dials one endpoint, whatever the request's URL.
#[derive(Clone)]
pub struct Connector {
    endpoint: Arc<CurrentEndpoint>,
    pub timeout: DialTimeout,
}

pub struct Dialled {
    io: TokioIo<Box<dyn Io>>,
    is_to_proxy: bool,
}

impl Connector {
    pub fn new(endpoint: Endpoint, timeout: DialTimeout) -> Self {
        Self::changing(move || Ok(endpoint.clone()), timeout)
    }

    /// Asks for the endpoint at each dial.
    pub fn changing(
        endpoint: impl Fn() -> Result<Endpoint, BoxError> + Send + Sync + 'static,
        timeout: DialTimeout,
    ) -> Self {
        Self { endpoint: Arc::new(endpoint), timeout }
    }

    /// Opens one connection, with TLS if the server has it.
    pub async fn connect(&self) -> Result<Box<dyn Io>, BoxError> {
        Ok(self.clone().dial().await?.io.into_inner())
    }

    async fn dial(self) -> Result<Dialled, BoxError> {
        let endpoint = &(self.endpoint)()?;
        let dial = Dial {
            endpoint,
            began: Instant::now(),
            timeout: self.timeout,
            keep_alive: KEEP_ALIVE,
            count: &|| Ok(Descriptor::default()),
        };
        let io = if endpoint.server.has_tls {
            Box::new(dial.connect_with_tls(&[ALPN_HTTP1], &Account::unlimited()).await?.0)
        } else {
            dial.connect(|io| std::future::ready(Ok(io))).await?.0
        };
        Ok(Dialled { io: TokioIo::new(io), is_to_proxy: endpoint.relaying_proxy().is_some() })
    }
}

impl Service<Uri> for Connector {
    type Response = Dialled;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Dialled, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().dial())
    }
}

impl Connection for Dialled {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_to_proxy)
    }
}

impl Read for Dialled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl Write for Dialled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
