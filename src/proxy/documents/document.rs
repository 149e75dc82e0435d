//! One stored reply.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::header::{
    ACCEPT_RANGES, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG,
    LAST_MODIFIED, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use crate::net::upstream::Pool;

/// The headers that describe the body, most of which a 304 lacks. Any other header, such as
/// `Audit-Id`, is taken from the 304.
const KEPT: [HeaderName; 6] =
    [ETAG, CONTENT_TYPE, CONTENT_ENCODING, VARY, LAST_MODIFIED, ACCEPT_RANGES];

pub struct Document {
    pub body: Bytes,
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The ETag as the API server gave it.
    pub validator: HeaderValue,
    /// An ETag is only a claim, so it counts only when the same endpoint confirms it.
    origin: Weak<Pool>,
}

impl Document {
    /// A document with no body yet, or `None` if the reply may not be stored.
    pub fn of<B>(reply: &Response<B>, origin: &Arc<Pool>) -> Option<Self> {
        let headers = reply.headers();
        let mut directives = headers.get_all(CACHE_CONTROL).iter().flat_map(HeaderValue::to_str);
        if reply.status() != StatusCode::OK || directives.any(|value| value.contains("no-store")) {
            return None;
        }
        // Copy each value, since it may be a slice that keeps a whole buffer alive.
        let copy = |(name, value): (&HeaderName, &HeaderValue)| {
            Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?))
        };
        let kept = headers.iter().filter(|(name, _)| KEPT.contains(name));
        Some(Self {
            body: Bytes::new(),
            headers: kept.filter_map(copy).collect(),
            validator: HeaderValue::from_bytes(strong(headers.get(ETAG)?)).ok()?,
            origin: Arc::downgrade(origin),
        })
    }

    pub fn has_etag(&self, etag: &HeaderValue) -> bool {
        strong(etag) == self.validator.as_bytes()
    }

    /// Whether this 304, from this endpoint, is about this document.
    pub fn is_confirmed_by(&self, reply: &HeaderMap, pool: &Arc<Pool>) -> bool {
        self.origin.as_ptr() == Arc::as_ptr(pool)
            && reply.get(ETAG).is_none_or(|etag| self.has_etag(etag))
    }

    /// Turns the headers of a 304 into those of a 200.
    pub fn describe(&self, headers: &mut HeaderMap) {
        KEPT.iter().for_each(|name| drop(headers.remove(name)));
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        headers.insert(CONTENT_LENGTH, self.body.len().into());
    }

    pub(super) fn headers_size(&self) -> usize {
        let field = size_of::<(HeaderName, HeaderValue)>();
        self.validator.len()
            + self.headers.iter().map(|(_, value)| field + value.len()).sum::<usize>()
    }
}

/// A balancer that compresses marks an ETag as weak, and discovery matches only the exact original.
fn strong(etag: &HeaderValue) -> &[u8] {
    etag.as_bytes().strip_prefix(b"W/").unwrap_or(etag.as_bytes())
}
