//! The task that moves a session's bytes, and finds out when its connection is dead, idle or old.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use h2::Reason;
use tokio::io::{AsyncBufRead, AsyncWrite, AsyncWriteExt};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use super::handles::SharedSession;
use super::session::Session;
use crate::config::Upstream;
use crate::net::budget::{Charge, Need};
use crate::net::request::SendError;
use crate::net::tls;
use crate::net::wire::frame::{self, Violation};
use crate::util::backoff::jitter;

/// After reading this much, the driver yields, so that streams get the bytes while they are in the
/// CPU's cache.
const READ_PER_TURN: usize = 128 << 10;
/// The buffered bytes that are not charged to the cluster: the start of a frame, and request bodies
/// that their requests have paid for.
const USUAL_INPUT: usize = 4 << 10;
const USUAL_OUTPUT: usize = 192 << 10;
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Driver<S> {
    io: S,
    session: SharedSession,
    reader: frame::FrameReader,
    unwritten: Bytes,
    is_flushed: bool,
    last_read: Instant,
    buffers: Charge,
}

enum DriverEnd {
    Finished,
    Io(io::Error),
    Violation(Violation),
}

struct Upkeep {
    idle_since: Instant,
    too_old_at: Instant,
    pinged_at: Option<Instant>,
}

impl<S: AsyncBufRead + AsyncWrite + Unpin> Driver<S> {
    pub(super) fn new(io: S, session: SharedSession, buffers: Charge) -> Self {
        Self {
            io,
            session,
            reader: frame::FrameReader::default(),
            unwritten: Bytes::new(),
            is_flushed: true,
            last_read: Instant::now(),
            buffers,
        }
    }

    pub(super) async fn established(&mut self) -> io::Result<()> {
        poll_fn(|cx| match self.poll(cx) {
            Poll::Pending if self.session.lock().max_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
            Poll::Ready(DriverEnd::Io(error)) => Poll::Ready(Err(error)),
            Poll::Ready(end) => Poll::Ready(Err(io::Error::other(end.explain().1))),
        })
        .await
    }

    /// Runs until the connection ends.
    pub async fn run(&mut self, settings: &Upstream) {
        let now = Instant::now();
        let too_old_at = now + jitter(settings.max_connection_age.get());
        let mut upkeep = Upkeep { idle_since: now, too_old_at, pinged_at: None };
        let mut timer = pin!(sleep_until(now));
        let end = poll_fn(|cx| {
            loop {
                if let Poll::Ready(end) = self.poll(cx) {
                    return Poll::Ready(end);
                }
                ready!(timer.as_mut().poll(cx));
                match upkeep.round(&mut self.session.lock(), self.last_read, settings) {
                    Ok(next) => timer.as_mut().reset(next),
                    Err(end) => return Poll::Ready(end),
                }
            }
        });
        let (code, why) = end.await.explain();
        tracing::debug!(%why, "a connection ended");
        let farewell = self.session.lock().end(code, &why);
        // Send a GOAWAY only if no frame is half written.
        if self.unwritten.is_empty() {
            let close = async { self.io.write_all(&farewell).await.and(self.io.shutdown().await) };
            let _ = Box::pin(timeout(FAREWELL, close)).await;
        }
    }

    /// Reads first, so that a request is not written to a connection that has just closed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<DriverEnd> {
        if let Err(end) = self.read(cx) {
            return Poll::Ready(end);
        }
        if let Poll::Ready(Err(error)) = self.poll_write(cx) {
            return Poll::Ready(DriverEnd::Io(error));
        }
        let mut session = self.session.lock();
        let input = self.reader.buffered() + session.buffered_input();
        let output = self.unwritten.len() + session.buffered_output();
        let unusual = input.saturating_sub(USUAL_INPUT) + output.saturating_sub(USUAL_OUTPUT);
        if self.buffers.resize(unusual, Need::OpenConnection).is_err() {
            self.buffers.account().count_drop();
            let why = "its buffers are over the cluster's share of limits.memoryBudget";
            return Poll::Ready(DriverEnd::Io(io::Error::other(why)));
        }
        match session.is_finished() {
            true => Poll::Ready(DriverEnd::Finished),
            false => session.poll_change(cx),
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) -> Result<(), DriverEnd> {
        let mut total = 0;
        while let Poll::Ready(input) =
            Pin::new(&mut self.io).poll_fill_buf(cx).map_err(DriverEnd::Io)?
        {
            let length = input.len();
            if length == 0 {
                return Err(DriverEnd::Io(io::ErrorKind::UnexpectedEof.into()));
            }
            let mut session = self.session.lock();
            let deliver = |header, payload: &[u8]| session.receive(header, payload);
            self.reader.read(input, deliver).map_err(DriverEnd::Violation)?;
            Pin::new(&mut self.io).consume(length);
            total += length;
            if total >= READ_PER_TURN {
                // Ask for another turn with `yield_now`, which unlike a plain wake lets other
                // sockets go first.
                let _ = pin!(yield_now()).poll(cx);
                break;
            }
        }
        if total > 0 {
            self.last_read = Instant::now();
        }
        Ok(())
    }

