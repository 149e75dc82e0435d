//! One cluster's part of a fleet watch: a list, and then a watch that is resumed whenever it ends.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use super::lines::{self, Mark};
use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal};
use crate::net::budget::Need;
use crate::proxy::fleet::query::ask::parse_page;
use crate::proxy::fleet::query::page::PageError;
use crate::proxy::fleet::query::time_budget::TimeBudget;
use crate::proxy::fleet::query::{Query, error_line};
use crate::util::backoff::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause between two tries. A try that lasts this long starts the pauses anew.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Follower {
    query: Arc<Query>,
    cluster: Arc<Cluster>,
    progress: Progress,
    /// When the cluster was last replaced, as of the list from which `progress` comes.
    replaced_at: Option<Instant>,
    /// Whether the caller has had a page, so that another list must begin with RESET.
    has_listed: bool,
    /// The code and reason of the error that the caller heard last, until the cluster works again.
    reported: Option<(u16, String)>,
}

/// Where the caller's copy of the cluster stands.
pub enum Progress {
    Start,
    /// Within the list, before the page with this token.
    BeforePage(String),
    AfterVersion(String),
}

impl Follower {
    pub fn new(query: Arc<Query>, cluster: Arc<Cluster>) -> Self {
        let progress = Progress::Start;
        Self { query, cluster, progress, replaced_at: None, has_listed: false, reported: None }
    }

    pub async fn run(mut self) {
        let mut pauses = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let began = Instant::now();
            match self.follow().await {
                Ok(()) => {}
                // A version or a token has expired. The caller hears of that only with the next
                // list, so it keeps its objects for as long as that list fails.
                Err(error) if error.code == StatusCode::GONE && self.start_over() => {}
                Err(error) => self.report(error).await,
            }
            if began.elapsed() >= LONGEST_PAUSE {
                pauses.reset();
            }
            pauses.wait().await;
        }
    }

    /// Returns whether there was any progress to give up.
    fn start_over(&mut self) -> bool {
        !matches!(std::mem::replace(&mut self.progress, Progress::Start), Progress::Start)
    }

    /// Tells the caller of an error once, however many tries fail with it.
    async fn report(&mut self, error: PageError) {
        let kind = Some((error.code, error.reason.clone()));
        if self.reported != kind {
            self.reported = kind;
            self.query.say(error_line(&self.cluster.id, &error)).await;
        }
    }

    /// Goes on from `progress` until the cluster's watch ends.
    async fn follow(&mut self) -> Result<(), PageError> {
        let replaced_at = self.cluster.replaced_at();
        if std::mem::replace(&mut self.replaced_at, replaced_at) != replaced_at {
            self.start_over();
        }
        let query = self.query.clone();
        let mut time = query.spec.time.clone();
        let mut turn = None;
        let version = loop {
            let token = match &self.progress {
                Progress::Start => None,
                Progress::BeforePage(token) => Some(token.clone()),
                Progress::AfterVersion(version) => break version.clone(),
            };
            if turn.is_none() {
                turn = query.turns.acquire().await.ok();
            }
            // Boxed, like the request for the watch, so that an idle task does not carry its size.
            Box::pin(self.list_page(token, &mut time)).await?;
        };
        drop(turn);
        self.watch(&version).await
    }

    async fn list_page(
        &mut self,
        token: Option<String>,
        time: &mut TimeBudget,
    ) -> Result<(), PageError> {
        let Self { query, cluster, .. } = self;
        let (_, body) = query.ask(&cluster.id, query.spec.page(token.as_deref())?, time).await?;
        let page = query.collect(Vec::new(), body, time).await?;
        let (id, resets) = (cluster.id.clone(), token.is_none() && self.has_listed);
        let (lines, progress) =
            parse_page(page, move |page| lines::of_page(&id, page, resets)).await?;
        query.send(lines).await;
        if matches!(progress, Progress::AfterVersion(_)) {
            self.reported = None;
        }
        (self.progress, self.has_listed) = (progress, true);
        Ok(())
    }

    /// A watch that is cut is no error, since it goes on from the last whole event.
    async fn watch(&mut self, version: &str) -> Result<(), PageError> {
        let Self { query, cluster, .. } = self;
        let ask = async {
            query.ask(&cluster.id, query.spec.watch(version)?, &mut query.spec.time.clone()).await
        };
        let mut body = Box::pin(ask).await?.1;
        if self.reported.take().is_some() {
            query.say(Mark::Synced.line(&cluster.id)).await;
        }
        let limit = query.fleet.limits.max_query_page_size.get();
        let (mut unread, mut charge) = (Vec::new(), query.charge_for(&body));
        while let Some(Ok(chunk)) = poll_fn(|cx| body.poll_chunk(cx)).await {
            if unread.len() + chunk.len() > limit {
                let why = format!("an event is over limits.maxQueryPageSize of {limit} bytes");
                return Err(Failure::BodyTooLarge.because(why).into());
            }
            charge.resize(unread.len() + chunk.len(), Need::OpenRequest).map_err(Refusal::from)?;
            unread.extend_from_slice(&chunk);
            // A very large event comes in pieces.
            if chunk.ends_with(b"\n") {
                drop(chunk);
                let changes = lines::of_events(
                    &cluster.id,
                    &std::mem::take(&mut unread),
                    query.charge_for(&body),
                );
                charge.shrink_to(0);
                query.send(changes.lines).await;
                if let Some(version) = changes.last_version {
                    self.progress = Progress::AfterVersion(version);
                }
                changes.outcome?;
            }
        }
        Ok(())
    }
}
