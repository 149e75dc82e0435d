//! What the pool and a request hold of a connection. Each handle shares the session with the driver.
//! Its lock is seldom contended, except in a tunnel, whose connections may be on any thread.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use h2::Reason;
use http::Response;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::known_link::KnownLink;
use super::session::Session;
use super::window::Window;
use crate::net::budget::Charge;
use crate::net::request::{Head, SendError};
use crate::net::wire::Broken;

pub(super) type SharedSession = Arc<Mutex<Session>>;

/// The owner's hold on a connection. Once that is dropped, it closes after its last stream.
#[derive(derive_more::Deref)]
pub struct Http2Connection(SessionHandle);

#[derive(Clone)]
pub struct SessionHandle(SharedSession);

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

/// A connection on which nothing has been said yet. It has no room until [`Driver::established`].
pub fn connection<S: AsyncBufRead + AsyncWrite + Unpin>(
    stream: S,
    session: Session,
    buffers: Charge,
) -> (Http2Connection, Driver<S>) {
    let session = Arc::new(Mutex::new(session));
    (Http2Connection(SessionHandle(session.clone())), Driver::new(stream, session, buffers))
}

/// Unless the session starts early, this returns once the server has sent its settings. By then it has accepted
/// our certificate, and no request can be lost to a connection that never came up.
pub async fn handshake<S: AsyncBufRead + AsyncWrite + Unpin>(
    stream: S,
    session: Session,
    buffers: Charge,
) -> io::Result<(Http2Connection, StreamPermit, Driver<S>)> {
    let (connection, mut driver) = connection(stream, session, buffers);
    driver.established().await?;
    let session = connection.0.0.clone();
    session.lock().permit();
    Ok((connection, StreamPermit { session, stream: None }, driver))
}

impl SessionHandle {
    pub fn permit(&self) -> Option<StreamPermit> {
        self.permit_if(Session::has_room)
    }

    /// A stream for a check of the server. It may be the spare one, or on a retired connection.
    pub fn permit_for_check(&self) -> Option<StreamPermit> {
        self.permit_if(Session::has_room_for_check)
    }

    fn permit_if(&self, has_room: impl Fn(&Session) -> bool) -> Option<StreamPermit> {
        let mut session = self.0.lock();
        if !has_room(&session) {
            return None;
        }
        session.permit();
        Some(StreamPermit { session: self.0.clone(), stream: None })
    }

    pub fn retire(&self) {
        self.0.lock().retire();
    }

    /// Fails every stream.
    pub fn cut(&self, why: &str) {
        self.0.lock().end(Reason::NO_ERROR, &SendError::Lost(why.into()));
    }

    /// Fails the reads that have no answer yet.
    pub fn give_up_reads(&self, why: &str) {
        self.0.lock().give_up_reads(&SendError::Lost(why.into()));
    }

    pub fn raise_doubt(&self) {
        self.0.lock().raise_doubt();
    }

    pub fn end_check(&self) {
        self.0.lock().end_check();
    }

    pub fn received(&self) -> u64 {
        self.0.lock().received()
    }

    /// A session for a connection inside this tunnel.
    pub fn inner_session(&self, max_head: usize, known: Arc<KnownLink>) -> Session {
        self.0.lock().inner(max_head, known)
    }

    pub fn lag(&self) -> Duration {
        self.0.lock().lag()
    }

    /// Takes no new requests once `draining` is cancelled, and breaks the open ones if `cuts`.
    pub fn retire_when(&self, draining: CancellationToken, cuts: bool) {
        let session = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            draining.cancelled().await;
            let Some(session) = session.upgrade().map(Self) else { return };
            if cuts { session.cut("its tunnel is closing") } else { session.retire() }
        });
    }

    pub fn max_streams(&self) -> usize {
        self.0.lock().max_streams()
    }

    pub fn has_settings(&self) -> bool {
        self.0.lock().has_settings()
    }

    pub fn is_idle(&self) -> bool {
        self.0.lock().is_idle()
    }

    pub fn is_finished(&self) -> bool {
        self.0.lock().is_finished()
    }
}

impl Drop for Http2Connection {
    fn drop(&mut self) {
        self.retire();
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
    pub fn id(&self) -> u32 {
        self.id
    }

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
        chunk: &mut impl Buf,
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
