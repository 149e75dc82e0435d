//! The size of a request's or a reply's headers.

use http::HeaderMap;

/// What HTTP/2 counts for each header beyond its name and value.
const FIELD_OVERHEAD: usize = 32;

pub fn headers_size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD).sum()
}

/// The most fields that headers of this size can have, within what a `HeaderMap` can hold.
pub fn most_fields(size: usize) -> usize {
    (size / FIELD_OVERHEAD).clamp(100, 16 << 10)
}
