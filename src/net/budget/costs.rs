//! What hyper, h2, rustls and zlib hold, which none of them reports.
//!
//! An upgrade can make any of these wrong with no error from the compiler. So `testing::costs` counts
//! the allocations of each case, and fails if they exceed what is charged.

/// A connection in a listener's lobby: its task, and its entry in tokio's table.
pub const IN_LOBBY: usize = 2560;
/// An idle connection from a caller: its TLS session, protocol state and buffers.
pub const CALLER_CONNECTION: usize = 64 << 10;
/// An open HTTP/2 stream and its task, which is all that the listener holds for an idle watch.
pub const OPEN_STREAM: usize = 1280;
/// The cost of each stream at a connection's peak number of streams, since h2's tables never
/// shrink.
pub const PEAK_STREAM: usize = 1792;
/// A frame in h2's queue, beyond its bytes, when that queue has just doubled.
pub const QUEUED_FRAME: usize = 576;
/// A header in a map, beyond its text, when that map has just doubled.
pub const HEADER_FIELD: usize = 256;
/// A list of headers, for each byte of its size by HTTP/2's count.
pub const PER_HEADER_LIST_BYTE: usize = 4;
/// An unfinished header block, for each of its bytes, since one byte can stand for a whole field.
pub const PER_HEADER_BLOCK_BYTE: usize = 128;
/// hyper's read buffer, for each byte of the largest head so far. The buffer doubles until a head
/// fits, and keeps that size.
pub const PER_HTTP1_HEAD_BYTE: usize = 2;
/// What rustls buffers for an HTTP/1.1 caller that takes nothing.
pub const BLOCKED_TLS: usize = 80 << 10;

/// An idle connection to a cluster.
pub const CLUSTER_CONNECTION: usize = 32 << 10;
/// A busy HTTP/1.1 connection to a cluster: the buffers of hyper, the socket and TLS.
pub const BUSY_HTTP1_CONNECTION: usize = 240 << 10;

/// zlib's state for one gzip member, with its history of 32 KiB.
pub const INFLATER: usize = 48 << 10;

/// An idle tunnel: its TLS session, protocol state and buffers.
pub const TUNNEL: usize = 31 << 10;
/// A connection that another replica has through this one: its two streams, and the buffers that
/// copy between them.
pub const HOP_CONNECTION: usize = 40 << 10;
