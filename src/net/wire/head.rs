//! The size and the kind of a request's or a reply's headers.

use http::header::{
    ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, USER_AGENT,
};
use http::{HeaderMap, HeaderName, HeaderValue};

/// What HTTP/2 counts for each header beyond its name and value.
pub const FIELD_OVERHEAD: usize = 32;

pub fn headers_size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD).sum()
}

/// A request has so few headers that looking at each is quicker than hashing a name.
#[inline]
pub fn values_of(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &HeaderValue> {
    headers.iter().filter(move |(its, _)| **its == name).map(|(_, value)| value)
}

/// The most fields that headers of this size can have, within what a `HeaderMap` can hold.
pub fn most_fields(size: usize) -> usize {
    (size / FIELD_OVERHEAD).clamp(100, 16 << 10)
}

/// Whether a request has only the headers that a client sends with every call, as most do. Telling
/// that is much quicker than looking for each rare header.
pub fn has_only_usual_headers(headers: &HeaderMap) -> bool {
    headers.keys().all(|name| {
        matches!(
            *name,
            AUTHORIZATION
                | ACCEPT
                | ACCEPT_ENCODING
                | USER_AGENT
                | HOST
                | CONTENT_TYPE
                | CONTENT_LENGTH
        )
    })
}
