//! One read or one watch across many clusters, answered in lines of JSON.

mod ask;
mod page;
mod page_budget;
mod read;
mod spec;
mod time_budget;
mod watch;

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};

pub use spec::QuerySpec;

use super::{FleetApi, Requester};
use crate::model::ClusterId;
use crate::net::budget::{Account, Charge};
use page::PageError;
use page_budget::{PageBudget, PagePermit};

/// What the tasks of one query's clusters share.
pub struct Query {
    fleet: &'static FleetApi,
    requester: Requester,
    account: Arc<Account>,
    spec: QuerySpec,
    page_budget: PageBudget,
    /// A watch's clusters take turns to list, so that a large fleet does not answer all at once.
    turns: Semaphore,
    lines: mpsc::Sender<OutputLines>,
}

/// Whole lines of one cluster, with the memory that they hold until the caller has them.
pub struct OutputLines {
    bytes: Vec<u8>,
    permit: PagePermit,
    charge: Charge,
}

impl Query {
    /// Also returns the receiver of the clusters' lines.
    pub fn new(
        fleet: &'static FleetApi,
        requester: Requester,
        spec: QuerySpec,
    ) -> (Arc<Self>, mpsc::Receiver<OutputLines>) {
        let (lines, ready) = mpsc::channel(1);
        let query = Self {
            account: fleet.pipeline.budget.caller(requester.caller.user_key()),
            page_budget: PageBudget::new(fleet.limits.max_query_page_size.get()),
            turns: Semaphore::new(fleet.limits.max_query_concurrency.get() as usize),
            fleet,
            requester,
            spec,
            lines,
        };
        (query.into(), ready)
    }

    /// Queues lines for the caller. The receiver outlives the tasks that send.
    async fn send(&self, lines: OutputLines) {
        let _ = self.lines.send(lines).await;
    }

    /// Queues a short line of the proxy's own.
    async fn say(&self, line: String) {
        let charge = self.account.empty_charge();
        self.send(OutputLines { bytes: line.into(), permit: PagePermit::default(), charge }).await;
    }
}

impl OutputLines {
    fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for OutputLines {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn error_line(cluster: &ClusterId, error: &PageError) -> String {
    format!("{}\n", json!({"cluster": cluster.as_str(), "error": error}))
}
