//! The requests that a query makes of each cluster.

use std::time::Duration;

use http::header::ACCEPT;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request};

use super::time_budget::TimeBudget;
use crate::cluster::credential::Impersonation;
use crate::config::Timeout;
use crate::model::{Failure, Refusal, Verb};
use crate::net::wire::Incoming;
use crate::proxy::access::ApiRequest;
use crate::proxy::fleet::selection::{Selection, parameter};

/// kubectl's page size.
const DEFAULT_LIMIT: &str = "500";
/// The parameter that gives each cluster less time than `timeouts.query`.
const TIMEOUT: &str = "clusterTimeout";
/// The parameters of a watch that apply to the fleet's, and not to each cluster's.
const OF_WATCH: [&str; 6] = [
    "watch",
    "timeoutSeconds",
    "allowWatchBookmarks",
    "sendInitialEvents",
    "resourceVersion",
    "resourceVersionMatch",
];

pub struct QuerySpec {
    path: String,
    parameters: Vec<(String, String)>,
    headers: HeaderMap,
    /// The `Accept` header of a watch, which asks for single objects where a list asks for lists.
    accept_of_watch: Option<HeaderValue>,
    pub is_list: bool,
    pub time: TimeBudget,
}

pub struct ClusterRequest {
    pub request: Request<Incoming>,
    pub api: ApiRequest,
}

impl QuerySpec {
    pub fn new(
        target: &PathAndQuery,
        headers: &HeaderMap,
        longest: Duration,
    ) -> Result<Self, Refusal> {
        Self::without(&[], target, headers, longest)
    }

    pub fn of_watch(
        target: &PathAndQuery,
        headers: &HeaderMap,
        longest: Duration,
    ) -> Result<Self, Refusal> {
        let mut this = Self::without(&OF_WATCH, target, headers, longest)?;
        if !this.is_list {
            return Err(Failure::BadRequest.because(
                "a fleet watch follows a collection; for one object, add \
                 fieldSelector=metadata.name=NAME to its collection's path",
            ));
        }
        let singles = only_json(headers).replace("ObjectMetadataList", "ObjectMetadata");
        let lists = singles.replace("ObjectMetadata", "ObjectMetadataList");
        this.headers.insert(ACCEPT, accepting(lists));
        this.accept_of_watch = Some(accepting(singles));
        Ok(this)
    }

    fn without(
        dropped: &[&str],
        target: &PathAndQuery,
        headers: &HeaderMap,
        longest: Duration,
    ) -> Result<Self, Refusal> {
        let query = target.query().unwrap_or_default();
        let time = match parameter(query, TIMEOUT, |text| Timeout::try_from(text.to_owned()))? {
            Some(asked) if asked.get() < longest => {
                TimeBudget { left: asked.get(), name: "the time that was asked for" }
            }
            _ => TimeBudget { left: longest, name: "timeouts.query" },
        };
        let is_own = |name: &str| {
            Selection::OF_QUERY.contains(&name)
                || dropped.contains(&name)
                || matches!(name, Selection::ID | TIMEOUT)
        };
        let pairs = form_urlencoded::parse(query.as_bytes());
        let is_passed = |name: &str| {
            matches!(name, "user-agent" | "traceparent") || name.starts_with(Impersonation::PREFIX)
        };
        let passed = headers.iter().filter(|(name, _)| is_passed(name.as_str()));
        let mut this = Self {
            path: target.path().into(),
            parameters: pairs.into_owned().filter(|(name, _)| !is_own(name)).collect(),
            headers: passed.map(|(name, value)| (name.clone(), value.clone())).collect(),
            accept_of_watch: None,
            is_list: false,
            time,
        };
        this.headers.insert(ACCEPT, accepting(only_json(headers)));
        let api = this.page(None)?.api;
        let has = |wanted: &str| this.parameters.iter().any(|(name, _)| name == wanted);
        if api.is_stream() {
            return Err(Failure::BadRequest.because(
                "a fleet query is one read, or a watch with watch=true; ask each cluster for a followed log \
                 or a session",
            ));
        }
        if has("continue") {
            return Err(Failure::BadRequest.because("a fleet query follows continue by itself"));
        }
        this.is_list = api.verb == Verb::List;
        if this.is_list && !has("limit") {
            this.parameters.push(("limit".into(), DEFAULT_LIMIT.into()));
        }
        Ok(this)
    }

    /// The request for the first page, or for the one after `token`.
    pub fn page(&self, token: Option<&str>) -> Result<ClusterRequest, Refusal> {
        // Drop `resourceVersion` on later pages. The token holds the version, and the API server
        // refuses both together.
        let is_kept = |name: &str| token.is_none() || !name.starts_with("resourceVersion");
        self.request(is_kept, token.map(|token| ("continue", token)).as_slice())
    }

    /// The request for the changes after `version`.
    pub fn watch(&self, version: &str) -> Result<ClusterRequest, Refusal> {
        // Bookmarks keep the version of a quiet cluster new enough to resume from.
        let added =
            [("watch", "true"), ("allowWatchBookmarks", "true"), ("resourceVersion", version)];
        let mut watch = self.request(|name| name != "limit", &added)?;
        if let Some(accept) = &self.accept_of_watch {
            watch.request.headers_mut().insert(ACCEPT, accept.clone());
        }
        Ok(watch)
    }

    fn request(
        &self,
        is_kept: impl Fn(&str) -> bool,
        added: &[(&str, &str)],
    ) -> Result<ClusterRequest, Refusal> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.parameters.iter().filter(|(name, _)| is_kept(name)));
        let query = query.extend_pairs(added).finish();
        let api = ApiRequest::parse(&Method::GET, &self.path, &query, &self.headers)?;
        let mark = if query.is_empty() { "" } else { "?" };
        let target = PathAndQuery::try_from(format!("{}{mark}{query}", self.path));
        let mut request = Request::new(Incoming::Empty);
        *request.uri_mut() =
            target.map_err(|_| Failure::HeadersTooLarge.because("the query is too long"))?.into();
        *request.headers_mut() = self.headers.clone();
        Ok(ClusterRequest { request, api })
    }
}

/// An `Accept` header with the caller's JSON types, such as a Table, and plain JSON. No other type
/// fits in a line.
fn only_json(headers: &HeaderMap) -> String {
    let offers = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    let offers = offers.flat_map(|value| value.split(',')).map(str::trim);
    let kept = offers.filter(|offer| offer.starts_with("application/json;"));
    Vec::from_iter(kept.chain(["application/json", "*/*"])).join(",")
}

fn accepting(types: String) -> HeaderValue {
    types.try_into().unwrap_or(HeaderValue::from_static("application/json"))
}
