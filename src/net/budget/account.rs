//! Who holds how much, and the rule that keeps one party from taking it all.
//!
//! A party is a caller, a cluster, a namespace, or one caller on one cluster. It may take more only
//! while what it holds is below a multiple of what is still free. A party that is alone therefore
//! gets just over half of a supply, each further party gets a part of the rest, and one that holds
//! little always finds room. The multiple depends on the [`Need`], so a party that nears its limit
//! first loses speed, then has new requests refused, and only then loses open ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::level::{Level, Tab};
use super::shares::{self, Need};
use crate::model::{Failure, Refusal};

/// What each anonymous connection may hold whatever the others do: enough for itself, and for an
/// ordinary request and its review.
pub const ANONYMOUS_ALLOWANCE: usize = 96 << 10;

/// Bytes or sockets that many accounts draw on.
pub struct Supply {
    pub limit: usize,
    /// The limit, less what threads may hold without having reported it.
    usable: usize,
    pub(super) block: usize,
    pub(super) level: Arc<Level>,
    dropped: AtomicU64,
}

/// A caller, a cluster, a namespace, or one caller on one cluster. All threads share it.
pub(super) struct Party {
    bytes: Arc<Level>,
    /// Its open sockets. For a caller on a cluster, the connections that its requests have to
    /// themselves.
    pub sockets: AtomicUsize,
    pub max_sockets: usize,
}

/// The parties and the supply that a [`Charge`] counts against. An account uses the tabs of the
/// thread that made it, so most charges write to no count that threads share.
pub struct Account {
    pub(super) kind: AccountKind,
    memory: Arc<Supply>,
    drawn: Tab,
    pub(super) sockets: Arc<Supply>,
}

pub(super) enum AccountKind {
    /// One anonymous connection, and the bytes that it holds.
    Anonymous(AtomicUsize),
    Single(Holder),
    /// A caller on a cluster. Its charges count against all three.
    Pair {
        both: Holder,
        caller: Holder,
        cluster: Holder,
    },
}

/// A party, as one thread counts it.
pub(super) struct Holder {
    pub party: Arc<Party>,
    bytes: Tab,
}

/// Bytes held on an account, until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

struct Charged<B> {
    buffer: B,
    _charge: Charge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverBudget {
    #[error(
        "this caller or this cluster holds its share of limits.memoryBudget; read or close open \
         replies, send fewer requests at once, or raise the limit"
    )]
    Memory,
    #[error(
        "this caller, this cluster or its namespace holds its share of fleetgate's file \
         descriptors; use fewer connections, or raise the process's limit"
    )]
    Descriptors,
    #[error(
        "the cluster has as many connections as limits.maxConnectionsPerCluster allows, of which \
         one caller gets three quarters; send fewer requests at once, or raise the limit"
    )]
    ClusterConnections,
    #[error(
        "this caller holds its share of limits.maxConnections; use fewer connections, or raise the \
         limit"
    )]
    CallerConnections,
}

impl Supply {
    /// A supply of which each of `threads` may hold one block without reporting it. If `threads` is
    /// zero, the count is always exact.
    pub(super) fn new(limit: usize, threads: usize) -> Arc<Self> {
        let block = shares::BLOCKS.of(limit).checked_div(threads).unwrap_or(0);
        let (usable, level) = (limit - block * threads, Level::new(block));
        Arc::new(Self { limit, usable, block, level, dropped: AtomicU64::new(0) })
    }

    pub fn used(&self) -> usize {
        self.level.exact()
    }

    /// Watches and connections that were ended for lack of room in this supply.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// The most that a party may hold for `need`, if all parties together would hold `used`.
    pub(super) fn ceiling(&self, used: usize, need: Need, is_small: bool) -> usize {
        let reserve = if is_small { 0 } else { shares::RESERVE.of(self.limit) };
        need.of_free(self.usable.saturating_sub(used + reserve))
    }

    pub(super) fn small_party(&self) -> usize {
        shares::SMALL_PARTY.of(self.limit)
    }
}

impl Holder {
    /// Whether the party would still hold no more than `limit`. A thread's own count may miss more
    /// than such a limit, so this confirms a yes with the exact one.
    fn stays_within(&self, more: usize, limit: usize) -> bool {
        self.bytes.get() + more <= limit && self.party.bytes.exact() + more <= limit
    }
}

impl Party {
    pub fn new(memory: &Supply, max_sockets: usize) -> Arc<Self> {
        Arc::new(Self { bytes: Level::new(memory.block), sockets: 0.into(), max_sockets })
    }

    pub fn on_this_thread(self: Arc<Self>) -> Holder {
        Holder { bytes: self.bytes.tab(), party: self }
    }
}

