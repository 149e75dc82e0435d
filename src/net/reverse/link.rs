//! The end of a tunnel that asks for connections.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{DRAINING, MAX_HEAD, MOVE, ROTATION_HEADER, STREAM_HEADER, TunnelStream, WebSocket};
use crate::model::{ClusterId, names};
use crate::net::budget::Account;
use crate::net::http2::{
    self, Http2Connection, Receiver, Sender, Session, Upkeep, Window, WindowKind,
};
use crate::net::request::{Head, SendError};
use crate::util::text::excerpt;

/// HTTP/2 needs an authority in each request. No exit reads it.
const AUTHORITY: &str = "cluster:443";
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Link {
    connection: Http2Connection,
    account: Arc<Account>,
    /// Cancelled once the exit has sent its settings, or the tunnel has ended without them.
    has_started: CancellationToken,
    draining: CancellationToken,
}

#[derive(Debug, PartialEq, Eq)]
pub enum OpenError {
    /// This tunnel does not lead to the cluster, or no longer does.
    Absent,
    /// The cause, as the exit gave it.
    Failed(String),
}

impl Link {
    /// Also returns the future that moves the tunnel's bytes, and gives the cause of its end. `account`
    /// pays for unusually full buffers.
    ///
    /// List the link before polling that future. The exit says that it is ready at the first byte, and a
    /// roll then ends the tunnel that this one replaces.
    pub fn new(
        socket: WebSocket,
        account: Arc<Account>,
    ) -> (Arc<Self>, impl Future<Output = String>) {
        let session = Session::for_tunnel(MAX_HEAD as usize);
        let (connection, mut driver) = http2::connection(socket, session, account.empty_charge());
        let has_started = CancellationToken::new();
        let starting = has_started.clone().drop_guard();
        let running = async move {
            let started = Box::pin(timeout(START_TIMEOUT, driver.established())).await;
            drop(starting);
            if let Err(error) = started.unwrap_or_else(|late| Err(late.into())) {
                return format!("it did not start HTTP/2: {error}");
            }
            match driver.run(&mut Upkeep::for_tunnel()).await {
                SendError::Lost(cause) | SendError::Malformed(cause) => cause,
                other => other.to_string(),
            }
        };
        let draining = CancellationToken::new();
        (Arc::new(Self { connection, account, has_started, draining }), running)
    }

    /// `account` pays for what has arrived and has not been read.
    pub(super) async fn open(
        self: Arc<Self>,
        cluster: &ClusterId,
        rotation: usize,
        account: &Arc<Account>,
    ) -> Result<TunnelStream, OpenError> {
        self.has_started.cancelled().await;
        if self.draining.is_cancelled() {
            return Err(OpenError::Absent);
        }
        let mut headers = HeaderMap::from_iter([(ROTATION_HEADER, rotation.into())]);
        headers
            .extend(HeaderValue::from_str(cluster.as_str()).map(|id| (names::CLUSTER_HEADER, id)));
        let connect = Head { has_body: true, ..Head::new(&Method::CONNECT, "", &headers) };
        let Some((mut input, Some(output))) = self.send(&connect, WindowKind::Tunnelled, account)
        else {
            return Err(OpenError::Absent);
        };
        let reply = poll_fn(|cx| input.poll_head(cx)).await.map_err(|_| OpenError::Absent)?;
        if reply.status() != StatusCode::OK {
            let cause = reply.headers().get(names::ERROR_HEADER).ok_or(OpenError::Absent)?;
            return Err(OpenError::Failed(excerpt(
                &String::from_utf8_lossy(cause.as_bytes()),
                300,
            )));
        }

        let about = HeaderMap::from_iter([(STREAM_HEADER, input.id().into())]);
        let notice =
            self.ask(&Head::new(&Method::GET, DRAINING, &about)).ok_or(OpenError::Absent)?;
        let draining = self.draining.child_token();
        let stream = TunnelStream::new(self.connection.clone(), (input, output), draining.clone());
        tokio::spawn(async move {
            draining.run_until_cancelled(notice).await;
            draining.cancel();
        });
        Ok(stream)
    }

    /// Asks the agent for another tunnel. Resolves when that is up, or this one has ended.
    pub async fn ask_to_move(&self) {
        self.has_started.cancelled().await;
        if let Some(answered) = self.ask(&Head::new(&Method::POST, MOVE, &HeaderMap::new())) {
            answered.await;
        }
    }

    /// Opens no more connections, and tells those that are open to take no new requests.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    /// Drains, and ends the tunnel after its last connection.
    pub fn close(&self) {
        self.drain();
        self.connection.retire();
    }

    /// The future resolves at any answer or failure.
    fn ask(&self, head: &Head<'_>) -> Option<impl Future<Output = ()> + use<>> {
        let (mut reply, _) = self.send(head, WindowKind::Fixed, &self.account)?;
        Some(poll_fn(move |cx| reply.poll_head(cx).map(drop)))
    }

    fn send(
        &self,
        head: &Head<'_>,
        kind: WindowKind,
        account: &Arc<Account>,
    ) -> Option<(Receiver, Option<Sender>)> {
        self.connection.permit()?.send(head, AUTHORITY, Window::new(kind, account).ok()?).ok()
    }
}
