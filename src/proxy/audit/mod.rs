//! The audit log: one JSON line for each request that it covers.

mod created;
mod sink;

use std::io;
use std::net::IpAddr;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::IntCounter;
use serde::{Serialize, Serializer};
use tokio::time::Instant;

use crate::config::{self, AuditLevel};
use crate::metrics::{Counted, Gauge};
use crate::model::{ClusterId, Failure, Verb, names};
use crate::net::budget::Account;
use crate::proxy::access::{ApiRequest, ApiTarget, Caller};
use crate::util::text::{excerpt, host_name};
use created::Created;
use sink::AuditSink;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The lines in each second for requests that were not let in, at the level `changes`. Any caller can
/// make such requests without limit, and their lines must not crowd out those of changes.
const REFUSALS_PER_SECOND: u32 = 20;

pub struct AuditLog {
    /// Whether it covers every request, and not only changes.
    pub takes_all: bool,
    queue: SyncSender<(Box<AuditLine>, Counted)>,
    unwritten: Gauge,
    /// When the present second began, and its lines for requests that were not let in.
    refusals: Mutex<(Instant, u32)>,
    dropped: IntCounter,
    replica: Arc<str>,
}

/// A request's record in the making. It is logged when dropped, however the request ends.
pub struct AuditEntry {
    record: AuditLine,
    created: Option<Created>,
    is_let_in: bool,
    began: Instant,
    log: Weak<AuditLog>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct AuditLine {
    time: Timestamp,
    replica: Arc<str>,
    /// `started` when a stream opens, and `finished` when any request ends.
    stage: &'static str,
    source_ip: Option<IpAddr>,
    user_agent: Option<String>,
    traceparent: Option<String>,
    #[serde(flatten, serialize_with = "describe")]
    caller: Option<Arc<Caller>>,
    impersonated_user: Option<String>,
    #[serde(serialize_with = "as_text")]
    cluster: Option<ClusterId>,
    verb: Option<&'static str>,
    resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    /// Only for a request that is for no resource. It never includes the query.
    path: Option<String>,
    dry_run: bool,
    /// What an exec runs. Its arguments may hold secrets.
    program: Option<String>,
    /// Null if the caller left before there was a reply.
    code: Option<u16>,
    /// Set if the reply was the proxy's own.
    reason: Option<&'static str>,
    /// The lock that stopped the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    lock: Option<String>,
    request_bytes: u64,
    /// Null for the fleet API, whose line is written when its reply begins.
    response_bytes: Option<u64>,
    duration_ms: f64,
    audit_id: Option<String>,
}

impl AuditLog {
    /// `None` if the log is off.
    pub fn open(settings: &config::Audit, dropped: IntCounter) -> io::Result<Option<Arc<Self>>> {
        if settings.level() == AuditLevel::Off {
            return Ok(None);
        }
        let sink = AuditSink::open(settings.file())?;
        let (queue, records) = sync_channel(settings.queue.get().into());
        let lost = dropped.clone();
        let thread = std::thread::Builder::new().name("audit".into());
        thread.spawn(move || sink.run(&records, &lost))?;
        Ok(Some(Arc::new(Self {
            takes_all: settings.level() == AuditLevel::All,
            queue,
            unwritten: Gauge::default(),
            refusals: Mutex::new((Instant::now(), 0)),
            dropped,
            replica: host_name().into(),
        })))
    }

    pub fn begin(self: &Arc<Self>, source_ip: IpAddr, headers: &HeaderMap) -> Box<AuditEntry> {
        let agent = headers.get(USER_AGENT).map(|agent| String::from_utf8_lossy(agent.as_bytes()));
        let traceparent = headers.get(TRACEPARENT).and_then(|value| value.to_str().ok());
        Box::new(AuditEntry {
            record: AuditLine {
                replica: self.replica.clone(),
                source_ip: Some(source_ip.to_canonical()),
                user_agent: agent.map(|agent| excerpt(&agent, 256)),
                traceparent: traceparent.filter(|value| is_traceparent(value)).map(Into::into),
                ..AuditLine::default()
            },
            created: None,
            is_let_in: false,
            began: Instant::now(),
            log: Arc::downgrade(self),
        })
    }

    fn has_room_for_refusal(&self) -> bool {
        let mut second = self.refusals.lock();
        if second.0.elapsed() >= Duration::from_secs(1) {
            *second = (Instant::now(), 0);
        }
        second.1 = second.1.saturating_add(1);
        second.1 <= REFUSALS_PER_SECOND
    }

