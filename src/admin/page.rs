//! The admin page. `maud` escapes every value, and the policy lets only our own script run.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::model::{State, Status, StatusList, TrafficReport};
use crate::util::text::relative;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// Rows in a group. The browser lays out only the groups that are in view.
const GROUP: usize = 100;
const CALLERS: usize = 20;
/// The locks that a row shows. A fleet's locks are in every row, so all of them could make the page huge.
const LOCKS: usize = 3;

pub fn policy() -> Option<HeaderValue> {
    let hash = |text: &str| STANDARD.encode(digest(&SHA256, text.as_bytes()));
    let style = hash(STYLE);
    let script = hash(SCRIPT);
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    policy.try_into().ok()
}

/// `callers` is `None` for a reader that may not see details.
pub fn render(list: StatusList, callers: Option<&TrafficReport>, is_synced: bool) -> String {
    let has_details = callers.is_some();
    let own_faults = list.own_faults();
    let mut statuses = list.items;
    statuses.sort_by_key(Status::urgency);
    let now = Timestamp::now();
    let count = |name| statuses.iter().filter(|status| class(status) == name).count();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "fleetgate" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 { "fleetgate" }
                    @for name in ["invalid", "unhealthy", "warning", "pending", "healthy"] {
                        @if let count @ 1.. = count(name) {
                            span.badge.(name) { (count) " " (name) }
                        }
                    }
                    input #filter type="search" autofocus aria-label="Filter"
                        placeholder="Filter by id, state, label or message";
                }
                p.note {
                    span #shown role="status" { (statuses.len()) } " of " (statuses.len())
                    " clusters, as this replica saw them at " (now.strftime("%F %T UTC")) ". "
                    @if !is_synced { strong { "The sources have not synced; see the log. " } }
                    @if !has_details { "Messages and callers are shown only through a port-forward, or with adminDetails." }
                }
                @if !own_faults.is_empty() {
                    .unhealthy #faults role="alert" {
                        strong { "This replica cannot see the whole fleet." }
                        @for fault in &own_faults { p { (fault) } }
                    }
                }
                @if let Some(report) = callers { (busiest_callers(report)) }
                main role="table" aria-label="Clusters" {
                    .heading role="row" {
                        @for name in ["Cluster", "State", "Version", "Expires", "Cause and remedy"] {
                            div role="columnheader" { (name) }
                        }
                    }
                    @for group in statuses.chunks(GROUP) {
                        section role="rowgroup" { @for status in group { (row(status, has_details, now)) } }
                    }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    page.into_string()
}

/// The fleet's list starts closed, so that it does not push the faults out of sight.
fn busiest_callers(report: &TrafficReport) -> Markup {
    html! {
        details #callers open[report.cluster.is_some()] {
            summary {
                "Busiest callers of " (report.cluster.as_deref().unwrap_or("the fleet")) ": "
                (report.total.requests) " requests in the last " (report.seconds) " seconds "
                @if report.cluster.is_some() { a href="." { "Show the whole fleet" } }
            }
            table {
                tr { @for name in TrafficReport::HEADINGS { th { (name) } } }
                @for cells in report.rows().take(CALLERS) {
                    tr { @for cell in cells { td { (cell) } } }
                }
            }
        }
    }
}

fn row(status: &Status, has_details: bool, now: Timestamp) -> Markup {
    html! {
        .row role="row" {
            div role="cell" {
                a href={ "health/" (status.id) } { (status.id) }
                @if has_details { " " a.callers href={ "?cluster=" (status.id) } aria-label="Callers" {} }
                " " small { @for (key, value) in &status.labels { (key) "=" (value) " " } }
            }
            div role="cell" {
                span.badge.(class(status)) { (status.state) } " "
                @if let Some(stage) = status.stage { small { (stage) " " } }
                @if let Some(at) = status.since { small { time datetime=(at) title=(at) { (relative(at, now)) } " " } }
            }
            div role="cell" {
                (status.version.as_deref().unwrap_or_default()) " "
                @if let Some(agent) = status.agent { small { "agent: " (agent.summary()) " " } }
            }
            div role="cell" {
                @if let Some(at) = status.credential.expires_at {
                    time datetime=(at) title=(at) { (relative(at, now)) } " "
                }
            }
            div role="cell" {
                @if status.state != State::Healthy { p { (status.message) " " } }
                @if let Some(fault) = &status.previous_fault {
                    small title=(fault.message) { "Last " (fault.state) " " (relative(fault.until, now)) " " }
                }
                @for lock in status.locks.iter().take(LOCKS) {
                    p { strong { "Locked: " (lock.name) } " stops " (lock.summary()) " " }
                }
                @if status.locks.len() > LOCKS { p { (status.locks.len() - LOCKS) " more locks " } }
                @for warning in &status.warnings {
                    p { strong { "Warning: " (warning.reason) } " " (warning.message) " " }
                }
            }
        }
    }
}

fn class(status: &Status) -> &'static str {
    match status.state {
        State::Invalid => "invalid",
        State::Unhealthy => "unhealthy",
        _ if !status.warnings.is_empty() => "warning",
        State::Pending => "pending",
        State::Healthy => "healthy",
    }
}
