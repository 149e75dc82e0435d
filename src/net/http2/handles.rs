//! What the pool and a request hold of a connection. Each handle shares the session with the driver.
//! Its lock is contended only when another thread retires the pool or closes its idle connections.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use http::Response;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::session::Session;
use super::window::Window;
use crate::net::budget::Charge;
use crate::net::request::{Head, SendError};
use crate::net::wire::Broken;

pub(super) type SharedSession = Arc<Mutex<Session>>;

/// The pool's hold on a connection. Once that is dropped, it closes after its last stream.
pub struct Http2Connection(SharedSession);

/// A reserved place for one stream. Reserving keeps a request from queueing behind watches that
/// never end.
pub struct StreamPermit {
    session: SharedSession,
    stream: Option<u32>,
}

/// A request's reply. Dropping it cancels the request.
pub struct Receiver {
    permit: StreamPermit,
    id: u32,
    is_end: bool,
}

/// A request's body. Dropping it before the last chunk resets the stream.
pub struct Sender {
    session: SharedSession,
    id: u32,
}

/// Returns once the server has sent its settings. By then it has accepted our certificate, and no
/// request can be lost to a connection that never came up.
pub async fn handshake<S: AsyncBufRead + AsyncWrite + Unpin>(
    stream: S,
    max_head: usize,
    buffers: Charge,
) -> io::Result<(Http2Connection, StreamPermit, Driver<S>)> {
    let session = Arc::new(Mutex::new(Session::new(max_head)));
    let mut driver = Driver::new(stream, session.clone(), buffers);
    driver.established().await?;
    session.lock().permit();
    Ok((Http2Connection(session.clone()), StreamPermit { session, stream: None }, driver))
}

impl Http2Connection {
    pub fn permit(&self) -> Option<StreamPermit> {
        let mut session = self.0.lock();
        if !session.has_room() {
            return None;
        }
        session.permit();
        Some(StreamPermit { session: self.0.clone(), stream: None })
    }

    /// Takes no new requests once `draining` is cancelled, and breaks the open ones if `cuts`.
    pub fn retire_when(&self, draining: CancellationToken, cuts: bool) {
        let session = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            draining.cancelled().await;
            let Some(session) = session.upgrade() else { return };
            let mut session = session.lock();
            session.retire();
            if cuts {
                session.end(Reason::NO_ERROR, &SendError::Lost("its tunnel is closing".into()));
            }
        });
    }

    pub fn max_streams(&self) -> usize {
        self.0.lock().max_streams()
    }

    pub fn is_idle(&self) -> bool {
        self.0.lock().is_idle()
    }

    pub fn is_retired(&self) -> bool {
        self.0.lock().is_retired()
    }
}

impl Drop for Http2Connection {
    fn drop(&mut self) {
        self.0.lock().retire();
    }
}

impl StreamPermit {
    pub fn send(
        mut self,
        head: &Head<'_>,
        authority: &str,
        window: Window,
    ) -> Result<(Receiver, Option<Sender>), SendError> {
        let id = self.session.lock().open(head, authority, window)?;
        self.stream = Some(id);
        let sender = head.has_body.then(|| Sender { session: self.session.clone(), id });
        Ok((Receiver { permit: self, id, is_end: false }, sender))
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.session.lock().release(self.stream);
    }
}

impl Receiver {
    pub fn poll_head(&mut self, cx: &Context<'_>) -> Poll<Result<Response<()>, SendError>> {
        let mut session = self.permit.session.lock();
        let head = ready!(session.poll_head(self.id, cx));
        self.is_end = session.is_read_to_its_end(self.id);
        Poll::Ready(head)
    }

    pub fn poll_chunk(&mut self, cx: &Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        let next = ready!(self.permit.session.lock().poll_chunk(self.id, cx))?;
        self.is_end = next.as_ref().is_none_or(|(_, is_last)| *is_last);
        Poll::Ready(next.map(|(chunk, _)| Ok(chunk)))
    }

    pub fn is_end(&self) -> bool {
        self.is_end
    }
}

impl Sender {
    pub fn poll_send(
        &self,
        chunk: &mut Bytes,
        is_last: bool,
        cx: &Context<'_>,
    ) -> Poll<Result<(), Broken>> {
        self.session.lock().poll_send(self.id, chunk, is_last, cx)
    }

    pub fn poll_closed(&self, cx: &Context<'_>) -> Poll<()> {
        self.session.lock().poll_send_closed(self.id, cx)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.session.lock().abandon_send(self.id);
    }
}
