//! Ending a stream from outside. A stalled body is never polled, so it cannot end itself.

use std::future::poll_fn;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;

/// Carries an [`Order`] to the one task that serves a stream.
#[derive(Default)]
pub struct Interrupt {
    order: AtomicU8,
    waker: AtomicWaker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// End as cleanly as the stream allows.
    Finish = 1,
    /// Reset it now. This implies `Finish`.
    Abort = 2,
}

impl Interrupt {
    pub fn give(&self, order: Order) {
        self.order.fetch_max(order as u8, Ordering::AcqRel);
        self.waker.wake();
    }

    pub fn is_given(&self, order: Order) -> bool {
        self.order.load(Ordering::Acquire) >= order as u8
    }

    pub fn poll(&self, order: Order, cx: &Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.is_given(order) { Poll::Ready(()) } else { Poll::Pending }
    }

    pub async fn given(&self, order: Order) {
        poll_fn(|cx| self.poll(order, cx)).await;
    }
}
