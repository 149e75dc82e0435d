//! The part of a request's URL that its cluster gets.

use http::Uri;
use http::uri::PathAndQuery;

/// A path and a query, byte for byte as they were sent.
#[derive(Clone, Copy)]
pub struct ApiTarget<'a> {
    /// The path, and then any question mark and query.
    pub whole: &'a str,
    pub path: &'a str,
    pub query: &'a str,
}

impl<'a> ApiTarget<'a> {
    /// What follows the first `prefix` bytes of the path.
    pub fn after(uri: &'a Uri, prefix: usize) -> Self {
        let rest = |text: &'a str| text.get(prefix..).unwrap_or_default();
        let whole = uri.path_and_query().map_or("", PathAndQuery::as_str);
        Self { whole: rest(whole), path: rest(uri.path()), query: uri.query().unwrap_or_default() }
    }
}
