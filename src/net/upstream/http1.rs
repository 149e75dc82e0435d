//! One HTTP/1.1 connection to a cluster: for upgrades, and for load balancers that speak no other.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::HOST;
use http::uri::{Authority, PathAndQuery};
use http::{HeaderValue, Request};
use hyper::body::{Body, Frame};
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::dial::{self, ClusterTls, Reached};
use super::exchange::{BodyKind, BodySink, PendingReply, SentRequest, SinkKind, UpstreamBody};
use crate::net::budget::{Account, Charge, Descriptor, Need, OverBudget, costs};
use crate::net::request::{Head, SendError};
use crate::net::tls;
use crate::net::wire::{Broken, Incoming, most_fields};

/// The size of hyper's buffer, unless a reply's headers may be larger.
const BUFFER: usize = 64 << 10;

pub struct Http1Connection {
    sender: SendRequest<Http1Upload>,
    pub address: Option<SocketAddr>,
    /// Its last reply was a server's error.
    pub is_in_doubt: bool,
    /// For a connection through a tunnel. It is cancelled when the tunnel is about to end.
    draining: Option<CancellationToken>,
}

/// What a request holds while it has a connection to itself.
pub struct Http1Cost {
    _held: Option<(Charge, Descriptor)>,
}

/// The chunks of a request's body, or `None` once the last has passed.
struct Http1Upload(Option<mpsc::Receiver<(Bytes, bool)>>);

/// Returns the connection, and the future that drives it.
pub async fn handshake(
    (stream, address): Reached<ClusterTls>,
    max_head: usize,
) -> io::Result<(Http1Connection, impl Future<Output = ()>)> {
    let draining = dial::in_tunnel(&stream).map(|stream| stream.draining.clone());
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.max_buf_size(BUFFER.max(max_head)).max_headers(most_fields(max_head));
    let handshake = builder.handshake(TokioIo::new(stream)).await;
    let (sender, io) = handshake.map_err(io::Error::other)?;
    // Ignore the connection's error, since the request in flight gets it too.
    Ok((Http1Connection { sender, address, is_in_doubt: false, draining }, async {
        drop(io.with_upgrades().await)
    }))
}

impl Http1Cost {
    /// For a body that holds no connection, and for probes, which are part of each cluster's fixed cost.
    pub const FREE: Self = Self { _held: None };

    pub fn new(account: &Arc<Account>) -> Result<Self, OverBudget> {
        let exclusive = account.use_exclusively()?;
        Ok(Self {
            _held: Some((account.charge(costs::BUSY_HTTP1_CONNECTION, Need::NewWork)?, exclusive)),
        })
    }
}

impl Http1Connection {
    pub fn is_ready(&self) -> bool {
        self.sender.is_ready() && !self.draining.as_ref().is_some_and(|end| end.is_cancelled())
    }

    /// `reuse` gets the connection back once the reply has been read to its end.
    pub fn send(
        mut self,
        head: &Head<'_>,
        authority: &Authority,
        cost: Http1Cost,
        reuse: Option<impl FnOnce(Self) + Send + 'static>,
    ) -> Result<SentRequest, SendError> {
        let (sink, chunks) = head.has_body.then(|| mpsc::channel(1)).unzip();
        let mut request = Request::new(Http1Upload(chunks));
        *request.method_mut() = head.method.clone();
        let target = PathAndQuery::try_from([head.base_path, head.target].concat());
        *request.uri_mut() =
            target.map_err(|_| SendError::Unsendable("its path is not valid"))?.into();
        let headers = request.headers_mut();
        headers.extend(HeaderValue::from_str(authority.as_str()).map(|host| (HOST, host)));
        let mut fits = true;
        head.for_each_field(|name, value| fits &= headers.try_append(name, value.clone()).is_ok());
        if !fits {
            return Err(SendError::Unsendable("it has too many headers"));
        }

        let reply = self.sender.try_send_request(request);
        let reply = async move {
            let reply = reply.await.map_err(|mut failure| {
                let unsent = failure.take_message().is_some();
                let error = failure.into_error();
                match tls::explain(&error) {
                    cause if unsent => SendError::Unprocessed(cause),
                    _ if error.is_parse_too_large() => SendError::Malformed(
                        "its headers are over upstream.maxReplyHeaderSize".into(),
                    ),
                    cause if error.is_parse() => SendError::Malformed(cause),
                    cause => SendError::Lost(cause),
                }
            })?;
            self.is_in_doubt = reply.status().is_server_error();
            if let Some(reuse) = reuse {
                tokio::spawn(async move {
                    if self.sender.ready().await.is_ok() && self.is_ready() {
                        reuse(self);
                    }
                });
            }
            Ok(reply
                .map(|body| UpstreamBody(BodyKind::Other(Box::new((Incoming::Http1(body), cost))))))
        };
        Ok(SentRequest {
            reply: PendingReply::Http1(Box::pin(reply)),
            sink: sink.map(|sender| BodySink(SinkKind::Http1(sender))),
        })
    }
}

impl Body for Http1Upload {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let Some(chunks) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let (chunk, last) = ready!(chunks.poll_recv(cx)).ok_or(Broken)?;
        if last {
            self.0 = None;
        }
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
