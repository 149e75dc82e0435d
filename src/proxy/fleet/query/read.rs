//! One read across many clusters. Each selected cluster ends up as results or as an error.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::ask::parse_page;
use super::page::{self, PageError};
use super::{OutputLines, Query, error_line};
use crate::cluster::registry::Cluster;
use crate::model::ClusterId;
use crate::net::wire::Broken;
use crate::proxy::fleet::output::ReplyWriter;

impl Query {
    /// Reads every cluster, and writes their lines and the summary. Dropping this cancels every read.
    pub async fn read_all(
        self: Arc<Self>,
        clusters: Vec<Arc<Cluster>>,
        mut ready: mpsc::Receiver<OutputLines>,
        output: ReplyWriter,
    ) -> Result<(), Broken> {
        let concurrency = self.fleet.limits.max_query_concurrency.get() as usize;
        // Each cluster is read in its own task, so that a slow caller does not make a cluster late.
        let mut waiting = clusters.into_iter();
        let mut reads = JoinSet::new();
        let mut succeeded = 0;
        let mut failed = 0;
        loop {
            for cluster in waiting.by_ref().take(concurrency - reads.len()) {
                reads.spawn(self.clone().read(cluster.id.clone()));
            }
            tokio::select! {
                biased;
                Some(line) = ready.recv() => output.send(line.into_bytes()).await?,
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

    /// Reads one cluster. Returns whether it gave all of its pages.
    async fn read(self: Arc<Self>, cluster: ClusterId) -> bool {
        let Err(problem) = self.read_pages(&cluster).await else {
            return true;
        };
        self.say(error_line(&cluster, &problem)).await;
        false
    }

    async fn read_pages(&self, cluster: &ClusterId) -> Result<(), PageError> {
        let mut time = self.spec.time.clone();
        let mut token = None;
        loop {
            let request = self.spec.page(token.as_deref())?;
            let (headers, body) = self.ask(cluster, request, &mut time).await?;
            let prefix = page::prefix(cluster).into_bytes();
            let start = prefix.len();
            let line = self.collect(prefix, body, &mut time).await?;
            let finish = move |mut line: OutputLines| {
                page::finish(&mut line.bytes, start, &headers, &mut line.charge)
                    .map(|next| (line, next))
            };
            let (line, next) = parse_page(line, finish).await?;
            self.send(line).await;
            token = next.filter(|_| self.spec.is_list);
            if token.is_none() {
                return Ok(());
            }
        }
    }
}
