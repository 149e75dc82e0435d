//! What arrives on one of h2's streams, collected as it comes.
//!
//! Left in h2, each unread frame keeps alive the whole buffer that it was read into, so a body in
//! small frames could take many times its window. Collected, it takes its own size.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::RecvStream;
use parking_lot::Mutex;

use super::Broken;
use crate::net::budget::{Charge, Need};

/// A stream that holds more than this has a stalled reader. Such streams are the first to break when
/// their account runs short.
const BACKLOG: usize = 512 << 10;

/// The reading end. Dropping it discards the rest of the body.
pub struct Http2Body(Arc<Mutex<Collected>>);

/// Moves frames out of h2. The stream's task polls it at each wake-up, even if nothing reads the
/// body.
pub struct BodyCollector(Weak<Mutex<Collected>>);

struct Collected {
    /// The stream is dropped if the budget refuses a charge for it, so that h2 discards what still
    /// arrives.
    stream: Option<RecvStream>,
    unread: Vec<u8>,
    /// The size of the last chunk. It takes up the window until the reader asks for the next.
    lent: usize,
    end: Option<Result<(), Broken>>,
    reader: Option<Waker>,
    /// For a stream whose window was not paid for in advance.
    charge: Option<Charge>,
}

impl Http2Body {
    /// With a `charge`, the stream pays for what it holds, and breaks if that is refused.
    pub fn new(stream: RecvStream, charge: Option<Charge>) -> (Self, BodyCollector) {
        let stream = Some(stream);
        let shared =
            Collected { stream, unread: Vec::new(), lent: 0, end: None, reader: None, charge };
        let shared = Arc::new(Mutex::new(shared));
        let collector = BodyCollector(Arc::downgrade(&shared));
        (Self(shared), collector)
    }

    pub fn poll_chunk(&self, cx: &Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        let mut shared = self.0.lock();
        if let lent @ 1.. = std::mem::take(&mut shared.lent) {
            // This fails only on a stream that has ended, which `end` reports.
            let _ = shared.stream.as_mut().map(|open| open.flow_control().release_capacity(lent));
            shared.pay();
        }
        if !shared.unread.is_empty() {
            shared.lent = shared.unread.len();
            return Poll::Ready(Some(Ok(std::mem::take(&mut shared.unread).into())));
        }
        match shared.end {
            Some(end) => Poll::Ready(end.err().map(Err)),
            None => {
                shared.reader = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    pub(super) fn is_end(&self) -> bool {
        let shared = self.0.lock();
        shared.unread.is_empty() && matches!(shared.end, Some(Ok(())))
    }
}

impl BodyCollector {
    pub fn collect(&self, cx: &mut Context<'_>) {
        let Some(shared) = self.0.upgrade() else {
            return;
        };
        let mut shared = shared.lock();
        while shared.end.is_none()
            && let Some(stream) = &mut shared.stream
            && let Poll::Ready(frame) = stream.poll_data(cx)
        {
            match frame {
                Some(Ok(data)) => shared.unread.extend_from_slice(&data),
                Some(Err(_)) => shared.end = Some(Err(Broken)),
                None => shared.end = Some(Ok(())),
            }
            shared.pay();
            if let Some(reader) = shared.reader.take() {
                reader.wake();
            }
        }
    }
}

impl Collected {
    fn pay(&mut self) {
        let Some(charge) = &mut self.charge else { return };
        let held = self.lent + self.unread.capacity();
        let need = if held > BACKLOG { Need::Optional } else { Need::OpenConnection };
        if charge.resize(held, need).is_err() {
            charge.account().count_drop();
            self.stream = None;
            self.unread = Vec::new();
            self.end = Some(Err(Broken));
        }
    }
}
