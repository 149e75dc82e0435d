//! Every share of the budget.

/// A fraction of a whole.
#[derive(Clone, Copy)]
pub struct Share(usize, usize);

// The parts of `limits.memoryBudget`. Callers and clusters share what these and the document cache
// leave.

/// The allowances of connections on which no caller has authenticated yet.
pub const ANONYMOUS_ALLOWANCES: Share = Share(3, 32);
/// What such connections hold beyond their allowances.
pub const ANONYMOUS_OVERFLOW: Share = Share(1, 32);
/// The allowances of agents whose token has not been checked yet, if agents are on.
pub const UNCHECKED_AGENTS: Share = Share(1, 16);
/// The connections in each listener's lobby.
pub const LOBBY: Share = Share(1, 128);
pub const TOKEN_CACHE: Share = Share(1, 32);
pub const DECISION_CACHE: Share = Share(3, 32);
/// Large replies of the admin listener that have not been read.
pub const ADMIN_REPLIES: Share = Share(1, 32);

// The parts of the process's file descriptors. Callers and clusters share the rest.

pub const ADMIN_SOCKETS: Share = Share(1, 16);
pub const MANAGEMENT_SOCKETS: Share = Share(1, 8);
/// The part for anonymous callers, out of what the admin and management sockets leave. Agents whose
/// token is unchecked get as many again.
pub const ANONYMOUS_SOCKETS: Share = Share(1, 8);
/// The part for each listener's lobby, out of the same.
pub const LOBBY_SOCKETS: Share = Share(1, 16);

// The parts of a supply that callers and clusters share.

/// What all threads together may hold without having reported it (see `level`). No party gets this
/// part, since the other threads cannot see whether it is in use.
pub const BLOCKS: Share = Share(1, 32);
/// Kept for small parties, so that a few large ones cannot take everything between them.
pub const RESERVE: Share = Share(1, 8);
/// The most that a small party holds.
pub const SMALL_PARTY: Share = Share(1, 512);
/// The sockets that a party may have and still be small, however few there are in all.
pub const SMALL_PARTY_SOCKETS: usize = 4;
/// An idle connection to a cluster stays open only while fewer sockets than this are in use.
pub const IDLE_PROBE_SOCKETS: Share = Share(5, 8);
pub const IDLE_SOCKETS: Share = Share(11, 16);

// Multiples of what a caller may hold.

/// What it may hold on one cluster, so that a stuck cluster leaves it room for the others.
pub const CALLER_ON_CLUSTER: Share = Share(1, 2);
/// What all callers together may hold on one cluster.
pub const CLUSTER: Share = Share(3, 2);
/// The limit that replaces [`CLUSTER`] for a caller that holds little on the cluster, so that its
/// heavy users cannot keep other callers out.
pub const CLUSTER_FOR_LIGHT_USER: Share = Share(3, 1);
/// The most that a light user holds on the cluster.
pub const LIGHT_USER: Share = Share(1, 64);
/// The sockets of all clusters of one namespace, which may be the whole fleet.
pub const NAMESPACE_SOCKETS: Share = Share(16, 1);
/// The same for a probe's new socket, so that probes are refused before requests are.
pub const NAMESPACE_SOCKETS_FOR_PROBE: Share = Share(4, 1);
pub const CALLER: Share = Share(1, 1);

/// The part of `limits.maxConnectionsPerCluster` that no one caller's requests get to themselves.
pub const KEPT_FROM_ONE_CALLER: Share = Share(1, 4);

/// What memory is wanted for. A party that nears its limit is refused these in order.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// A large window for a reply that may turn out to be small.
    Speculative,
    /// A window that most replies fit in.
    Likely,
    /// Something that only makes a request faster or safer, such as a larger window.
    Optional,
    /// A new request or connection, which can be refused clearly.
    NewWork,
    /// Data for a request that is under way, and that ends without it.
    OpenRequest,
    /// A connection's own buffers. It is closed without them.
    OpenConnection,
}

impl Need {
    /// How much a party may hold for this need, as a multiple of what is still free.
    pub(super) fn of_free(self, free: usize) -> usize {
        let quarters = match self {
            Self::Speculative => 1,
            Self::Likely => 2,
            Self::Optional => 3,
            Self::NewWork => 5,
            Self::OpenRequest => 6,
            Self::OpenConnection => 8,
        };
        Share(quarters, 4).of(free)
    }
}

impl Share {
    pub const fn of(self, whole: usize) -> usize {
        whole * self.0 / self.1
    }
}
