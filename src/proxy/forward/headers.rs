//! Which headers cross the proxy. Everything is stripped first and injected last, so that
//! `Connection` cannot name a header of ours.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::Cluster;
use crate::model::{ClusterId, Failure, Refusal, Verb, names};
use crate::net::upstream::huffman_length;
use crate::net::wire::headers_size;
use crate::proxy::access::{BEARER_SUBPROTOCOL, Grant};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const OWN_PREFIX: &str = "fleetgate-";

/// The headers for the cluster, except the credential, which depends on the attempt.
pub fn for_cluster(
    mut headers: HeaderMap,
    grant: &Grant,
    acts_as: Option<&Impersonation>,
    forwarded_for: Option<HeaderValue>,
) -> Result<HeaderMap, Refusal> {
    let request = grant.request();
    headers.remove(header::AUTHORIZATION);
    strip(&mut headers, |name| {
        // Drop the headers that the API server would trust as a front proxy's statement of who is
        // calling.
        let prefixes = [OWN_PREFIX, Impersonation::PREFIX, "x-remote-", "x-forwarded-"];
        matches!(name, "host" | "expect" | "forwarded" | "x-real-ip")
            || prefixes.iter().any(|prefix| name.starts_with(prefix))
    });
    strip_bearer_subprotocol(&mut headers);
    // Ask for no compression, since a compressed watch cannot be ended between two events.
    if request.verb == Verb::Watch {
        headers.remove(header::ACCEPT_ENCODING);
    }

    let inject = |headers: &mut HeaderMap| {
        if let Some(protocol) = &request.upgrade {
            announce_upgrade(headers, protocol.clone());
        }
        // The API server reads only the first of several.
        match headers.get_mut(header::USER_AGENT) {
            Some(own) => *own = grant.caller().user_agent(own.as_bytes()),
            None => drop(headers.try_insert(header::USER_AGENT, grant.caller().user_agent(b""))?),
        }
        if let Some(address) = forwarded_for {
            headers.try_insert(FORWARDED_FOR, address)?;
        }
        acts_as.map_or(Ok(()), |impersonation| impersonation.add_to(headers))
    };
    inject(&mut headers)
        .map_err(|_| Failure::HeadersTooLarge.because("the request has too many headers"))?;
    Ok(headers)
}

/// The size of a reply's headers, unless they are over `limit`. Some clients close their whole
/// connection over large ones, and it may carry requests to other clusters.
pub fn check_reply_size(
    headers: &HeaderMap,
    limit: usize,
    id: &ClusterId,
) -> Result<usize, Refusal> {
    let size = headers_size(headers);
    // h2 Huffman-codes every value, which makes bytes outside ASCII almost four times as long.
    let coded = || headers.values().map(|value| huffman_length(value.as_bytes())).sum::<usize>();
    if size > limit || (size > limit / 4 && coded() > limit) {
        return Err(Failure::BadUpstream.because(format!(
            "cluster {id}: the headers of its reply are over upstream.maxReplyHeaderSize"
        )));
    }
    Ok(size)
}

pub fn for_caller<B>(reply: &mut Response<B>, cluster: &Cluster) {
    let switched = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
    // Drop the cluster's HTTP version and reason phrase, which belong to the other connection.
    *reply.version_mut() = http::Version::default();
    reply.extensions_mut().clear();
    let headers = reply.headers_mut();
    let protocol = if switched { headers.get(header::UPGRADE).cloned() } else { None };
    // Drop `Alt-Svc` and the obsolete `Set-Cookie2` too, which would apply to every cluster.
    strip(headers, |name| {
        name.starts_with(OWN_PREFIX) || matches!(name, "alt-svc" | "set-cookie2")
    });
    if let Some(protocol) = protocol {
        announce_upgrade(headers, protocol);
    }
    // Mark `Audit-Id` as sensitive. It never repeats, and would only evict useful entries from
    // HPACK's table.
    if let Some(id) = headers.get_mut(names::AUDIT_ID) {
        id.set_sensitive(true);
    }
    headers.insert(names::CLUSTER_HEADER, cluster.header.clone());
}

/// Removes the hop-by-hop headers, and those that `unwanted` picks.
fn strip(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let is_hop_by_hop = |name: &str| {
        matches!(
            name,
            "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade"
        ) || name.starts_with("proxy-")
    };
    let picked =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str()) || unwanted(name.as_str()));
    let mut names: Vec<HeaderName> = picked.cloned().collect();
    if names.is_empty() {
        return;
    }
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
