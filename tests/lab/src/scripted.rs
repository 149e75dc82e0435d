//! A stand-in for an API server, for what a real one cannot do on cue.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use crate::client::Client;
use crate::pki::{self, Authority, Issued};

pub type Body = UnsyncBoxBody<Bytes, h2::Error>;
/// A script's answer to one request. An error resets the stream with the error's reason.
type Outcome = Result<Response<Body>, h2::Error>;
type Judge = dyn Fn(&str) -> bool + Send;
type Script = dyn Fn(Request<Incoming>) -> BoxFuture<'static, Outcome> + Send + Sync;

/// A scripted API server. It checks credentials and answers the proxy's probes itself, and passes
/// every other request to its script.
#[derive(Clone)]
pub struct Scripted {
    pub address: SocketAddr,
    pub ca: Arc<Authority>,
    state: Arc<State>,
}

struct State {
    script: Box<Script>,
    settings: Mutex<Settings>,
    /// The credentials that the server accepts: tokens, and certificates in DER.
    accepted: Mutex<HashSet<Vec<u8>>>,
    judge: Mutex<Option<Box<Judge>>>,
    received: Mutex<Vec<Received>>,
    connections: AtomicUsize,
    /// The connections that answer 500 to everything.
    sick: Mutex<HashSet<usize>>,
}

#[derive(Clone)]
struct Settings {
    serving: Issued,
    http1_only: bool,
    max_streams: u32,
    probe_reply: (u16, String),
}

/// A request that arrived, whether or not its credential was accepted.
#[derive(Clone, Debug)]
pub struct Received {
    pub target: String,
    pub headers: HeaderMap,
    pub is_probe: bool,
    pub connection: usize,
}

/// The writing end of [`streamed`]. Dropping it ends the body cleanly.
pub struct Feed(mpsc::Sender<Result<Frame<Bytes>, h2::Error>>);

impl Scripted {
    /// The token that every new server accepts.
    pub const TOKEN: &str = "scripted-token";

    /// Starts a server whose script answers every request with 200 and `{}`.
    pub async fn plain() -> Self {
        Self::start(async |_| Ok(reply(200, "{}"))).await
    }

    /// Starts a server that answers each request with an open JSON stream. The returned receiver
    /// yields the writing end of each stream.
    pub async fn streaming() -> (Self, mpsc::UnboundedReceiver<Feed>) {
        let (feeds, receiver) = mpsc::unbounded_channel();
        let script = move |_| {
            let (feed, body) = streamed();
            let _ = feeds.send(feed);
            std::future::ready(Ok(reply(200, "").map(|_| body)))
        };
        (Self::start(script).await, receiver)
    }

