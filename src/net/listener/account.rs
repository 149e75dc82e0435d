//! What one caller's connection holds, and on whose account.
//!
//! A connection starts out anonymous. The first caller to authenticate on it adopts it, and from
//! then on pays for it and for all of its requests until they are admitted to a cluster.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::places::{Occupant, Place};
use crate::net::budget::{Account, Budget, Charge, Descriptor, Need, OverBudget, costs};
use crate::util::digest::Digest;

pub struct ConnectionAccount {
    anonymous: Arc<Account>,
    owner: OnceLock<(Digest, Arc<Account>)>,
    held: Mutex<AccountState>,
    occupant: Arc<Occupant>,
}

struct AccountState {
    memory: Charge,
    ownership: Ownership,
}

enum Ownership {
    Anonymous { _place: Place },
    Adopted { _descriptor: Descriptor },
    Closed,
}

/// While this exists, nothing more is read from an anonymous connection.
pub struct UnderReview(Arc<ConnectionAccount>);

impl ConnectionAccount {
    pub(super) fn new(account: Arc<Account>, place: Place) -> Self {
        let (occupant, ownership) =
            (place.occupant.clone(), Ownership::Anonymous { _place: place });
        let held = Mutex::new(AccountState { memory: account.empty_charge(), ownership });
        Self { held, anonymous: account, owner: OnceLock::new(), occupant }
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
        self.occupant.set_held_up(true);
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
                ownership: Ownership::Adopted {
                    _descriptor: account.open_caller_socket(&budget.connections)?,
                },
            };
            self.owner.get_or_init(|| (user, account));
        }
        Ok(())
    }

    /// Runs `serving`, and gives up if the connection loses its anonymous place.
    pub(super) async fn unless_evicted<T>(
        &self,
        mut serving: Pin<&mut impl Future<Output = io::Result<T>>>,
    ) -> io::Result<T> {
        poll_fn(|cx| match self.poll_evicted(cx) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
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
        self.occupant.is_held_up()
    }

    /// Resolves if the connection has lost its anonymous place. `cx` is also woken when a review
    /// ends.
    pub(super) fn poll_evicted(&self, cx: &Context<'_>) -> Poll<io::Error> {
        if self.owner().is_some() { Poll::Pending } else { self.occupant.poll_evicted(cx) }
    }
}

impl Drop for UnderReview {
    fn drop(&mut self) {
        self.0.occupant.set_held_up(false);
    }
}
