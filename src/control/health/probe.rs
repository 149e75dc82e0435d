//! Each cluster's periodic probe. It sends the credential, since `/readyz` answers 200 even with no
//! token.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use http::StatusCode;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::call::{Call, ProbeFailure, ProbeReply};
use super::{Monitor, facts};
use crate::cluster::registry::{Cluster, Generation, ProbeOutcome, UidCheck};
use crate::config::IdentityMode;
use crate::model::{Expectations, Stage};
use crate::net::reverse::TunnelRoute;
use crate::util::backoff::{Backoff, jitter};
use crate::util::text::excerpt;

/// The further tries of a cluster that was ready. One of its servers may be sick while others serve.
const SECOND_OPINIONS: usize = 2;
/// It is longer than the pool answers with the error of its last dial.
const OPINION_PAUSE: Duration = Duration::from_millis(150);
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// How often the version and identity are read again while nothing else changes.
const FACTS_LAST: Duration = Duration::from_mins(5);
/// The longest pause between tests of the rejected keys while a fallback key serves.
const LONGEST_RETEST: Duration = Duration::from_mins(5);

impl Monitor {
    pub(super) async fn probe_forever(&self, cluster: &Cluster) {
        let interval = self.settings.interval.get();
        let mut retries = Backoff::new(FIRST_RETRY, interval);
        let mut facts_due = Instant::now();
        let mut retests = Backoff::new(interval, LONGEST_RETEST);
        let mut retest_due = Instant::now();
        loop {
            let probed = cluster.active_generation();
            let spec = cluster.spec();
            let is_ready = match &probed {
                Some(generation) => Box::pin(self.probe(cluster, generation, &mut facts_due)).await,
                None => false,
            };
            let pause = match is_ready {
                true => {
                    retries.reset();
                    jitter(interval)
                }
                false => retries.step(),
            };
            tokio::select! {
                () = sleep(pause) => {}
                Some(()) = OptionFuture::from(spec.route.as_deref().map(agent_changed)) => retries.reset(),
                () = replaced(cluster, probed.as_ref(), &spec.meta.expectations) => {
                    facts_due = Instant::now();
                    retest_due = Instant::now();
                    retests.reset();
                    continue;
                }
            }
            if probed.is_none() || retest_due <= Instant::now() {
                Box::pin(self.retest_rejected(cluster)).await;
                retest_due = Instant::now() + retests.step();
            }
        }
    }

    async fn probe(
        &self,
        cluster: &Cluster,
        generation: &Generation,
        facts_due: &mut Instant,
    ) -> bool {
        let turn = tokio::select! {
            turn = self.probes.acquire() => turn.ok(),
            () = cluster.health.uid_check_requested() => None,
        };
        let call = self.call(generation);
        generation.pool.begin_probe(generation.headers());
        let answer = call.get("/readyz").await;
        // Give up the turn after the dial, which is the costly part. A slow cluster then delays
        // only itself.
        drop(turn);
        let answer = with_second_opinions(answer, cluster, &call).await;
        let silence = answer.as_ref().err().map(|(_, cause)| cause.clone());
        let outcome = match answer {
            Ok(answer) if answer.code == StatusCode::UNAUTHORIZED => {
                cluster.report_401(generation);
                ProbeOutcome::Failed(
                    Stage::Authenticate,
                    "the cluster answered 401 to /readyz".into(),
                )
            }
            Ok(answer) => readiness(&answer),
            Err((None, _)) if cluster.health.was_ready() => return true,
            Err((stage, message)) => ProbeOutcome::Failed(stage.unwrap_or(Stage::Connect), message),
        };
        let is_ready = outcome == ProbeOutcome::Ready;
        let spec = cluster.spec();
        let expected = &spec.meta.expectations;
        let are_facts_due = is_ready && *facts_due <= Instant::now();
        // Check the UID even if the server is not ready, since it may still serve the requests that
        // wait for it.
        let may_have_lost_access = cluster.health.take_need_for_access_check();
        let is_uid_due =
            expected.uid.is_some() || (spec.refuses_management && !generation.has_uid_check());
        if are_facts_due || (silence.is_none() && (is_uid_due || may_have_lost_access)) {
            facts::read_identity(cluster, &call).await;
        } else if let Some(cause) = silence {
            cluster.record_uid_check(generation, UidCheck::Unanswered(cause)).await;
        }
        if are_facts_due {
            *facts_due = Instant::now() + jitter(FACTS_LAST);
            facts::read_version(cluster, &call).await;
        }
        if is_ready {
            facts::read_apis(cluster, &call, &expected.apis).await;
            if spec.modes.include(IdentityMode::Impersonate) {
                facts::try_impersonation(cluster, call).await;
            } else {
                cluster.health.set_impersonation_refusal(None);
            }
        } else {
            *facts_due = Instant::now();
        }
        generation.pool.end_probe();
        if is_ready && generation.pool.has_stranded_callers().await {
            let cause = "the API server that callers' connections lead to is not ready, and no new \
                         connection has reached one that is";
            record(cluster, ProbeOutcome::Failed(Stage::Ready, cause.into()));
            return false;
        }
        record(cluster, outcome);
        is_ready
    }

