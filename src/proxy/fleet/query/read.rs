//! One cluster's part of a query. Each page takes the path of a direct request.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::page::{self, Problem};
use super::page_budget::PagePermit;
use super::{Line, Query};
use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal};
use crate::net::budget::Need;
use crate::net::wire::{Incoming, headers_size};
use crate::proxy::audit::Entry;
use crate::proxy::forward::{Authorized, Relay};

/// What one read takes until it has its reply.
const READ_COST: usize = 8 << 10;

/// What is left of a cluster's time. Only waiting for the cluster uses it up.
struct TimeBudget(Duration);

impl Query {
    /// Whether the cluster gave all of its pages.
    pub(super) async fn read(self: Arc<Self>, cluster: Arc<Cluster>) -> bool {
        let Err(problem) = self.read_pages(&cluster).await else {
            return true;
        };
        let line = format!("{}\n", json!({"cluster": cluster.id.as_str(), "error": problem}));
        let _ = self
            .lines
            .send(Line {
                bytes: line.into(),
                _permit: PagePermit::default(),
                charge: self.account.empty_charge(),
            })
            .await;
        false
    }

    async fn read_pages(&self, cluster: &Arc<Cluster>) -> Result<(), Problem> {
        let (mut time, mut token) = (TimeBudget(self.fleet.timeouts.query.get()), None);
        loop {
            let (head, body) = self.ask(cluster, token.as_deref(), &mut time).await?.into_parts();
            let mut line = self.collect(cluster, body, &mut time).await?;
            let start = page::prefix(&cluster.id).len();
            if !head.status.is_success() {
                return Err(Problem::answered(head.status, &line.bytes[start..]));
            }
            let is_large = line.bytes.len() > page::SMALL;
            let finish = move || {
                page::finish(&mut line.bytes, start, &head.headers, &mut line.charge)
                    .map(|next| (line, next))
            };
            let (line, next) = match is_large {
                true => tokio::task::spawn_blocking(finish).await.map_err(|_| cut_off())??,
                false => finish()?,
            };
            self.lines.send(line).await.map_err(|_| cut_off())?;
            token = next.filter(|_| self.spec.is_list);
            if token.is_none() {
                return Ok(());
            }
        }
    }

    async fn ask(
        &self,
        cluster: &Arc<Cluster>,
        token: Option<&str>,
        time: &mut TimeBudget,
    ) -> Result<Response<Relay>, Refusal> {
        let (fleet, requester) = (&self.fleet, &self.requester);
        let (target, api) = self.spec.page(token)?;
        let verb = api.verb;
        let target_size = target.as_str().len() + headers_size(&self.spec.headers);
        let mut audit = fleet.audit.as_ref().map(|log| log.begin(requester.peer.address.ip()));
        note(&mut audit, |entry| {
            entry.set_caller(&requester.caller);
            entry.set_cluster(&cluster.id);
            entry.set_request(&api);
        });
        let outcome = async {
            let caller = fleet.access.reauthenticate(&requester.caller).await?;
            let grant = fleet.access.authorize(caller, cluster.id.clone(), api).await?;
            let mut request = Request::new(Incoming::Empty);
            *request.headers_mut() = self.spec.headers.clone();
            let forwarded_for = requester.peer.forwarded_for.clone();
            let authorized = Authorized {
                grant,
                cluster: cluster.clone(),
                request,
                target,
                by_host: false,
                forwarded_for,
                charge: self.account.charge(READ_COST + 2 * target_size, Need::NewWork)?,
            };
            let outcome =
                time.wait(fleet.forwarder.forward(authorized, &mut audit)).await.flatten();
            let code =
                outcome.as_ref().map_or_else(|refusal| refusal.failure.code(), Response::status);
            cluster.counters.count_request(verb, code);
            outcome
        };
        outcome.await.inspect_err(|refusal| {
            fleet.metrics.count_error(refusal.failure);
            note(&mut audit, |entry| entry.set_failure(refusal.failure));
        })
    }

    async fn collect(
        &self,
        cluster: &Cluster,
        mut body: Relay,
        time: &mut TimeBudget,
    ) -> Result<Line, Refusal> {
        let (mut bytes, mut permit) =
            (page::prefix(&cluster.id).into_bytes(), PagePermit::default());
        let mut charge = body.account().unwrap_or(&self.account).empty_charge();
        let limit = self.fleet.limits.max_query_page_size.get();
        while let Some(chunk) = time.wait(poll_fn(|cx| body.poll_chunk(cx))).await? {
            let chunk = chunk.map_err(|_| cut_off())?;
            if bytes.len() + chunk.len() > limit {
                return Err(Failure::BodyTooLarge.because(format!(
                    "a page is over limits.maxQueryPageSize of {limit} bytes; ask with a smaller limit"
                )));
            }
            self.page_budget.grow(&mut permit, bytes.len() + chunk.len()).await;
            charge.resize(bytes.len() + chunk.len(), Need::OpenRequest)?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(Line { bytes, _permit: permit, charge })
    }
}

impl TimeBudget {
    async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let (began, late) =
            (Instant::now(), "the cluster did not answer in full within timeouts.query");
        // Or a cluster that is always ready with another page would never be late.
        let outcome = if self.0.is_zero() { None } else { timeout(self.0, work).await.ok() };
        self.0 = self.0.saturating_sub(began.elapsed());
        outcome.ok_or_else(|| Failure::Unreachable.because(late))
    }
}

fn note(audit: &mut Option<Box<Entry>>, fill: impl FnOnce(&mut Entry)) {
    audit.as_deref_mut().map(fill);
}

fn cut_off() -> Refusal {
    Failure::Unreachable.because("the cluster's answer was cut off")
}
