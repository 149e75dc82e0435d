//! From a cluster's reply to the one that its caller gets.

use std::sync::Arc;

use http::{Response, StatusCode};

use super::framing::{Framing, WholeEvents};
use super::send::{UsedGeneration, unknown_outcome};
use super::upgrade::{CallerSide, UpgradedSession};
use super::urls::Urls;
use super::{Forwarder, ReplySource, Upload, headers};
use crate::config::IdentityMode;
use crate::model::{Refusal, Verb};
use crate::net::budget::Need;
use crate::net::upstream::UpstreamBody;
use crate::proxy::access::ApiTarget;
use crate::proxy::exchange::Exchange;
use crate::proxy::in_flight::InFlight;

/// The bytes of a request's names and a reply's headers that a stream's fixed cost already covers.
const USUAL_KEPT: usize = 1 << 10;

/// A request that its cluster has answered.
pub struct Answered<'a> {
    pub reply: Response<UpstreamBody>,
    pub generation: UsedGeneration<'a>,
    pub open: &'a Arc<InFlight>,
    pub target: ApiTarget<'a>,
    pub upload: Upload,
    pub caller_side: Option<Box<CallerSide>>,
    pub is_tapped: bool,
}

impl Forwarder {
    pub(super) fn relay(
        &'static self,
        exchange: &mut Exchange,
        answered: Answered<'_>,
    ) -> Result<Response<ReplySource>, Refusal> {
        let Answered { mut reply, generation, open, target, upload, caller_side, is_tapped } =
            answered;
        let (api, status) = (open.api(), reply.status());
        self.versions.check_reply(open, target.query, status)?;
        if status == StatusCode::FORBIDDEN {
            report_403(open);
        }
        let session = UpgradedSession::of(&mut reply, caller_side, open)?;

        let survey = headers::for_caller(&mut reply, &open.cluster, self.max_reply_head)?;
        if survey.may_hold_urls || api.is_proxied() {
            let (by_host, server) = (exchange.is_by_host(), &generation.pool.endpoint().server);
            Urls { id: &open.cluster.id, by_host, server, path: target.path }
                .rewrite_reply(&mut reply, api.is_proxied())?;
        } else {
            exchange.reply_head_size = Some(survey.size);
        }

        exchange.upload = upload.finish_in_background();
        keep_charge_for_what_stays(exchange, open, survey.size)?;
        self.record(exchange, open, &reply);
        open.set_answered(generation);

        let framing = if api.verb == Verb::Watch { Framing::of(&reply) } else { None };
        let is_accepted = session.is_some() || status == StatusCode::OK;
        let tap =
            if is_accepted { self.follow_versions(open, target, framing, is_tapped) } else { None };
        let events = framing.map(|framing| {
            let charge = open.account().empty_charge();
            WholeEvents::new(framing, self.max_watch_event, api.watch_start, charge)
        });
        Ok(reply.map(|body| match session {
            Some(session) => ReplySource::session(session, body),
            None => ReplySource::relayed(body, events, tap),
        }))
    }

    fn record<B>(&self, exchange: &mut Exchange, open: &InFlight, reply: &Response<B>) {
        self.metrics.observe(open.api().verb, open.began.elapsed());
        if reply.status().as_u16() >= 400 {
            open.tally().count_error();
        }
        exchange.record_reply(reply);
        exchange.note(|entry| {
            entry.expect_name(reply, open.account());
            if open.api().is_stream() {
                entry.log_start();
            }
        });
    }
}

/// Has the next probe find out whether the credential has lost a right that it needs.
fn report_403(open: &InFlight) {
    open.cluster.health.report_403();
    if open.mode == IdentityMode::Impersonate {
        open.cluster.health.set_forbidden_caller(open.grant.caller().impersonation().cloned());
    }
}

/// Gives back the request's memory, but for what lasts as long as the reply.
fn keep_charge_for_what_stays(
    exchange: &mut Exchange,
    open: &InFlight,
    reply_head: usize,
) -> Result<(), Refusal> {
    let api = open.api();
    // Impersonation headers are slices, which keep the caller's whole head alive.
    let keeps_request = exchange.upload.is_some() || api.acts_as.is_some();
    let request = if keeps_request { exchange.charge.bytes() } else { 0 };
    let names = api.resource.len() + api.namespace.len() + api.name.len();
    let kept = request + 2 * (names + reply_head).saturating_sub(USUAL_KEPT);
    let resized = exchange.charge.resize(kept, Need::OpenConnection);
    resized.map_err(|over| unknown_outcome(over.into(), open))
}
