//! A stand-in for an API server that is fast enough not to be the bottleneck. Its headers are a
//! real one's, and it refuses any request whose token or path a proxy got wrong.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use lab::fixtures::base64url;
use lab::{Authority, Client};
use tokio::net::TcpSocket;
use tokio_rustls::TlsAcceptor;

pub const SMALL: &str = "/api/v1/namespaces/default/configmaps/small";
pub const LIST: &str = "/api/v1/pods";
pub const HUGE: &str = "/api/v1/secrets";
/// The reply to this path is 4 MiB of JSON.
pub const JSON_LIST: &str = "/api/v1/services?limit=500";
/// The reply to this path comes after 50 ms.
pub const SLOW: &str = "/api/v1/namespaces/default/configmaps/slow";
/// The list at this path has ten objects. It comes after 50 ms, as does its watch, which is silent.
pub const SLOW_COLLECTION: &str = "/api/v1/namespaces/default/serviceaccounts";
/// This watch sends one event and then stays silent.
pub const QUIET_WATCH: &str = "/api/v1/nodes?watch=true";
pub const BUSY_WATCH: &str = "/api/v1/events?watch=true&resourceVersion=1";
/// This watch sends events for ever, as fast as they are read.
pub const ENDLESS_WATCH: &str = "/api/v1/endpoints?watch=true&resourceVersion=1";
/// The origin never reads the body of a request to this path, and never answers it.
pub const STUCK: &str = "/api/v1/namespaces/default/configmaps/stuck";
pub const BUSY_EVENTS: usize = 60;
/// The stream limit and upload window are kube-apiserver's defaults. As in kube-apiserver, the
/// connection's window has room for every stream's window at once.
const STREAMS: u32 = 100;
const UPLOAD_WINDOW: u32 = 256 << 10;
const EVENT_PAUSE: Duration = Duration::from_millis(10);

/// The token that the origin accepts. Its 900 random characters compress as badly as a real token.
pub static TOKEN: LazyLock<String> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    base64url([(); 675].map(|()| random.u8(..)))
});
static TEXT: LazyLock<Bytes> = LazyLock::new(|| vec![b'x'; 1 << 20].into());
static EVENT: LazyLock<Bytes> = LazyLock::new(|| format!("\"{}\"\n", "x".repeat(1021)).into());

static JSON: LazyLock<Bytes> = LazyLock::new(|| {
    serde_json::json!({"metadata": {}, "items": vec!["x".repeat(4093); 1024]}).to_string().into()
});

static TEN_OBJECTS: LazyLock<Bytes> = LazyLock::new(|| {
    let item = serde_json::json!({"metadata": {"name": "a"}, "text": "x".repeat(2000)});
    let (metadata, items) = (serde_json::json!({"resourceVersion": "1"}), vec![item; 10]);
    let list = serde_json::json!({"kind": "ServiceAccountList", "apiVersion": "v1", "metadata": metadata, "items": items});
    list.to_string().into()
});

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Origin {
    pub address: SocketAddr,
    pub ca: String,
}

impl Origin {
    pub fn start() -> Self {
        let ca = Authority::new();
        let address = lab::free_address();
        let acceptor = ca.server().acceptor(&["h2", "http/1.1"]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serve(address, acceptor)));
        Self { address, ca: ca.pem }
    }

    pub fn client(&self) -> Client {
        Client::new(self.address, &self.ca).with_token(&TOKEN)
    }
}

async fn serve(address: SocketAddr, acceptor: TlsAcceptor) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).unwrap();
    let listener = socket.listen(4096).unwrap();
    loop {
        let socket = listener.accept().await.unwrap().0;
        let acceptor = acceptor.clone();
        tokio::spawn(async move {
            socket.set_nodelay(true).ok()?;
            let stream = acceptor.accept(socket).await.ok()?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            let io = TokioIo::new(stream);
            let service = service_fn(answer);
            match is_http2 {
                true => http2::Builder::new(TokioExecutor::new())
                    .max_concurrent_streams(STREAMS)
                    .initial_stream_window_size(UPLOAD_WINDOW)
                    .initial_connection_window_size(STREAMS * UPLOAD_WINDOW)
                    .serve_connection(io, service)
                    .await
                    .ok(),
                false => http1::Builder::new().serve_connection(io, service).await.ok(),
            }
        });
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<Body>, hyper::Error> {
    let (head, body) = request.into_parts();
    if head.uri.path() == STUCK {
        std::future::pending::<()>().await;
    }
    body.collect().await?;
    let token = head
        .headers
        .get("authorization")
        .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let whole = |length| Full::new(TEXT.slice(..length)).boxed_unsync();
    let (code, body) = match head.uri.path_and_query().map_or("", |target| target.as_str()) {
        _ if token != Some(TOKEN.as_bytes()) => (401, whole(0)),
        SMALL => (200, whole(2 << 10)),
        LIST => (200, whole(1 << 20)),
        HUGE => (200, flowing(stream::repeat(TEXT.clone()).take(1 << 10))),
        QUIET_WATCH => (200, flowing(stream::iter([EVENT.clone()]).chain(stream::pending()))),
        // The pauses are random, so that watches do not send in step. Real watches on unrelated
        // resources do not either.
        BUSY_WATCH => (
            200,
            flowing(stream::iter(0..BUSY_EVENTS).then(async |_| {
                tokio::time::sleep(EVENT_PAUSE.mul_f64(2.0 * fastrand::f64())).await;
                EVENT.clone()
            })),
        ),
        ENDLESS_WATCH => (200, flowing(stream::repeat(EVENT.clone()))),
        JSON_LIST => (200, Full::new(JSON.clone()).boxed_unsync()),
        SLOW => {
            tokio::time::sleep(Duration::from_millis(50)).await;
            (200, Full::new(EVENT.clone()).boxed_unsync())
        }
        target if target.starts_with(SLOW_COLLECTION) => {
            tokio::time::sleep(Duration::from_millis(50)).await;
            match target.contains("watch=true") {
                true => (200, flowing(stream::pending())),
                false => (200, Full::new(TEN_OBJECTS.clone()).boxed_unsync()),
            }
        }
        "/readyz" => (200, whole(2)),
        _ => (404, whole(0)),
    };
    let reply = Response::builder()
        .status(code)
        .header("audit-id", format!("{:036x}", fastrand::u128(..)))
        .header("cache-control", "no-cache, private")
        .header("content-type", "application/json")
        .header("x-kubernetes-pf-flowschema-uid", "3c1f7a52-8d0e-4b6a-9f21-5e7d0c4b8a16")
        .header("x-kubernetes-pf-prioritylevel-uid", "b94e02d7-61a3-4c58-8e7f-2a0d9c3b5f41");
    Ok(reply.body(body).unwrap())
}

fn flowing(chunks: impl stream::Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}
