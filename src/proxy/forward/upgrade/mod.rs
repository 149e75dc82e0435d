//! An upgraded connection: exec, attach, port-forward, or a WebSocket.

mod frames;

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::model::{Failure, Refusal};
use crate::net::budget::{Descriptor, Need};
use crate::net::wire::Order;
use crate::proxy::in_flight::InFlight;
use frames::Frames;

/// The copy buffer, which holds one TLS record.
const BUFFER: usize = 16 << 10;
/// How long the caller of a session that was cut has to read why. It may be paused, as in a pager.
const TIME_TO_READ_WHY: Duration = Duration::from_mins(15);

/// The caller's connection, for a request that asks to upgrade it.
pub struct CallerSide {
    upgrade: OnUpgrade,
    /// An upgraded connection outlives the listener's descriptor for it, so it needs one of its own.
    _descriptor: Descriptor,
}

/// Both connections, once the cluster has agreed to switch protocols.
pub struct UpgradedSession {
    caller: Box<CallerSide>,
    cluster: OnUpgrade,
    /// Follows what the cluster sends, so that a session which is cut can end with an error.
    frames: Option<Frames>,
}

/// One direction of the connection. Its state outlives a cancelled copy, so that what has been
/// read can still be delivered.
struct Pipe<W> {
    to: W,
    buffer: BytesMut,
    /// How much of `buffer` may be written. The rest is the start of a frame.
    ready: usize,
    /// `None` if the bytes are passed on as they come.
    frames: Option<Frames>,
}

enum FailedSide {
    Source,
    Destination,
}

impl CallerSide {
    pub fn of<B>(request: &mut Request<B>, open: &InFlight) -> Result<Option<Box<Self>>, Refusal> {
        if open.api().upgrade.is_none() {
            return Ok(None);
        }
        let descriptor = open.account().open_socket(Need::NewWork)?;
        Ok(Some(Box::new(Self { upgrade: hyper::upgrade::on(request), _descriptor: descriptor })))
    }
}

impl UpgradedSession {
    /// `None` for an ordinary reply, which a refused upgrade is too.
    pub fn of<B>(
        reply: &mut Response<B>,
        caller: Option<Box<CallerSide>>,
        open: &InFlight,
    ) -> Result<Option<Box<Self>>, Refusal> {
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(None);
        }
        let unasked = || format!("cluster {} switched protocols unasked", open.cluster.id);
        let caller = caller.ok_or_else(|| Failure::BadUpstream.because(unasked()))?;
        let frames = Frames::of(open.api(), reply.headers());
        Ok(Some(Box::new(Self { caller, cluster: hyper::upgrade::on(reply), frames })))
    }
}

/// Copies bytes both ways. Each direction closes on its own, so that a command can go on writing
/// after its input has ended.
pub async fn run(session: UpgradedSession, open: &InFlight) {
    let UpgradedSession { caller: mut caller_side, cluster, frames } = session;
    let Ok((caller, cluster)) = tokio::try_join!(&mut caller_side.upgrade, cluster) else {
        return;
    };
    let (mut from_caller, to_caller) = tokio::io::split(TokioIo::new(caller));
    let mut output = Pipe::new(to_caller, frames);
    let relay = async {
        let (from_cluster, to_cluster) = tokio::io::split(TokioIo::new(cluster));
        let up = async {
            let mut input = Pipe::new(to_cluster, None);
            match input.copy(&mut from_caller, |bytes| open.count_request_bytes(bytes)).await {
                Err(FailedSide::Source) => return Err(()),
                // A cluster that has stopped reading may still have output on its way, so keep
                // relaying that.
                Ok(()) => drop(input.to.shutdown().await),
                Err(FailedSide::Destination) => {}
            }
            drop(input);
            discard(&mut from_caller).await.map_err(drop)
        };
        let down = async {
            match output.copy(from_cluster, |bytes| open.count_response_bytes(bytes)).await {
                Err(FailedSide::Destination) => Err(()),
                Ok(()) | Err(FailedSide::Source) => {
                    output.end(&lost(open), false).await.map_err(drop)
                }
            }
        };
        tokio::try_join!(up, down).ok()
    };
    tokio::select! {
        _ = relay => return,
        () = open.interrupt.given(Order::Finish) => {}
    }
    if output.frames.is_some() {
        let why = open.why_ended();
        let tell = async { tokio::try_join!(output.end(&why, true), discard(&mut from_caller)) };
        let _ = tokio::time::timeout(TIME_TO_READ_WHY, tell).await;
    }
}

fn lost(open: &InFlight) -> Refusal {
    Failure::Unreachable.because(format!("the connection to cluster {} was lost", open.cluster.id))
}

/// Reads until the caller closes. Closing first would answer its next ping with a reset, which
/// destroys the output that it has not read.
async fn discard(from: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    match tokio::io::copy(from, &mut tokio::io::sink()).await {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(()),
    }
}

impl<W: AsyncWrite + Unpin> Pipe<W> {
    fn new(to: W, frames: Option<Frames>) -> Self {
        Self { to, buffer: BytesMut::new(), ready: 0, frames }
    }

    /// Copies until `from` ends. This is safe to cancel.
    async fn copy(
        &mut self,
        mut from: impl AsyncRead + Unpin,
        count: impl Fn(usize),
    ) -> Result<(), FailedSide> {
        loop {
            self.buffer.reserve(BUFFER);
            match from.read_buf(&mut self.buffer).await {
                Ok(bytes @ 1..) => count(bytes),
                // Many clients close TCP without closing TLS first.
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                    return Err(FailedSide::Source);
                }
                _ => return Ok(()),
            }
            self.ready = match &mut self.frames {
                Some(frames) => frames.take_whole(&self.buffer),
                None => self.buffer.len(),
            };
            self.write_ready().await.map_err(|_| FailedSide::Destination)?;
        }
    }

    /// Delivers what is ready, says why the session ends if it is not complete, and closes.
    async fn end(&mut self, why: &Refusal, is_ended_by_us: bool) -> io::Result<()> {
        self.buffer.truncate(self.ready);
        if let Some(frames) = &mut self.frames {
            self.buffer.extend(frames.last_words(why, is_ended_by_us));
            self.ready = self.buffer.len();
        }
        self.write_ready().await?;
        self.to.shutdown().await
    }

    async fn write_ready(&mut self) -> io::Result<()> {
        while self.ready > 0 {
            let written = self.to.write(&self.buffer[..self.ready]).await?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            self.buffer.advance(written);
            self.ready -= written;
        }
        self.to.flush().await
    }
}
