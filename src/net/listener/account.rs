//! What one caller's connection holds, and on whose account.
//!
//! A connection starts out anonymous. The first caller to authenticate on it adopts it, and from
//! then on pays for it and for all of its requests until they are admitted to a cluster.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::anonymous::AnonymousPlace;
use crate::net::budget::{Account, Budget, Charge, Descriptor, Need, OverBudget, costs};
use crate::util::digest::Digest;

pub struct ConnectionAccount {
    anonymous: Arc<Account>,
    owner: OnceLock<(Digest, Arc<Account>)>,
    held: Mutex<AccountState>,
    is_under_review: AtomicBool,
    is_evicted: AtomicBool,
    /// The connection's task, while it is anonymous.
    task: AtomicWaker,
}

struct AccountState {
    memory: Charge,
    ownership: Ownership,
}

enum Ownership {
    Anonymous { _place: AnonymousPlace },
    Adopted { _descriptor: Descriptor },
    Closed,
}

/// While this exists, nothing more is read from an anonymous connection.
pub struct UnderReview(Arc<ConnectionAccount>);

impl ConnectionAccount {
    pub(super) fn new(account: Arc<Account>, place: AnonymousPlace) -> Self {
        let ownership = Ownership::Anonymous { _place: place };
        Self {
            held: Mutex::new(AccountState { memory: account.empty_charge(), ownership }),
            anonymous: account,
            owner: OnceLock::new(),
            is_under_review: AtomicBool::new(false),
            is_evicted: AtomicBool::new(false),
            task: AtomicWaker::new(),
        }
    }

    pub fn payer(&self) -> &Arc<Account> {
        self.owner.get().map_or(&self.anonymous, |(_, account)| account)
    }

    /// The user that adopted the connection.
    pub fn owner(&self) -> Option<&Digest> {
        self.owner.get().map(|(user, _)| user)
    }

    /// Pauses reading for a request's review. Returns `None` on an adopted connection, which takes
    /// any number of requests at once.
    pub fn begin_review(self: &Arc<Self>) -> Option<UnderReview> {
        if self.owner().is_some() {
            return None;
        }
        self.is_under_review.store(true, Relaxed);
        Some(UnderReview(self.clone()))
    }

    /// Moves the connection to this user's account, unless that is full.
    pub fn adopt(&self, user: Digest, budget: &Budget) -> Result<(), OverBudget> {
        let account = budget.caller(&user);
        let mut held = self.held.lock();
        if matches!(held.ownership, Ownership::Anonymous { .. }) {
            *held = AccountState {
                memory: account
                    .charge(held.memory.bytes().max(costs::CALLER_CONNECTION), Need::NewWork)?,
                ownership: Ownership::Adopted { _descriptor: account.open_caller_socket()? },
            };
            self.owner.get_or_init(|| (user, account));
        }
        Ok(())
    }

    /// Runs `serving`, and gives up if the connection loses its anonymous place.
    pub async fn unless_evicted<T>(
        &self,
        mut serving: Pin<&mut impl Future<Output = io::Result<T>>>,
    ) -> io::Result<T> {
        poll_fn(|cx| match self.poll_evicted(cx) {
            Poll::Ready(()) => {
                Poll::Ready(Err(io::Error::other("it did not authenticate in time")))
            }
            Poll::Pending => serving.as_mut().poll(cx),
        })
        .await
    }

    /// Records what the connection holds beyond an idle one. On an error it must be closed.
    pub(super) fn set_buffered(&self, bytes: usize) -> Result<(), OverBudget> {
        let memory = &mut self.held.lock().memory;
        let outcome = memory.resize(costs::CALLER_CONNECTION + bytes, Need::OpenConnection);
        outcome.inspect_err(|_| memory.account().count_drop())
    }

    /// Gives back the connection's memory, and its descriptor or anonymous place. This does not
    /// wait for a drop, since requests that refer to the connection may linger.
    pub(super) fn close(&self) {
        *self.held.lock() =
            AccountState { memory: self.payer().empty_charge(), ownership: Ownership::Closed };
    }

    pub(super) fn is_under_review(&self) -> bool {
        self.is_under_review.load(Relaxed)
    }

    pub(super) fn evict(&self) {
        self.is_evicted.store(true, Relaxed);
        self.task.wake();
    }

    /// Resolves if the connection has lost its anonymous place. `cx` is also woken when a review
    /// ends.
    pub(super) fn poll_evicted(&self, cx: &Context<'_>) -> Poll<()> {
        if self.owner().is_some() {
            return Poll::Pending;
        }
        self.task.register(cx.waker());
        if self.is_evicted.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for UnderReview {
    fn drop(&mut self) {
        self.0.is_under_review.store(false, Relaxed);
        self.0.task.wake();
    }
}
