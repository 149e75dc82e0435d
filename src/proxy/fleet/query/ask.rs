//! One request of a query to one cluster. It goes through the pipeline, as a direct request does.

use std::future::poll_fn;

use http::{HeaderMap, Response};

use super::page::{self, PageError};
use super::page_budget::PagePermit;
use super::spec::ClusterRequest;
use super::time_budget::TimeBudget;
use super::{OutputLines, Query};
use crate::model::{ClusterId, Failure, Refusal};
use crate::net::budget::{Charge, Need};
use crate::net::wire::headers_size;
use crate::proxy::forward::Relay;

/// The memory of one request until it has its reply.
const ASK_COST: usize = 8 << 10;

impl Query {
    /// Returns the reply if it is a success.
    pub(super) async fn ask(
        &self,
        cluster: &ClusterId,
        request: ClusterRequest,
        time: &mut TimeBudget,
    ) -> Result<(HeaderMap, Relay), PageError> {
        let (head, body) = self.send_through_pipeline(cluster, request, time).await?.into_parts();
        if head.status.is_success() {
            return Ok((head.headers, body));
        }
        Err(PageError::answered(head.status, &self.collect(Vec::new(), body, time).await?.bytes))
    }

    async fn send_through_pipeline(
        &self,
        cluster: &ClusterId,
        ClusterRequest { mut request, api }: ClusterRequest,
        time: &mut TimeBudget,
    ) -> Result<Response<Relay>, Refusal> {
        let pipeline = self.fleet.pipeline;
        let mut exchange = Box::new(pipeline.begin(&self.requester.peer, request.headers()));
        exchange.set_caller(&self.requester.caller);
        let target = exchange.target(request.uri());
        let size = target.whole.len() + headers_size(request.headers());
        exchange.note(|entry| {
            entry.set_cluster(cluster);
            entry.set_request(&api, target);
        });
        let outcome = async {
            // Authenticate again for each request, since a query may outlast its token.
            let caller = pipeline.access.reauthenticate(&self.requester.caller).await?;
            exchange.charge.move_to(&self.account, ASK_COST + 2 * size)?;
            let open = pipeline.admit(&mut exchange, &request, caller, cluster, api).await?;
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

    /// Adds the whole body to `bytes`.
    pub(super) async fn collect(
        &self,
        mut bytes: Vec<u8>,
        mut body: Relay,
        time: &mut TimeBudget,
    ) -> Result<OutputLines, Refusal> {
        let mut permit = PagePermit::default();
        let mut charge = self.charge_for(&body);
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
        Ok(OutputLines { bytes, permit, charge })
    }

    /// An empty charge on the account of the caller on the body's cluster.
    pub(super) fn charge_for(&self, body: &Relay) -> Charge {
        body.open().map_or(&self.account, |open| open.account()).empty_charge()
    }
}

/// Runs `parse` on `page`, and does so on another thread if that would hold up this one's requests.
pub async fn parse_page<T: Send + 'static>(
    page: OutputLines,
    parse: impl FnOnce(OutputLines) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    match page.bytes.len() > page::SMALL {
        true => tokio::task::spawn_blocking(|| parse(page)).await.map_err(|_| cut_off())?,
        false => parse(page),
    }
}

fn cut_off() -> Refusal {
    Failure::Unreachable.because("the cluster's answer was cut off")
}
