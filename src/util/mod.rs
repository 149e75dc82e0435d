//! Small helpers that know nothing of clusters or requests.

pub mod backoff;
pub mod digest;
pub mod json;
pub mod per_thread;
pub mod protobuf;
pub mod race;
pub mod text;
