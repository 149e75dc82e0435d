//! The end of a tunnel that asks for connections.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::{Request, StatusCode};
use tokio_util::sync::CancellationToken;

use super::{
    CONNECTION_WINDOW, DRAINING, MAX_HEAD, MOVE, REPLY_WINDOW, ROTATION_HEADER, SEND_BUFFER,
    SMALL_FRAMES, STREAM_HEADER, TunnelStream, WebSocket,
};
use crate::model::{ClusterId, names};
use crate::net::budget::Account;
use crate::util::text::excerpt;

/// HTTP/2 needs an authority in each request. No exit reads it.
const AUTHORITY: &str = "cluster:443";

pub struct Link {
    sender: SendRequest<Bytes>,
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
    /// Also returns the future that moves the tunnel's bytes. It resolves when the tunnel ends.
    pub async fn start(
        socket: WebSocket,
    ) -> io::Result<(Arc<Self>, impl Future<Output = Result<(), h2::Error>>)> {
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(REPLY_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEAD)
            .data_frame_budget(SMALL_FRAMES)
            .handshake(socket);
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        Ok((Arc::new(Self { sender, draining: CancellationToken::new() }), connection))
    }

    pub(super) async fn open(
        self: Arc<Self>,
        cluster: &ClusterId,
        rotation: usize,
        account: &Arc<Account>,
    ) -> Result<TunnelStream, OpenError> {
        // h2 would queue requests without end for an exit that allows no streams.
        if self.draining.is_cancelled() || self.sender.current_max_send_streams() < 2 {
            return Err(OpenError::Absent);
        }
        let connect = Request::connect(AUTHORITY)
            .header(names::CLUSTER_HEADER, cluster.as_str())
            .header(ROTATION_HEADER, rotation);
        let (reply, output) = self.send(connect, false).ok_or(OpenError::Absent)?;
        let reply = reply.await.map_err(|_| OpenError::Absent)?;
        if reply.status() != StatusCode::OK {
            let cause = reply.headers().get(names::ERROR_HEADER).ok_or(OpenError::Absent)?;
            return Err(OpenError::Failed(excerpt(
                &String::from_utf8_lossy(cause.as_bytes()),
                300,
            )));
        }

        let question = Request::get(format!("https://{AUTHORITY}{DRAINING}"))
            .header(STREAM_HEADER, output.stream_id().as_u32());
        let (notice, _) = self.send(question, true).ok_or(OpenError::Absent)?;
        let draining = self.draining.child_token();
        let stream = TunnelStream::new(output, reply.into_body(), account, draining.clone());
        tokio::spawn(async move {
            draining.run_until_cancelled(notice).await;
            draining.cancel();
        });
        Ok(stream)
    }

    /// Asks the agent for another tunnel. Resolves when that is up, or this one has ended.
    pub async fn ask_to_move(&self) {
        if let Some((reply, _)) =
            self.send(Request::post(format!("https://{AUTHORITY}{MOVE}")), true)
        {
            let _ = reply.await;
        }
    }

    /// Opens no more connections, and tells those that are open to take no new requests.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    fn send(
        &self,
        request: http::request::Builder,
        is_whole: bool,
    ) -> Option<(ResponseFuture, SendStream<Bytes>)> {
        self.sender.clone().send_request(request.body(()).ok()?, is_whole).ok()
    }
}