    /// Writes all that the streams have queued since the last write, in one batch.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.unwritten.is_empty() {
                match self.session.lock().take_output() {
                    Some(output) => self.unwritten = output.into(),
                    None => break,
                }
            }
            self.is_flushed = false;
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.unwritten))? {
                written if written == self.unwritten.len() => self.unwritten = Bytes::new(),
                written => self.unwritten.advance(written),
            }
        }
        if !self.is_flushed {
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl Upkeep {
    /// Checks the connection's age, idleness and PING. Returns when the next check is due.
    fn round(
        &mut self,
        session: &mut Session,
        last_read: Instant,
        settings: &Upstream,
    ) -> Result<Instant, DriverEnd> {
        let now = Instant::now();
        session.renew_allowance();
        if session.take_use() {
            self.idle_since = now;
        }
        let retire_at = self.too_old_at.min(self.idle_since + settings.idle_timeout.get());
        if now >= retire_at {
            session.retire();
        }
        // Count any byte as an answer, since the PING's own may be queued behind a large reply.
        self.pinged_at.take_if(|pinged_at| last_read >= *pinged_at);
        let ping_at = last_read + settings.ping_interval.get();
        if self.pinged_at.is_none() && now >= ping_at {
            session.ping();
            self.pinged_at = Some(now);
        }
        let due = self.pinged_at.map_or(ping_at, |at| at + settings.ping_timeout.get());
        if now >= due {
            return Err(DriverEnd::Io(io::Error::other("it stopped answering")));
        }
        Ok(if session.is_retired() { due } else { due.min(retire_at) })
    }
}

/// A driver that has panicked leaves its session in the pool, where requests would wait for ever.
impl<S> Drop for Driver<S> {
    fn drop(&mut self) {
        let why = SendError::Lost("the connection's task has stopped".into());
        self.session.lock().end(Reason::INTERNAL_ERROR, &why);
    }
}

impl DriverEnd {
    fn explain(self) -> (Reason, SendError) {
        match self {
            Self::Finished => (Reason::NO_ERROR, SendError::Lost("it was retired".into())),
            Self::Io(error) => (Reason::NO_ERROR, SendError::Lost(tls::explain(&error))),
            Self::Violation(Violation(code, why)) => (code, SendError::Malformed(why.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Whether the connection is retired or dead within an hour, and at which second.
    async fn fate(
        settings: Value,
        is_busy: bool,
        is_answering: bool,
    ) -> Option<(&'static str, u64)> {
        let (settings, began): (Upstream, _) =
            (serde_json::from_value(settings).unwrap(), Instant::now());
        let mut session = Session::new(0);
        if is_busy {
            session.permit();
        }
        let too_old_at = began + settings.max_connection_age.get();
        let mut upkeep = Upkeep { idle_since: began, too_old_at, pinged_at: None };
        while began.elapsed() < Duration::from_hours(1) {
            let last_read = if is_answering { Instant::now() } else { began };
            match upkeep.round(&mut session, last_read, &settings) {
                Err(_) => return Some(("dead", began.elapsed().as_secs())),
                Ok(_) if session.is_retired() => {
                    return Some(("retired", began.elapsed().as_secs()));
                }
                Ok(next) => sleep_until(next).await,
            }
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn each_setting_ends_a_connection_at_its_own_time_and_a_long_one_never() {
        let long = json!({"idleTimeout": "2h", "maxConnectionAge": "2h"});
        assert_eq!(fate(long, false, true).await, None);
        assert_eq!(fate(json!({"idleTimeout": "25s"}), false, true).await, Some(("retired", 25)));
        let busy = json!({"idleTimeout": "25s", "maxConnectionAge": "333s"});
        assert_eq!(fate(busy, true, true).await, Some(("retired", 333)));
        let silent = json!({"pingInterval": "7s", "pingTimeout": "4s"});
        assert_eq!(fate(silent, true, false).await, Some(("dead", 11)));
    }
}