    /// Tests the rejected credentials that rank above the one in use. One may work again, as when
    /// its ServiceAccount's issuer is back.
    async fn retest_rejected(&self, cluster: &Cluster) {
        let better = cluster.generations().into_iter().take_while(|g| g.rejected_at().is_some());
        for generation in better {
            let _turn = self.probes.acquire().await;
            match self.is_accepted(&generation).await {
                Some(true) => cluster.set_accepted(&generation, true),
                // Force a renewal again, since the last one may have returned the same token.
                Some(false) if cluster.active_generation().is_none() => {
                    self.force_renewal(cluster, &generation)
                }
                _ => {}
            }
        }
    }
}

/// The first good answer to `/readyz`, or else `first`. Each sick server is left for another.
async fn with_second_opinions(
    first: Result<ProbeReply, ProbeFailure>,
    cluster: &Cluster,
    call: &Call<'_>,
) -> Result<ProbeReply, ProbeFailure> {
    let has_failed = |answer: &Result<ProbeReply, ProbeFailure>| {
        let is_sick = answer
            .as_ref()
            .map_or_else(|(stage, _)| *stage == Some(Stage::Ready), |it| it.code.is_server_error());
        if is_sick {
            call.generation.pool.leave_probed_server();
        }
        is_sick || answer.is_err()
    };
    if has_failed(&first) && cluster.health.was_ready() {
        for _ in 0..SECOND_OPINIONS {
            sleep(OPINION_PAUSE).await;
            let answer = call.get("/readyz").await;
            if !has_failed(&answer) {
                return answer;
            }
        }
    }
    first
}

/// Waits first, so that an agent that comes and goes cannot keep the probes' thread busy.
async fn agent_changed(route: &TunnelRoute) {
    Box::pin(sleep(FIRST_RETRY)).await;
    route.changed().await;
}

/// Resolves when the active generation is no longer `probed`, or the cluster's expectations change.
async fn replaced(cluster: &Cluster, probed: Option<&Arc<Generation>>, expected: &Expectations) {
    loop {
        let changed = cluster.changed();
        if cluster.active_generation().as_ref().map(Arc::as_ptr) != probed.map(Arc::as_ptr)
            || cluster.spec().meta.expectations != *expected
        {
            return;
        }
        changed.await;
    }
}

fn readiness(answer: &ProbeReply) -> ProbeOutcome {
    // A credential may be too narrow for `/readyz`, and a gateway may not serve it.
    if matches!(answer.code.as_u16(), 200 | 403 | 404) {
        return ProbeOutcome::Ready;
    }
    let body = String::from_utf8_lossy(&answer.body);
    let failed = body
        .split(['\n', '\\', '"'])
        .filter_map(|line| line.split_once("[-]")?.1.split(' ').next());
    let detail = match failed.collect::<Vec<_>>().join(", ") {
        checks if checks.is_empty() => checks,
        checks => format!("; failing checks: {}", excerpt(&checks, 300)),
    };
    ProbeOutcome::Failed(Stage::Ready, format!("/readyz answered {}{detail}", answer.code))
}

fn record(cluster: &Cluster, outcome: ProbeOutcome) {
    let previous = cluster.record_probe(outcome.clone());
    match (previous, outcome) {
        (ProbeOutcome::Failed(before, _), ProbeOutcome::Failed(stage, _)) if before == stage => {}
        (_, ProbeOutcome::Failed(stage, cause)) => {
            warn!(cluster = %cluster.id, %stage, cause, "cluster unhealthy")
        }
        (ProbeOutcome::Failed(..), _) => info!(cluster = %cluster.id, "cluster healthy again"),
        _ => {}
    }
}
