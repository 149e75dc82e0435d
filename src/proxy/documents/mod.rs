//! The document cache: which requests it takes, and what it keeps.
//!
//! A document has no lifetime. It is served only when the cluster has just answered this caller's
//! own request with 304, so it is never stale, and the cluster authorizes and audits each call.
//! `forward::cached` makes those requests.

mod body;
mod document;
mod request;
mod store;

pub use body::DocumentBody;
pub use document::Document;
pub use request::DocumentRequest;
pub use store::{DocumentStore, DownloadClaim, StoredDocument};
