//! The headers that hold a URL, which the caller and the cluster each know in another form.
//!
//! A redirect is never followed. A caller who follows one takes its token along, so only those that
//! stay inside the cluster's prefix are relayed.

mod cookies;
mod resolve;

use http::header::{
    CONTENT_LOCATION, Entry, HOST, LINK, LOCATION, ORIGIN, REFERER, REFRESH, SET_COOKIE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};

use crate::model::{ClusterId, Failure, Refusal};
use crate::net::upstream::Server;
use resolve::inside_cluster;

const SERVICE_WORKER_ALLOWED: HeaderName = HeaderName::from_static("service-worker-allowed");

/// One request's URL, at the proxy and at the cluster.
pub struct Urls<'a> {
    pub id: &'a ClusterId,
    /// Whether the cluster was named by its host, and so has no prefix.
    pub by_host: bool,
    pub server: &'a Server,
    /// The request's path, without any prefix.
    pub path: &'a str,
}

impl Urls<'_> {
    /// Tells a web application which of its own pages a request comes from. It compares that with
    /// its `Host`, which is the cluster's.
    pub fn rewrite_request<B>(&self, request: &mut Request<B>) {
        let host = request.uri().authority().map(|authority| authority.as_str());
        let host = host.or_else(|| request.headers().get(HOST)?.to_str().ok()).unwrap_or_default();
        let own = format!("https://{}", host.trim_end_matches(":443"));
        rewrite_each(request.headers_mut(), ORIGIN, |origin| {
            Some(match origin.eq_ignore_ascii_case(&own) {
                true => format!("https://{}", self.server.authority),
                false => origin.into(),
            })
        });
        // Drop a `Referer` that names a page of another cluster.
        rewrite_each(request.headers_mut(), REFERER, |page| {
            let Some(path) = page.strip_prefix(&own).filter(|path| path.starts_with('/')) else {
                return Some(page.into());
            };
            let path = path.strip_prefix(&self.prefix()).filter(|path| path.starts_with('/'))?;
            Some(format!("{}{path}", self.server))
        });
    }

    /// `is_from_workload` says that the reply comes from behind a `proxy` subresource.
    pub fn rewrite_reply<B>(
        &self,
        reply: &mut Response<B>,
        is_from_workload: bool,
    ) -> Result<(), Refusal> {
        let is_redirect = reply.status().is_redirection();
        let headers = reply.headers_mut();
        // Only a redirect is followed blindly, so another reply may name another site.
        let had_location = rewrite_each(headers, LOCATION, |url| {
            let is_elsewhere = url.starts_with("https://") || url.starts_with("http://");
            self.at_proxy(url).or_else(|| (is_elsewhere && !is_redirect).then(|| url.into()))
        });
        if had_location && is_redirect && !headers.contains_key(LOCATION) {
            return Err(Failure::BadUpstream.because(format!(
                "cluster {} redirected the request to somewhere outside itself, which is not relayed",
                self.id
            )));
        }
        rewrite_each(headers, SET_COOKIE, |cookie| Some(cookies::confine(cookie, self)));
        if is_from_workload {
            self.rewrite_links(headers);
        }
        Ok(())
    }

    fn rewrite_links(&self, headers: &mut HeaderMap) {
        let link = |url: &str| self.at_proxy(url).unwrap_or_else(|| url.into());
        rewrite_each(headers, CONTENT_LOCATION, |url| Some(link(url)));
        // A worker with a wider scope would see the requests for other clusters.
        rewrite_each(headers, SERVICE_WORKER_ALLOWED, |scope| self.at_proxy(scope));
        rewrite_each(headers, REFRESH, |refresh| {
            Some(match refresh.split_once('=') {
                Some((delay, url)) => {
                    format!("{delay}={}", link(url.trim_matches([' ', '\'', '"'])))
                }
                None => refresh.into(),
            })
        });
        rewrite_each(headers, LINK, |links| {
            let one = |text: &str| match text.split_once('>') {
                Some((url, parameters)) => format!("{}>{parameters}", link(url)),
                None => text.into(),
            };
            Some(Vec::from_iter(links.split('<').map(one)).join("<"))
        });
    }

    /// Where a URL of the cluster's is at the proxy, or `None` if it leads out of the cluster.
    fn at_proxy(&self, url: &str) -> Option<String> {
        let target = inside_cluster(url, self.server, self.path)?;
        // With no prefix before it, a path that starts with two slashes would name another host.
        let is_another_host = target.starts_with("//") || target.contains(['\\', '\t']);
        (!(self.by_host && is_another_host)).then(|| self.prefix() + &target)
    }

    fn prefix(&self) -> String {
        if self.by_host { String::new() } else { format!("/clusters/{}", self.id) }
    }
}

/// Replaces each value of a header, and drops one that is not text or that `rewrite` refuses.
/// Returns whether there was any.
fn rewrite_each(
    headers: &mut HeaderMap,
    name: HeaderName,
    rewrite: impl Fn(&str) -> Option<String>,
) -> bool {
    if !headers.contains_key(&name) {
        return false;
    }
    if let Entry::Occupied(entry) = headers.entry(name) {
        let (name, values) = entry.remove_entry_mult();
        let one = |old: HeaderValue| rewrite(str::from_utf8(old.as_bytes()).ok()?)?.try_into().ok();
        for value in Vec::from_iter(values.filter_map(one)) {
            headers.append(&name, value);
        }
    }
    true
}
