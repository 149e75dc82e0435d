//! The task that moves a session's bytes.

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
use super::upkeep::{Silent, Upkeep};
use crate::net::budget::{Charge, Need};
use crate::net::request::SendError;
use crate::net::tls;
use crate::net::wire::frame::{self, Violation};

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

    /// Runs until the session takes requests.
    pub async fn established(&mut self) -> io::Result<()> {
        poll_fn(|cx| match self.poll(cx) {
            Poll::Pending if self.session.lock().max_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
            Poll::Ready(DriverEnd::Io(error)) => Poll::Ready(Err(error)),
            Poll::Ready(end) => Poll::Ready(Err(io::Error::other(end.explain().1))),
        })
        .await
    }

    /// Runs until the connection ends, and returns why it did.
    pub async fn run(&mut self, upkeep: &mut Upkeep) -> SendError {
        let mut timer = pin!(sleep_until(Instant::now()));
        let end = poll_fn(|cx| {
            loop {
                if let Poll::Ready(end) = self.poll(cx) {
                    return Poll::Ready(end);
                }
                let mut session = self.session.lock();
                if !upkeep.is_due_early(&session) {
                    ready!(timer.as_mut().poll(cx));
                }
                match upkeep.round(&mut session, self.last_read) {
                    Ok(next) => timer.as_mut().reset(next),
                    Err(Silent) => {
                        return Poll::Ready(DriverEnd::Io(io::Error::other(
                            "it stopped answering",
                        )));
                    }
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
        why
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
            self.last_read = Instant::now();
            session.note_read(self.last_read);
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
        Ok(())
    }

    /// Writes all that the streams have queued since the last write, in one batch.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.unwritten.is_empty() {
                let Poll::Ready(output) = self.session.lock().poll_output(cx) else { break };
                self.unwritten = output.into();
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
    use std::sync::Arc;

    use parking_lot::Mutex;
    use tokio::io::{BufReader, duplex, join};

    use super::*;
    use crate::net::budget::Account;
    use crate::net::http2::session::Session;

    /// Queues one frame while the driver flushes, as another thread may.
    struct QueuesAtFlush(Option<SharedSession>);

    impl AsyncWrite for QueuesAtFlush {
        fn poll_write(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(Ok(bytes.len()))
        }

        fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.0.take().inspect(|session| session.lock().ping());
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_frame_that_is_queued_during_a_flush_is_written_though_the_server_is_silent() {
        let session = Arc::new(Mutex::new(Session::new(1 << 10)));
        let (_silent_server, input) = duplex(1);
        let io = join(BufReader::new(input), QueuesAtFlush(Some(session.clone())));
        let mut driver = Driver::new(io, session.clone(), Account::unlimited().empty_charge());
        let task = tokio::spawn(poll_fn(move |cx| driver.poll(cx).map(drop)));
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(!task.is_finished());
        assert_eq!(session.lock().take_output(), None);
    }
}
