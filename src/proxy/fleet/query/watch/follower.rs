//! One cluster's part of a fleet watch: a list, and then a watch that is resumed whenever it ends.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use super::lines::{self, Mark};
use crate::cluster::registry::Cluster;
use crate::model::{Failure, Refusal};
use crate::net::budget::Need;
use crate::proxy::fleet::query::ask::parse_page;
use crate::proxy::fleet::query::page::PageError;
use crate::proxy::fleet::query::time_budget::TimeBudget;
use crate::proxy::fleet::query::{Query, error_line};
use crate::proxy::forward::Relay;
use crate::util::backoff::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause between two tries. A watch that lasts this long starts the pauses anew.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A cluster that has not begun to answer a list by then gives its turn to another.
const TURN_WAITS: Duration = Duration::from_secs(1);
/// How long a watch must work after an error before SYNCED is said. An API server accepts a watch
/// from an expired version, and refuses it only in the first event.
const WORKS_FOR: Duration = Duration::from_secs(1);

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
    pauses: Backoff,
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
        Self {
            query,
            cluster,
            progress: Progress::Start,
            replaced_at: None,
            has_listed: false,
            reported: None,
            pauses: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
        }
    }

    pub async fn run(mut self) {
        loop {
            match self.follow().await {
                Ok(()) => {}
                // A version or a token has expired. The caller hears of that only with the next
                // list, so it keeps its objects for as long as that list fails.
                Err(error) if error.code == StatusCode::GONE && self.start_over() => {
                    // The outage in which the pauses grew is over.
                    if self.reported.is_some() {
                        self.pauses.reset();
                    }
                }
                Err(error) => self.report(error).await,
            }
            self.pauses.wait().await;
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
            Box::pin(self.list_page(token, &mut time, &mut turn)).await?;
        };
        drop(turn);
        let ask = async {
            let request = query.spec.watch(&version)?;
            query.ask(&self.cluster.id, request, &mut query.spec.time.clone()).await
        };
        let (body, opened) = (Box::pin(ask).await?.1, Instant::now());
        let outcome = self.relay_events(body).await;
        if opened.elapsed() >= LONGEST_PAUSE {
            self.pauses.reset();
        }
        outcome
    }

    async fn list_page(
        &mut self,
        token: Option<String>,
        time: &mut TimeBudget,
        turn: &mut Option<SemaphorePermit<'_>>,
    ) -> Result<(), PageError> {
        let Self { query, cluster, .. } = self;
        let (_, body) = {
            let mut ask = pin!(query.ask(&cluster.id, query.spec.page(token.as_deref())?, time));
            match timeout(TURN_WAITS, &mut ask).await {
                Ok(reply) => reply?,
                Err(_) => {
                    *turn = None;
                    ask.await?
                }
            }
        };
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
    async fn relay_events(&mut self, mut body: Relay) -> Result<(), PageError> {
        let Self { query, cluster, .. } = self;
        let limit = query.fleet.limits.max_query_page_size.get();
        let (mut unread, mut charge) = (Vec::new(), query.charge_for(&body));
        let works_at = Instant::now() + WORKS_FOR;
        loop {
            let chunk = tokio::select! {
                biased;
                () = sleep_until(works_at), if self.reported.is_some() => {
                    self.reported = None;
                    query.say(Mark::Synced.line(&cluster.id)).await;
                    continue;
                }
                chunk = poll_fn(|cx| body.poll_chunk(cx)) => chunk,
            };
            let Some(Ok(chunk)) = chunk else { return Ok(()) };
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
    }
}
