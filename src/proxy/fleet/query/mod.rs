//! One read across many clusters. Each selected cluster ends up as results or as an error.

mod page;
mod page_budget;
mod read;
mod time_budget;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Requester;
use super::output::ReplyWriter;
use super::selection::parameter;
use super::{FleetApi, Selection};
use crate::cluster::credential::Impersonation;
use crate::cluster::registry::Cluster;
use crate::config::Timeout;
use crate::model::{Failure, Refusal, Verb};
use crate::net::budget::{Account, Charge};
use crate::net::wire::Broken;
use crate::proxy::access::ApiRequest;
use page_budget::{PageBudget, PagePermit};
use time_budget::TimeBudget;

/// kubectl's page size.
const DEFAULT_LIMIT: &str = "500";
/// The parameter that gives each cluster less time than `timeouts.query`.
const TIMEOUT: &str = "clusterTimeout";

/// The request that a query makes of each cluster.
pub struct QuerySpec {
    path: String,
    parameters: Vec<(String, String)>,
    headers: HeaderMap,
    is_list: bool,
    time: TimeBudget,
}

struct Query {
    fleet: &'static FleetApi,
    requester: Requester,
    account: Arc<Account>,
    spec: QuerySpec,
    page_budget: PageBudget,
    lines: mpsc::Sender<OutputLine>,
}

struct OutputLine {
    bytes: Vec<u8>,
    _permit: PagePermit,
    charge: Charge,
}

impl AsRef<[u8]> for OutputLine {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl QuerySpec {
    pub fn new(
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
            Selection::OF_QUERY.contains(&name) || matches!(name, Selection::ID | TIMEOUT)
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
            is_list: false,
            time,
        };
        this.headers.insert(ACCEPT, only_json(headers));
        let (_, api) = this.page(None)?;
        let has = |wanted: &str| this.parameters.iter().any(|(name, _)| name == wanted);
        if api.is_stream() {
            return Err(Failure::BadRequest.because(
                "a fleet query is one read; ask each cluster for a watch, a followed log or a session",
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
    fn page(&self, token: Option<&str>) -> Result<(PathAndQuery, ApiRequest), Refusal> {
        // Drop `resourceVersion` on later pages. The token holds the version, and the API server
        // refuses both together.
        let is_kept = |name: &str| token.is_none() || !name.starts_with("resourceVersion");
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.parameters.iter().filter(|(name, _)| is_kept(name)));
        let query = query.extend_pairs(token.map(|token| ("continue", token))).finish();
        let api = ApiRequest::parse(&Method::GET, &self.path, &query, &self.headers)?;
        let mark = if query.is_empty() { "" } else { "?" };
        let target = format!("{}{mark}{query}", self.path).try_into();
        Ok((target.map_err(|_| Failure::HeadersTooLarge.because("the query is too long"))?, api))
    }
}

/// Reads every cluster, and writes their lines and the summary. Dropping this cancels every read.
pub async fn run(
    fleet: &'static FleetApi,
    requester: Requester,
    spec: QuerySpec,
    clusters: Vec<Arc<Cluster>>,
    output: ReplyWriter,
) -> Result<(), Broken> {
    let (lines, mut ready) = mpsc::channel(1);
    let concurrency = fleet.limits.max_query_concurrency.get() as usize;
    let page_budget = PageBudget::new(fleet.limits.max_query_page_size.get());
    let account = fleet.pipeline.budget.caller(requester.caller.user_key());
    let query = Arc::new(Query { fleet, requester, account, spec, page_budget, lines });
    // Each cluster is read in its own task, so that a slow caller does not make a cluster late.
    let mut waiting = clusters.into_iter();
    let mut reads = JoinSet::new();
    let mut succeeded = 0;
    let mut failed = 0;
    loop {
        for cluster in waiting.by_ref().take(concurrency - reads.len()) {
            reads.spawn(query.clone().read(cluster));
        }
        tokio::select! {
            biased;
            Some(line) = ready.recv() => output.send(Bytes::from_owner(line)).await?,
            read = reads.join_next() => match read {
                Some(Ok(true)) => succeeded += 1,
                Some(Ok(false)) => failed += 1,
                Some(Err(_)) => return Err(Broken),
                None => break,
            },
        }
    }
    let summary = json!({"summary": {"succeeded": succeeded, "failed": failed}});
    output.finish(&format!("{summary}\n")).await
}

/// An `Accept` header with the caller's JSON types, such as a Table, and plain JSON. No other type
/// fits in a line.
fn only_json(headers: &HeaderMap) -> HeaderValue {
    const JSON: &str = "application/json";
    let offers = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    let offers = offers.flat_map(|value| value.split(',')).map(str::trim);
    let kept = offers.filter(|offer| offer.starts_with("application/json;")).chain([JSON, "*/*"]);
    Vec::from_iter(kept).join(",").try_into().unwrap_or(HeaderValue::from_static(JSON))
}
