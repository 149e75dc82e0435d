//! An HTTPS client for API servers and for the proxy. It never retries, so it hides no failure.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::fixtures::{certificate_user, kubeconfig};
use crate::pki::{self, Issued};
use crate::scripted::{Body, full};
use crate::wait::within;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// An HTTPS client. Its clones share one HTTP/2 connection, whereas each HTTP/1.1 request opens a
/// new connection.
#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    pub ca: String,
    pub token: Option<String>,
    prefix: String,
    host: Option<String>,
    certificate: Option<Issued>,
    http1: bool,
    connection: Arc<tokio::sync::Mutex<Option<http2::SendRequest<Body>>>>,
}

/// A request being put together. Awaiting it gives the whole [`Answer`].
pub struct Call {
    client: Client,
    request: http::request::Builder,
    body: Body,
}

#[derive(Debug)]
pub struct Answer {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A reply whose body is still open.
pub struct Stream {
    pub reply: Response<Incoming>,
    unread: Vec<u8>,
}

impl Client {
    pub fn new(address: SocketAddr, ca: &str) -> Self {
        Self {
            address,
            ca: ca.into(),
            token: None,
            prefix: String::new(),
            host: None,
            certificate: None,
            http1: false,
            connection: Arc::default(),
        }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self.clone() }
    }

    pub fn with_certificate(&self, certificate: &Issued) -> Self {
        Self { certificate: Some(certificate.clone()), ..self.apart() }
    }

    pub fn over_http1(&self) -> Self {
        Self { http1: true, ..self.clone() }
    }

    /// Returns a copy of this client that opens its own connection.
    pub fn apart(&self) -> Self {
        Self { connection: Arc::default(), ..self.clone() }
    }

    pub fn via(&self, address: SocketAddr) -> Self {
        Self { address, ..self.apart() }
    }

    /// Puts the proxy's prefix for this cluster before every path.
    pub fn cluster(&self, id: &str) -> Self {
        Self { prefix: format!("/clusters/{id}"), ..self.clone() }
    }

    /// Returns a client that names `host` in its requests and uses no cluster prefix. It still
    /// connects to the same address.
    pub fn at_host(&self, host: &str) -> Self {
        Self { host: Some(host.into()), prefix: String::new(), ..self.clone() }
    }

    pub fn url(&self) -> String {
        let authority = self.host.clone().unwrap_or(self.address.to_string());
        format!("https://{authority}{}", self.prefix)
    }

    pub fn kubeconfig(&self) -> Value {
        let mut user = self.certificate.as_ref().map_or(json!({}), certificate_user);
        if let Some(token) = &self.token {
            user["token"] = token.as_str().into();
        }
        kubeconfig(&self.url(), &self.ca, &user)
    }

    pub fn get(&self, path: &str) -> Call {
        self.call("GET", path)
    }

    pub fn post(&self, path: &str, body: &Value) -> Call {
        self.call("POST", path).header("content-type", "application/json").body(body.to_string())
    }

    pub fn call(&self, method: &str, path: &str) -> Call {
        let request = match self.http1 {
            true => Request::builder()
                .uri(format!("{}{path}", self.prefix))
                .header("host", self.host.as_deref().unwrap_or("localhost")),
            false => Request::builder().uri(format!("{}{path}", self.url())),
        };
        let call = Call { client: self.clone(), request: request.method(method), body: full("") };
        match &self.token {
            Some(token) => call.header("authorization", &format!("Bearer {token}")),
            None => call,
        }
    }

    /// Opens a bare TLS connection, for tests that write HTTP by hand.
    pub async fn connect(&self) -> std::io::Result<TlsStream<TcpStream>> {
        let builder = ClientConfig::builder_with_provider(pki::provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(pki::roots(&self.ca));
        let mut config = match &self.certificate {
            Some(own) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.certified())))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![if self.http1 { "http/1.1" } else { "h2" }.into()];
        let socket = TcpStream::connect(self.address).await?;
        socket.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket).await
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        if self.http1 {
            let (mut sender, io) = http1::handshake(TokioIo::new(self.connect().await?)).await?;
            tokio::spawn(io.with_upgrades());
            return Ok(sender.send_request(request).await?);
        }
        let mut shared = self.connection.lock().await;
        let mut sender = match shared.clone().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                // The connection's window is far larger than a stream's, so that a reader that
                // stalls on purpose stalls only its own stream.
                let (sender, io) = http2::Builder::new(TokioExecutor::new())
                    .initial_stream_window_size(64 << 10)
                    .initial_connection_window_size(1 << 30)
                    .max_header_list_size(1 << 20)
                    .handshake(TokioIo::new(self.connect().await?))
                    .await?;
                tokio::spawn(io);
                shared.insert(sender).clone()
            }
        };
        drop(shared);
        Ok(sender.send_request(request).await?)
    }
}

impl Call {
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.request = self.request.header(name, value);
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        self.streaming(full(body))
    }

    pub fn streaming(self, body: Body) -> Self {
        Self { body, ..self }
    }

    /// Sends the request, and returns as soon as the reply's headers arrive.
    pub async fn open(self) -> Stream {
        within("a reply", self.try_open()).await.unwrap()
    }

    pub async fn try_open(self) -> Result<Stream, Error> {
        let reply = self.client.send(self.request.body(self.body).unwrap()).await?;
        Ok(Stream { reply, unread: Vec::new() })
    }

    pub async fn try_answer(self) -> Result<Answer, Error> {
        Ok(self.try_open().await?.finish().await?)
    }
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { within("an answer", self.try_answer()).await.unwrap() })
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn success(self) -> Result<Self, Box<Self>> {
        if (200..300).contains(&self.code) { Ok(self) } else { Err(Box::new(self)) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.success().unwrap()
    }

    pub fn is_refusal(&self, code: u16, reason: &str) -> bool {
        (self.code, self.header("fleetgate-error")) == (code, Some(reason))
    }

    /// Asserts that the proxy itself refused the request, and returns its message.
    #[track_caller]
    pub fn refused(&self, code: u16, reason: &str) -> String {
        assert!(self.is_refusal(code, reason), "expected {code} {reason}, got {self:#?}");
        self.json()["message"].as_str().unwrap().into()
    }
}

impl Stream {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.reply.status(), 200, "{:?}", self.reply);
        self
    }

    /// Reads the next chunk of the body. Returns `Ok(None)` at a clean end, and an error on a
    /// reset.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, hyper::Error> {
        let frame = within("a chunk", self.reply.body_mut().frame()).await.transpose()?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Reads the next event of a JSON watch. Returns `None` at a clean end, and panics on a reset
    /// or a partial event.
    pub async fn event(&mut self) -> Option<Value> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return Some(serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap());
            }
            match self.chunk().await.expect("the watch was reset") {
                Some(chunk) => self.unread.extend(chunk),
                None if self.unread.is_empty() => return None,
                None => panic!("the watch ended in the middle of an event"),
            }
        }
    }

    pub async fn finish(self) -> Result<Answer, hyper::Error> {
        let (head, body) = self.reply.into_parts();
        let body = within("a body to end", body.collect()).await?.to_bytes();
        Ok(Answer { code: head.status.as_u16(), headers: head.headers, body })
    }
}
