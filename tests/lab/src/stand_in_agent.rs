//! A stand-in for an agent, so that thousands fit in one process. It speaks `/tunnel/v1`, joins each
//! stream to one target, and dials again when its tunnel ends.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::{SinkExt, StreamExt};
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional, duplex};
use tokio::net::TcpStream;
use tokio::time::{interval, sleep};
use tokio_websockets::{ClientBuilder, Message};

use crate::Client;

const MAX_MESSAGE: usize = 16 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(4);

pub struct StandInAgent {
    /// A client for the proxy's listener for agents.
    pub listener: Client,
    pub cluster: String,
    pub token: String,
    pub target: SocketAddr,
}

impl StandInAgent {
    pub async fn stay_connected(self) {
        loop {
            let _ = self.keep_tunnel().await;
            sleep(Duration::from_secs(4).mul_f64(fastrand::f64())).await;
        }
    }

    async fn keep_tunnel(&self) -> Result<(), Box<dyn Error>> {
        let request = ClientBuilder::new()
            .uri("wss://localhost/tunnel/v1")?
            .add_header("authorization".parse()?, format!("Bearer {}", self.token).parse()?)?
            .add_header("fleetgate-cluster".parse()?, self.cluster.parse()?)?;
        let (mut socket, _) =
            request.connect_on(self.listener.over_http1().connect().await?).await?;
        let (inner, mut outer) = duplex(1 << 20);
        let target = self.target;
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        let service = service_fn(move |request| answer(request, target));
        tokio::spawn(
            server.max_concurrent_streams(None).serve_connection(TokioIo::new(inner), service),
        );
        let mut pings = interval(PING_INTERVAL);
        loop {
            let mut output = BytesMut::with_capacity(MAX_MESSAGE);
            tokio::select! {
                _ = pings.tick() => socket.send(Message::ping("")).await?,
                message = socket.next() => match message.ok_or("the tunnel ended")?? {
                    message if message.is_binary() => outer.write_all(message.as_payload()).await?,
                    _ => {}
                },
                read = outer.read_buf(&mut output) => match read? {
                    0 => return Ok(()),
                    _ => socket.send(Message::binary(output)).await?,
                },
            }
        }
    }
}

/// Never answers a `GET /draining` or a `POST /move`, since it never drains.
async fn answer(
    request: Request<Incoming>,
    target: SocketAddr,
) -> Result<Response<String>, Infallible> {
    if request.method() != Method::CONNECT {
        std::future::pending::<()>().await;
    }
    tokio::spawn(async move {
        let mut stream = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        copy_bidirectional(&mut stream, &mut TcpStream::connect(target).await.ok()?).await.ok()
    });
    Ok(Response::default())
}
