//! Which headers cross the proxy. Everything is stripped first and injected last, so that
//! `Connection` cannot name a header of ours.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::ClusterView;
use crate::model::{Failure, Refusal, names};
use crate::net::http2::huffman_length;
use crate::net::wire::{FIELD_OVERHEAD, has_only_usual_headers, values_of};
use crate::proxy::access::{BEARER_SUBPROTOCOL, Grant};

const OWN_PREFIX: &str = "fleetgate-";

/// What one pass over a reply's headers has found.
#[derive(Default)]
pub struct ReplySurvey {
    pub size: usize,
    pub may_hold_urls: bool,
    has_unwanted: bool,
}

/// Leaves the caller's headers that the cluster may have. The proxy's own are added as the request is
/// sent.
pub fn for_cluster(headers: &mut HeaderMap, grant: &Grant) -> Result<(), Refusal> {
    let request = grant.request();
    headers.remove(header::AUTHORIZATION);
    if values_of(headers, header::HOST).next().is_some() {
        headers.remove(header::HOST);
    }
    if !has_only_usual_headers(headers) {
        strip(headers, |name| {
            // Drop the headers that the API server would trust as a front proxy's statement of who is
            // calling.
            let prefixes = [OWN_PREFIX, Impersonation::PREFIX, "x-remote-", "x-forwarded-"];
            matches!(name, "expect" | "forwarded" | "x-real-ip")
                || prefixes.iter().any(|prefix| name.starts_with(prefix))
        });
        strip_bearer_subprotocol(headers);
    }
    if let Some(protocol) = &request.upgrade {
        announce_upgrade(headers, protocol.clone());
    }
    // Name the caller in the first `User-Agent`, since the API server reads no other.
    if let Some((_, own)) = headers.iter_mut().find(|(name, _)| *name == header::USER_AGENT) {
        *own = grant.caller().user_agent(own.as_bytes());
        return Ok(());
    }
    let added = headers.try_insert(header::USER_AGENT, grant.caller().user_agent(b""));
    added
        .map(drop)
        .map_err(|_| Failure::HeadersTooLarge.because("the request has too many headers"))
}

/// Leaves the cluster's headers that the caller may have, unless they are over `limit`. Some clients
/// close their whole connection over large ones, and it may carry requests to other clusters.
pub fn for_caller<B>(
    reply: &mut Response<B>,
    cluster: &ClusterView,
    limit: usize,
) -> Result<ReplySurvey, Refusal> {
    let switched = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
    // Drop the cluster's HTTP version and reason phrase, which belong to the other connection.
    *reply.version_mut() = http::Version::default();
    reply.extensions_mut().clear();
    let headers = reply.headers_mut();
    // `Alt-Svc` and the obsolete `Set-Cookie2` would apply to every cluster.
    let is_unwanted =
        |name: &str| name.starts_with(OWN_PREFIX) || matches!(name, "alt-svc" | "set-cookie2");

    let mut survey = ReplySurvey::default();
    for (name, value) in headers.iter_mut() {
        let name = name.as_str();
        survey.size += name.len() + value.len() + FIELD_OVERHEAD;
        match name {
            // An `Audit-Id` never repeats, so keep it out of HPACK's table, where it would only
            // evict useful entries.
            "audit-id" => value.set_sensitive(true),
            "location" | "set-cookie" => survey.may_hold_urls = true,
            _ => survey.has_unwanted |= is_hop_by_hop(name) || is_unwanted(name),
        }
    }
    // h2 Huffman-codes every value, which makes bytes outside ASCII almost four times as long.
    let coded = || headers.values().map(|value| huffman_length(value.as_bytes())).sum::<usize>();
    if survey.size > limit || (survey.size > limit / 4 && coded() > limit) {
        return Err(Failure::BadUpstream.because(format!(
            "cluster {}: the headers of its reply are over upstream.maxReplyHeaderSize",
            cluster.id
        )));
    }

    if survey.has_unwanted {
        let protocol = headers.get(header::UPGRADE).filter(|_| switched).cloned();
        strip(headers, is_unwanted);
        if let Some(protocol) = protocol {
            announce_upgrade(headers, protocol);
        }
    }
    headers.insert(names::CLUSTER_HEADER, cluster.header.clone());
    Ok(survey)
}

fn is_hop_by_hop(name: &str) -> bool {
    matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
        || name.starts_with("proxy-")
}

/// Removes the hop-by-hop headers, and those that `unwanted` picks.
fn strip(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let picked =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str()) || unwanted(name.as_str()));
    let mut names: Vec<HeaderName> = picked.cloned().collect();
    let options = headers.get_all(header::CONNECTION).iter().flat_map(list_items);
    names.extend(options.filter_map(|name| HeaderName::from_bytes(name).ok()));
    // With `Transfer-Encoding`, drop `Content-Length`, which did not frame the body and may be
    // wrong.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        names.push(header::CONTENT_LENGTH);
    }
    for name in names {
        headers.remove(name);
    }
}

/// Removes a token from the WebSocket subprotocols. Repeated headers stay apart, since that is how
/// clients offer versions.
fn strip_bearer_subprotocol(headers: &mut HeaderMap) {
    let header::Entry::Occupied(offers) = headers.entry(header::SEC_WEBSOCKET_PROTOCOL) else {
        return;
    };
    let offers: Vec<_> = offers.remove_entry_mult().1.collect();
    for value in offers {
        let kept =
            list_items(&value).filter(|offer| !offer.starts_with(BEARER_SUBPROTOCOL.as_bytes()));
        let kept = kept.collect::<Vec<_>>().join(&b", "[..]);
        if let Some(value) = HeaderValue::from_bytes(&kept).ok().filter(|value| !value.is_empty()) {
            headers.append(header::SEC_WEBSOCKET_PROTOCOL, value);
        }
    }
}

fn announce_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

fn list_items(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}
