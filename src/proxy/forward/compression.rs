//! When the proxy asks a cluster for gzip on its own account, and so inflates the reply.
//!
//! It does where the caller asked and the proxy must read the reply, and where the caller did not ask
//! and the cluster is far. Otherwise the caller's `Accept-Encoding` and the cluster's bytes pass as they
//! are.

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, RANGE, VARY};
use http::{HeaderMap, HeaderValue, Response};

use crate::model::Verb;
use crate::net::upstream::{InflaterRoom, UpstreamBody};
use crate::proxy::access::{ApiRequest, WatchStart};
use crate::proxy::in_flight::InFlight;

const GZIP: &str = "gzip";

/// Sets the request's `Accept-Encoding`. If this returns room, the reply goes through [`inflate`].
pub fn negotiate(
    headers: &mut HeaderMap,
    open: &InFlight,
    is_tapped: bool,
) -> Option<InflaterRoom> {
    let must_read = is_tapped || open.api().verb == Verb::Watch;
    let is_far = open.cluster.first_choice.as_ref().is_some_and(|usual| usual.pool.link().is_far());
    if !must_read && !is_far {
        return None;
    }
    let has_asked = asks_for_gzip(headers);
    if must_read {
        headers.remove(ACCEPT_ENCODING);
    }
    let is_wanted = if has_asked { must_read } else { is_far };
    if !is_wanted || !may_be_compressed(open.api()) || headers.contains_key(RANGE) {
        return None;
    }
    let room = InflaterRoom::take(open.account()).ok()?;
    headers.try_insert(ACCEPT_ENCODING, HeaderValue::from_static(GZIP)).ok()?;
    Some(room)
}

/// Makes the reply into the one that the cluster would have given with no compression.
pub fn inflate(mut reply: Response<UpstreamBody>, room: InflaterRoom) -> Response<UpstreamBody> {
    let headers = reply.headers_mut();
    let is_gzip = |coding: &HeaderValue| coding.as_bytes().eq_ignore_ascii_case(GZIP.as_bytes());
    if !headers.get_all(CONTENT_ENCODING).iter().map(is_gzip).eq([true]) {
        return reply;
    }
    let varies = headers.get_all(VARY).iter().filter(|name| *name != "Accept-Encoding");
    let varies = Vec::from_iter(varies.map(|name| (VARY, name.clone())));
    for name in [CONTENT_ENCODING, CONTENT_LENGTH, VARY] {
        headers.remove(name);
    }
    headers.extend(varies);
    reply.map(|body| body.inflated(room))
}

/// The API server reads only the first such header, and knows no weights.
fn asks_for_gzip(headers: &HeaderMap) -> bool {
    let offers = headers.get(ACCEPT_ENCODING).and_then(|offers| offers.to_str().ok());
    offers.is_some_and(|offers| offers.split(',').any(|offer| offer.trim() == GZIP))
}

/// The API server compresses objects, lists and streaming lists. A subresource may be a workload's
/// stream, which compression could hold back.
fn may_be_compressed(api: &ApiRequest) -> bool {
    let is_for_objects =
        !api.is_non_resource() && !api.resource.contains('/') && api.upgrade.is_none();
    match api.verb {
        Verb::Watch => is_for_objects && api.watch_start == WatchStart::StreamingList,
        verb => is_for_objects && verb != Verb::Head && !api.is_stream(),
    }
}
