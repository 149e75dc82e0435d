//! Who holds how much, and the rule that keeps one party from taking it all.
//!
//! A party may take more only while what it holds is below a multiple of what is still free. Alone,
//! it so gets a good half of a pool. Each further one gets a part of the rest, and a party that
//! holds little always finds room. The multiple depends on the [`Need`], so a party that nears its
//! limit first loses speed, then has new requests refused, and only then loses open ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use crate::model::{Failure, Refusal};

/// What each anonymous connection may hold whatever the others do: enough for itself, and for an
/// ordinary request and its review.
pub const ANONYMOUS_ALLOWANCE: usize = 96 << 10;

/// Bytes or sockets that many accounts draw on.
pub struct Supply {
    pub limit: usize,
    pub(super) used: AtomicUsize,
    dropped: AtomicU64,
}

pub struct Account {
    memory: Arc<Supply>,
    held: AtomicUsize,
    pub(super) kind: AccountKind,
    pub(super) socket_pool: Arc<Supply>,
    /// A party's open sockets, or the connections that a pair's requests have to themselves.
    pub(super) sockets: AtomicUsize,
}

pub(super) enum AccountKind {
    Anonymous,
    /// A caller, a cluster or a namespace.
    Party {
        max_sockets: usize,
    },
    Pair {
        caller: Arc<Account>,
        cluster: Arc<Account>,
    },
}

/// What memory is wanted for. The value is how much a party may hold, in quarters of what is free.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// A large window for a reply that may turn out to be small.
    Speculative = 1,
    /// Something that only makes a request faster or safer, such as a larger window.
    Optional = 3,
    /// A new request or connection, which can be refused clearly.
    NewWork = 5,
    /// Data for a request that is under way, and that ends without it.
    OpenRequest = 6,
    /// A connection's own buffers. It is closed without them.
    OpenConnection = 8,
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
        "this caller or this cluster holds its share of fleetgate's file descriptors; use fewer \
         connections, or raise the process's limit"
    )]
    Descriptors,
    #[error(
        "the cluster has as many connections as limits.maxConnectionsPerCluster allows, of which \
         one caller gets three quarters; send fewer requests at once, or raise the limit"
    )]
    ClusterConnections,
}

impl Supply {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), dropped: AtomicU64::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Watches and connections that were ended for lack of room in this pool.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// The most that a party may hold once it has taken `more`, of which it would hold `held`.
    ///
    /// The last eighth of the pool is only for parties that hold next to nothing, so a few large
    /// ones cannot halve the rest away between them.
    pub(super) fn ceiling(&self, held: usize, more: usize, need: Need) -> usize {
        let reserved = if held > self.limit / 512 { self.limit / 8 } else { 0 };
        self.limit.saturating_sub(self.used() + more + reserved) / 4 * need as usize
    }
}

impl Account {
    /// An account with no limit, for the process's own small calls that no outside party
    /// multiplies.
    pub fn unlimited() -> Arc<Self> {
        let pool = || Supply::new(usize::MAX / 16);
        Self::party(&pool(), &pool(), usize::MAX)
    }

    pub(super) fn anonymous(memory: &Arc<Supply>, sockets: &Arc<Supply>) -> Arc<Self> {
        Self::new(memory.clone(), sockets.clone(), AccountKind::Anonymous)
    }

    pub(super) fn party(
        memory: &Arc<Supply>,
        sockets: &Arc<Supply>,
        max_sockets: usize,
    ) -> Arc<Self> {
        Self::new(memory.clone(), sockets.clone(), AccountKind::Party { max_sockets })
    }

    pub(super) fn pair(caller: Arc<Self>, cluster: Arc<Self>) -> Arc<Self> {
        Self::new(
            caller.memory.clone(),
            caller.socket_pool.clone(),
            AccountKind::Pair { caller, cluster },
        )
    }

    fn new(memory: Arc<Supply>, socket_pool: Arc<Supply>, kind: AccountKind) -> Arc<Self> {
        let (held, sockets) = Default::default();
        Arc::new(Self { memory, held, kind, socket_pool, sockets })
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
        let held = self.held.load(Relaxed) + bytes;
        match &self.kind {
            AccountKind::Anonymous => {
                let overflow = held.saturating_sub(ANONYMOUS_ALLOWANCE);
                overflow <= self.memory.ceiling(overflow, bytes.min(overflow), need)
            }
            AccountKind::Party { .. } => held <= self.memory.ceiling(held, bytes, need),
            AccountKind::Pair { caller, cluster } => {
                let by_caller = caller.held.load(Relaxed) + bytes;
                let ceiling = self.memory.ceiling(by_caller, bytes, need);
                // A pair gets half of what its caller may have, so one stuck cluster leaves the
                // caller room for others. A cluster gets more than any one caller, and more again
                // for a caller that holds little of it, so that its large callers keep no other out.
                let cluster_ceiling =
                    if held <= ceiling / 64 { ceiling * 3 } else { ceiling / 2 * 3 };
                held <= ceiling / 2
                    && by_caller <= ceiling
                    && cluster.held.load(Relaxed) + bytes <= cluster_ceiling
            }
        }
    }

    /// Counts a watch or a connection that is ended because this account has no room.
    pub fn count_drop(&self) {
        self.memory.dropped.fetch_add(1, Relaxed);
    }

    fn add(&self, bytes: usize) {
        let before = self.held.fetch_add(bytes, Relaxed);
        if let AccountKind::Pair { caller, cluster } = &self.kind {
            caller.held.fetch_add(bytes, Relaxed);
            cluster.held.fetch_add(bytes, Relaxed);
        }
        self.memory.used.fetch_add(self.part_from_pool(before + bytes, bytes), Relaxed);
    }

    fn remove(&self, bytes: usize) {
        let before = self.held.fetch_sub(bytes, Relaxed);
        if let AccountKind::Pair { caller, cluster } = &self.kind {
            caller.held.fetch_sub(bytes, Relaxed);
            cluster.held.fetch_sub(bytes, Relaxed);
        }
        self.memory.used.fetch_sub(self.part_from_pool(before, bytes), Relaxed);
    }

    /// How many of the last `bytes` of `held` come from the pool, and not from an allowance.
    fn part_from_pool(&self, held: usize, bytes: usize) -> usize {
        match self.kind {
            AccountKind::Anonymous => bytes.min(held.saturating_sub(ANONYMOUS_ALLOWANCE)),
            _ => bytes,
        }
    }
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
            self.account.add(bytes - self.bytes);
            self.bytes = bytes;
        }
        self.shrink_to(bytes);
        Ok(())
    }

    /// Gives the bytes back, and returns how many they were.
    pub fn release(self) -> usize {
        self.bytes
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
            self.account.remove(self.bytes - bytes);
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