    /// Resolves once everything logged so far has reached the sink.
    pub async fn flushed(&self) {
        while self.unwritten.get() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl AuditEntry {
    pub fn set_cluster(&mut self, cluster: &ClusterId) {
        self.record.cluster = Some(cluster.clone());
    }

    pub fn set_request(&mut self, request: &ApiRequest, target: ApiTarget<'_>) {
        let query = target.query;
        let known = |text: &String| (!text.is_empty()).then(|| text.clone());
        self.record.verb = Some(request.verb.as_str());
        self.record.resource = known(&request.resource);
        self.record.namespace = known(&request.namespace);
        self.record.name = known(&request.name);
        self.record.path = request.is_non_resource().then(|| excerpt(target.path, 512));
        self.record.dry_run = request.asks_for_dry_run(query);
        self.record.program = request.program(query).map(|program| excerpt(&program, 256));
        self.set_impersonated(request.acts_as.as_ref().and_then(|headers| headers.user()));
    }

    pub fn set_fleet_request(&mut self, verb: Verb, resource: &str) {
        self.record.verb = Some(verb.as_str());
        self.record.resource = Some(format!("{resource}.fleetgate.dev"));
    }

    /// Notes that the request is authorized and within its quotas.
    pub fn set_let_in(&mut self) {
        self.is_let_in = true;
    }

    pub fn set_lock(&mut self, name: &str) {
        self.record.lock = Some(name.into());
    }

    pub fn set_dry_run(&mut self, is_dry_run: bool) {
        self.record.dry_run = is_dry_run;
    }

    pub fn set_caller(&mut self, caller: &Arc<Caller>) {
        self.record.caller = Some(caller.clone());
    }

    pub fn set_impersonated(&mut self, user: Option<String>) {
        self.record.impersonated_user = user.map(|user| excerpt(&user, 512));
    }

    pub fn set_reply<B>(&mut self, reply: &Response<B>) {
        let id = reply.headers().get(names::AUDIT_ID).and_then(|id| id.to_str().ok());
        self.record.code = Some(reply.status().as_u16());
        self.record.audit_id = id.map(|id| excerpt(id, 128));
    }

    /// Looks for the object's name in the reply, if the request has created one.
    pub fn expect_name<B>(&mut self, reply: &Response<B>, account: &Arc<Account>) {
        if self.record.name.is_none() && reply.status() == StatusCode::CREATED {
            self.created = Created::new(reply.headers(), account.empty_charge());
        }
    }

    pub fn see_reply_chunk(&mut self, chunk: &[u8]) {
        if let Some(name) = self.created.as_mut().and_then(|created| created.see(chunk)) {
            self.created = None;
            self.set_name(&name);
        }
    }

    fn set_name(&mut self, name: &str) {
        self.record.name = Some(excerpt(name, 512)).filter(|name| !name.is_empty());
    }

    pub fn set_failure(&mut self, failure: Failure, code: StatusCode) {
        self.record.code = Some(code.as_u16());
        self.record.reason = Some(failure.reason());
        self.record.audit_id = None;
    }

    /// Takes the bytes that were relayed. A refusal has stated its own size, and a caller that left
    /// first had no reply.
    pub fn set_body_sizes(&mut self, (request, response): (u64, u64)) {
        self.record.request_bytes = request;
        if self.record.code.is_some() && self.record.reason.is_none() {
            self.record.response_bytes = Some(response);
        }
    }

    pub fn set_response_bytes(&mut self, bytes: u64) {
        self.record.response_bytes = Some(bytes);
    }

    /// Logs that a stream has opened, so that a long session is known before it ends.
    pub fn log_start(&self) {
        self.log(self.record.clone(), "started");
    }

    fn log(&self, record: AuditLine, stage: &'static str) {
        let record = Box::new(AuditLine {
            time: Timestamp::now(),
            stage,
            duration_ms: self.began.elapsed().as_micros() as f64 / 1000.0,
            ..record
        });
        if let Some(log) = self.log.upgrade()
            && (self.is_let_in || log.takes_all || log.has_room_for_refusal())
            && log.queue.try_send((record, log.unwritten.count())).is_err()
        {
            log.dropped.inc();
        }
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        if let Some(name) = self.created.take().and_then(Created::finish) {
            self.set_name(&name);
        }
        let record = std::mem::take(&mut self.record);
        self.log(record, "finished");
    }
}

fn describe<S: Serializer>(caller: &Option<Arc<Caller>>, output: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Who<'a> {
        user: Option<&'a str>,
        groups: Option<&'a [String]>,
        pod: Option<&'a str>,
    }
    let identity = caller.as_ref().map(|caller| caller.identity());
    let who = Who {
        user: identity.map(|it| &*it.user),
        groups: identity.map(|it| &*it.groups),
        pod: identity.and_then(|it| it.pod()),
    };
    who.serialize(output)
}

fn as_text<S: Serializer>(id: &Option<ClusterId>, output: S) -> Result<S::Ok, S::Error> {
    id.as_ref().map(ClusterId::as_str).serialize(output)
}

/// Whether `text` is a W3C `traceparent`: a version, a trace, a parent and flags, each in hex.
fn is_traceparent(text: &str) -> bool {
    text.split('-').map(str::len).eq([2, 32, 16, 2])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
