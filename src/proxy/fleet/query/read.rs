//! One cluster's part of a query. Each page goes through the pipeline, as a direct request does.

use std::future::poll_fn;
use std::sync::Arc;

use http::{Request, Response};
use serde_json::json;

use super::page::{self, PageError};
use super::page_budget::PagePermit;
use super::time_budget::TimeBudget;
use super::{OutputLine, Query};
use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal};
use crate::net::budget::Need;
use crate::net::wire::{Incoming, headers_size};
use crate::proxy::forward::Relay;

/// The memory of one read until it has its reply.
const READ_COST: usize = 8 << 10;

impl Query {
    /// Reads one cluster. Returns whether it gave all of its pages.
    pub(super) async fn read(self: Arc<Self>, cluster: Arc<Cluster>) -> bool {
        let Err(problem) = self.read_pages(&cluster).await else {
            return true;
        };
        let line = format!("{}\n", json!({"cluster": cluster.id.as_str(), "error": problem}));
        let charge = self.account.empty_charge();
        let line = OutputLine { bytes: line.into(), _permit: PagePermit::default(), charge };
        let _ = self.lines.send(line).await;
        false
    }

    async fn read_pages(&self, cluster: &Arc<Cluster>) -> Result<(), PageError> {
        let mut time = self.spec.time.clone();
        let mut token = None;
        loop {
            let (head, body) = self.ask(cluster, token.as_deref(), &mut time).await?.into_parts();
            let mut line = self.collect(cluster, body, &mut time).await?;
            let start = page::prefix(&cluster.id).len();
            if !head.status.is_success() {
                return Err(PageError::answered(head.status, &line.bytes[start..]));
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
        let pipeline = self.fleet.pipeline;
        let (target, api) = self.spec.page(token)?;
        let size = target.as_str().len() + headers_size(&self.spec.headers);
        let mut request = Request::new(Incoming::Empty);
        *request.uri_mut() = target.into();
        *request.headers_mut() = self.spec.headers.clone();
        let mut exchange = Box::new(pipeline.begin(&self.requester.peer, request.headers()));
        exchange.set_caller(&self.requester.caller);
        let target = exchange.target(request.uri());
        exchange.note(|entry| {
            entry.set_cluster(&cluster.id);
            entry.set_request(&api, target);
        });
        let outcome = async {
            // Authenticate again for each page, since a query may outlast its token.
            let caller = pipeline.access.reauthenticate(&self.requester.caller).await?;
            exchange.charge.move_to(&self.account, READ_COST + 2 * size)?;
            let open = pipeline.admit(&mut exchange, &request, caller, &cluster.id, api).await?;
            time.wait(pipeline.send(&mut exchange, &mut request, &open)).await?
        };
        match outcome.await {
            Ok(reply) => Ok(reply.map(|source| Relay::new(source, exchange))),
            Err(refusal) => {
                pipeline.record_refusal(&mut exchange, &refusal, refusal.failure.code());
                Err(refusal)
            }
        }
    }

    async fn collect(
        &self,
        cluster: &Cluster,
        mut body: Relay,
        time: &mut TimeBudget,
    ) -> Result<OutputLine, Refusal> {
        let mut bytes = page::prefix(&cluster.id).into_bytes();
        let mut permit = PagePermit::default();
        let mut charge = body.open().map_or(&self.account, |open| open.account()).empty_charge();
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
        Ok(OutputLine { bytes, _permit: permit, charge })
    }
}

fn cut_off() -> Refusal {
    Failure::Unreachable.because("the cluster's answer was cut off")
}