    pub async fn start<F>(script: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let ca = Arc::new(Authority::new());
        let state = Arc::new(State {
            script: Box::new(move |request| Box::pin(script(request))),
            settings: Mutex::new(Settings {
                serving: ca.server(),
                http1_only: false,
                max_streams: 100,
                probe_reply: (200, "{}".into()),
            }),
            accepted: Mutex::new([Self::TOKEN.into()].into()),
            judge: Mutex::default(),
            received: Mutex::default(),
            connections: AtomicUsize::new(0),
            sick: Mutex::default(),
        });
        let server = Self { address: listener.local_addr().unwrap(), ca, state };
        let serving = server.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(socket));
            }
        });
        server
    }

    pub fn client(&self) -> Client {
        Client::new(self.address, &self.ca.pem)
    }

    pub fn kubeconfig(&self) -> Value {
        self.kubeconfig_with(Self::TOKEN)
    }

    pub fn kubeconfig_with(&self, token: &str) -> Value {
        self.client().with_token(token).kubeconfig()
    }

    /// Accepts a token, or a certificate in DER, from the next request on.
    pub fn accept(&self, credential: impl AsRef<[u8]>) {
        self.state.accepted.lock().insert(credential.as_ref().into());
    }

    /// Also accepts every token for which `judge` returns true.
    pub fn accept_if(&self, judge: impl Fn(&str) -> bool + Send + 'static) {
        *self.state.judge.lock() = Some(Box::new(judge));
    }

    pub fn revoke(&self, credential: impl AsRef<[u8]>) {
        assert!(self.state.accepted.lock().remove(credential.as_ref()));
    }

    /// Sets the server's certificate. Like [`Self::speak_only_http1`] and [`Self::allow_streams`],
    /// this affects only new connections.
    pub fn present(&self, certificate: Issued) {
        self.state.settings.lock().serving = certificate;
    }

    pub fn speak_only_http1(&self) {
        self.state.settings.lock().http1_only = true;
    }

    pub fn allow_streams(&self, count: u32) {
        self.state.settings.lock().max_streams = count;
    }

    pub fn answer_probes(&self, code: u16, body: &str) {
        self.state.settings.lock().probe_reply = (code, body.into());
    }

    /// Has one connection answer 500 to everything, as if it led to a sick server behind a balancer.
    pub fn sicken(&self, connection: usize) {
        self.state.sick.lock().insert(connection);
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.received.lock().clone()
    }

    /// Empties [`Self::received`].
    pub fn forget(&self) {
        self.state.received.lock().clear();
    }

    /// The last request that was not a probe.
    pub fn last(&self) -> Received {
        self.requests().pop().expect("a request")
    }

    /// Returns every request received so far, except probes.
    pub fn requests(&self) -> Vec<Received> {
        self.received().into_iter().filter(|request| !request.is_probe).collect()
    }

    async fn serve(self, socket: TcpStream) -> Option<()> {
        let connection = self.state.connections.fetch_add(1, Relaxed);
        let settings = self.state.settings.lock().clone();
        socket.set_nodelay(true).ok()?;
        let stream = TlsAcceptor::from(self.tls(&settings)).accept(socket).await.ok()?;
        let session = stream.get_ref().1;
        let certificate = session.peer_certificates().map(|chain| chain[0].to_vec());
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        let service = hyper::service::service_fn(|request| {
            self.answer(request, certificate.as_deref(), connection)
        });
        let io = TokioIo::new(stream);
        match is_http2 {
            true => {
                let mut builder = http2::Builder::new(TokioExecutor::new());
                builder.max_concurrent_streams(settings.max_streams).max_header_list_size(1 << 20);
                builder
                    .initial_connection_window_size(1 << 30)
                    .serve_connection(io, service)
                    .await
                    .ok()
            }
            false => http1::Builder::new().serve_connection(io, service).with_upgrades().await.ok(),
        }
    }

    fn answer(
        &self,
        request: Request<Incoming>,
        certificate: Option<&[u8]>,
        connection: usize,
    ) -> BoxFuture<'static, Outcome> {
        let header = |name| request.headers().get(name).map_or(&b""[..], |value| value.as_bytes());
        let is_probe = header("user-agent").starts_with(b"fleetgate/");
        let token = header("authorization").splitn(2, |byte| *byte == b' ').nth(1);
        let accepted = [token, certificate]
            .into_iter()
            .flatten()
            .any(|c| self.state.accepted.lock().contains(c));
        let text = String::from_utf8_lossy(token.unwrap_or_default());
        let accepted =
            accepted || self.state.judge.lock().as_ref().is_some_and(|judge| judge(&text));
        self.state.received.lock().push(Received {
            target: request.uri().path_and_query().unwrap().to_string(),
            headers: request.headers().clone(),
            is_probe,
            connection,
        });
        match (accepted, is_probe) {
            _ if self.state.sick.lock().contains(&connection) => {
                Box::pin(async { Ok(reply(500, "sick")) })
            }
            (false, _) => Box::pin(async { Ok(reply(401, "Unauthorized")) }),
            (true, true) => {
                let (code, body) = self.state.settings.lock().probe_reply.clone();
                Box::pin(async move { Ok(reply(code, body)) })
            }
            (true, false) => (self.state.script)(request),
        }
    }

    fn tls(&self, settings: &Settings) -> Arc<ServerConfig> {
        let verifier = WebPkiClientVerifier::builder_with_provider(
            pki::roots(&self.ca.pem).into(),
            pki::provider(),
        );
        let mut config = ServerConfig::builder_with_provider(pki::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.allow_unauthenticated().build().unwrap())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(settings.serving.certified())));
        config.alpn_protocols =
            ["h2", "http/1.1"][settings.http1_only.into()..].iter().map(|p| (*p).into()).collect();
        Arc::new(config)
    }
}

impl Received {
    pub fn values(&self, header: &str) -> Vec<&str> {
        self.headers.get_all(header).iter().map(|value| value.to_str().unwrap()).collect()
    }
}

impl Feed {
    /// Sends a chunk, waiting for room if need be. Returns false if the reader has gone.
    pub async fn send(&self, chunk: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(chunk.into()))).await.is_ok()
    }

    /// Ends the body with an error, which resets its stream.
    pub async fn reset(self) {
        let _ = self.0.send(Err(h2::Reason::INTERNAL_ERROR.into())).await;
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

pub fn reply(code: u16, body: impl Into<Bytes>) -> Response<Body> {
    Response::builder()
        .status(code)
        .header("content-type", "application/json")
        .body(full(body))
        .unwrap()
}

pub fn streamed() -> (Feed, Body) {
    let (sender, mut receiver) = mpsc::channel(1);
    let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (Feed(sender), StreamBody::new(frames).boxed_unsync())
}

pub(crate) fn full(body: impl Into<Bytes>) -> Body {
    Full::new(body.into()).map_err(|never| match never {}).boxed_unsync()
}