impl Account {
    /// An account with no limit, for the process's own small calls, whose number no caller or
    /// cluster can raise.
    pub fn unlimited() -> Arc<Self> {
        let supply = || Supply::new(usize::MAX >> 8, 0);
        let party = Party::new(&supply(), usize::MAX).on_this_thread();
        Self::new(AccountKind::Single(party), &supply(), &supply())
    }

    pub(super) fn new(kind: AccountKind, memory: &Arc<Supply>, sockets: &Arc<Supply>) -> Arc<Self> {
        let drawn = memory.level.tab();
        Arc::new(Self { kind, memory: memory.clone(), drawn, sockets: sockets.clone() })
    }

    pub fn charge(self: &Arc<Self>, bytes: usize, need: Need) -> Result<Charge, OverBudget> {
        let mut charge = self.empty_charge();
        charge.resize(bytes, need)?;
        Ok(charge)
    }

    pub fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }

    /// Whether a charge would be granted. Threads that ask at once may each get a yes, and so
    /// overshoot by one charge each.
    pub fn has_room(&self, bytes: usize, need: Need) -> bool {
        self.fits(bytes, need, false) || self.fits(bytes, need, true)
    }

    /// `favours_small` lets a small party use the reserve, and a light user of a cluster go beyond
    /// that cluster's usual share.
    fn fits(&self, bytes: usize, need: Need, favours_small: bool) -> bool {
        let ceiling = |more, is_small| self.memory.ceiling(self.drawn.get() + more, need, is_small);
        let is_small =
            |party: &Holder| favours_small && party.stays_within(bytes, self.memory.small_party());
        match &self.kind {
            AccountKind::Anonymous(held) => {
                let overflow = over_allowance(held.load(Relaxed) + bytes);
                overflow <= ceiling(bytes.min(overflow), overflow <= self.memory.small_party())
            }
            AccountKind::Single(party) => {
                party.bytes.get() + bytes <= ceiling(bytes, is_small(party))
            }
            AccountKind::Pair { both, caller, cluster } => {
                let ceiling = ceiling(bytes, is_small(caller));
                let is_light_user =
                    favours_small && both.stays_within(bytes, shares::LIGHT_USER.of(ceiling));
                let for_cluster =
                    if is_light_user { shares::CLUSTER_FOR_LIGHT_USER } else { shares::CLUSTER };
                caller.bytes.get() + bytes <= ceiling
                    && both.bytes.get() + bytes <= shares::CALLER_ON_CLUSTER.of(ceiling)
                    && cluster.bytes.get() + bytes <= for_cluster.of(ceiling)
            }
        }
    }

    /// Counts a watch or a connection that is ended because this account has no room.
    pub fn count_drop(&self) {
        self.memory.dropped.fetch_add(1, Relaxed);
    }

    fn add(&self, mut change: isize) {
        match &self.kind {
            AccountKind::Anonymous(held) => {
                let before = held.fetch_add(change as usize, Relaxed);
                let after = before.wrapping_add_signed(change);
                change = over_allowance(after) as isize - over_allowance(before) as isize;
            }
            AccountKind::Single(party) => party.bytes.add(change),
            AccountKind::Pair { both, caller, cluster } => {
                for holder in [both, caller, cluster] {
                    holder.bytes.add(change);
                }
            }
        }
        self.drawn.add(change);
    }
}

/// The part of an anonymous connection's bytes that comes from the supply.
fn over_allowance(held: usize) -> usize {
    held.saturating_sub(ANONYMOUS_ALLOWANCE)
}

impl Charge {
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the charge. Shrinking always succeeds, and a refused growth leaves the charge as it
    /// was.
    pub fn resize(&mut self, bytes: usize, need: Need) -> Result<(), OverBudget> {
        if bytes > self.bytes {
            if !self.account.has_room(bytes - self.bytes, need) {
                return Err(OverBudget::Memory);
            }
            self.account.add((bytes - self.bytes) as isize);
            self.bytes = bytes;
        }
        self.shrink_to(bytes);
        Ok(())
    }

    /// Gives the bytes back, and charges `account` for `bytes` of new work in their place.
    pub fn move_to(&mut self, account: &Arc<Account>, bytes: usize) -> Result<(), OverBudget> {
        self.shrink_to(0);
        self.account = account.clone();
        self.resize(bytes, Need::NewWork)
    }

    /// Moves up to `bytes` of this charge to a new one.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { account: self.account.clone(), bytes }
    }

    /// Keeps the charge until the last slice of `buffer` has been dropped.
    pub fn attach_to(self, buffer: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(Charged { buffer, _charge: self })
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        if bytes < self.bytes {
            self.account.add(-((self.bytes - bytes) as isize));
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl<B: AsRef<[u8]>> AsRef<[u8]> for Charged<B> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref()
    }
}

impl From<OverBudget> for Refusal {
    fn from(over: OverBudget) -> Self {
        Failure::TooManyRequests.because(over.to_string())
    }
}
