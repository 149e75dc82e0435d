//! The audit log: one JSON line for each request, written by a thread of its own.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, Response, StatusCode};
use jiff::Timestamp;
use prometheus::IntCounter;
use serde::Serialize;
use tokio::time::Instant;
use tracing::warn;

use crate::config;
use crate::metrics::{Counted, Gauge};
use crate::model::{ClusterId, Failure, Verb};
use crate::proxy::access::{ApiRequest, Caller};
use crate::util::text::{excerpt, host_name};

const LINES_PER_WRITE: usize = 256;

pub struct Log {
    queue: SyncSender<(Record, Counted)>,
    unwritten: Gauge,
    dropped: IntCounter,
    replica: Arc<str>,
}

/// A request's record in the making. It is logged when dropped, however the request ends.
pub struct Entry {
    record: Record,
    began: Instant,
    log: Weak<Log>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    time: Timestamp,
    replica: Arc<str>,
    /// `started` when a stream opens, and `finished` when any request ends.
    stage: &'static str,
    source_ip: Option<IpAddr>,
    user_agent: Option<String>,
    traceparent: Option<String>,
    user: Option<String>,
    pod: Option<String>,
    impersonated_user: Option<String>,
    cluster: Option<String>,
    verb: Option<&'static str>,
    resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    /// Only for a request that is for no resource. It never includes the query.
    path: Option<String>,
    /// Null if the caller left before there was a reply.
    code: Option<u16>,
    /// Set if the reply was the proxy's own.
    reason: Option<&'static str>,
    request_bytes: u64,
    /// Null for the fleet API, whose line is written when its reply begins.
    response_bytes: Option<u64>,
    duration_ms: f64,
    audit_id: Option<String>,
}

impl Log {
    pub fn open(settings: &config::Audit, dropped: IntCounter) -> io::Result<Arc<Self>> {
        let mut sink = Sink { path: settings.path.clone(), file: None };
        // Test-open the path unless it is a pipe, since opening one waits for its reader.
        if settings.path.metadata().map_or(true, |existing| existing.is_file() || existing.is_dir())
        {
            sink.write(b"")?;
        }
        let (queue, records) = sync_channel(settings.queue.get().into());
        let lost = dropped.clone();
        let thread = std::thread::Builder::new().name("audit".into());
        thread.spawn(move || sink.run(&records, &lost))?;
        Ok(Arc::new(Self {
            queue,
            unwritten: Gauge::default(),
            dropped,
            replica: host_name().into(),
        }))
    }

    pub fn begin(self: &Arc<Self>, source_ip: IpAddr, headers: &HeaderMap) -> Box<Entry> {
        let agent = headers.get(USER_AGENT).map(|agent| String::from_utf8_lossy(agent.as_bytes()));
        let traceparent = headers.get("traceparent").and_then(|value| value.to_str().ok());
        Box::new(Entry {
            record: Record {
                replica: self.replica.clone(),
                source_ip: Some(source_ip.to_canonical()),
                user_agent: agent.map(|agent| excerpt(&agent, 256)),
                traceparent: traceparent.filter(|value| is_traceparent(value)).map(Into::into),
                ..Record::default()
            },
            began: Instant::now(),
            log: Arc::downgrade(self),
        })
    }

    /// Resolves once everything logged so far has reached the sink.
    pub async fn flushed(&self) {
        while self.unwritten.get() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Entry {
    pub fn set_cluster(&mut self, cluster: &ClusterId) {
        self.record.cluster = Some(cluster.to_string());
    }

    pub fn set_request(&mut self, request: &ApiRequest, path: &str) {
        let known = |text: &String| (!text.is_empty()).then(|| text.clone());
        self.record.verb = Some(request.verb.as_str());
        self.record.resource = known(&request.resource);
        self.record.namespace = known(&request.namespace);
        self.record.name = known(&request.name);
        self.record.path = request.is_non_resource().then(|| excerpt(path, 512));
        self.set_impersonated(request.acts_as.as_ref().and_then(|headers| headers.user()));
    }

    pub fn set_fleet_request(&mut self, verb: Verb, resource: &str) {
        self.record.verb = Some(verb.as_str());
        self.record.resource = Some(format!("{resource}.fleetgate.dev"));
    }

    pub fn set_caller(&mut self, caller: &Caller) {
        self.record.user = Some(caller.identity().user.clone());
        self.record.pod = caller.identity().pod().map(Into::into);
    }

    pub fn set_impersonated(&mut self, user: Option<String>) {
        self.record.impersonated_user = user.map(|user| excerpt(&user, 512));
    }

    pub fn set_reply<B>(&mut self, reply: &Response<B>) {
        let id = reply.headers().get("audit-id").and_then(|id| id.to_str().ok());
        self.record.code = Some(reply.status().as_u16());
        self.record.audit_id = id.map(|id| excerpt(id, 128));
    }

    pub fn set_failure(&mut self, failure: Failure, code: StatusCode) {
        self.record.code = Some(code.as_u16());
        self.record.reason = Some(failure.reason());
        self.record.audit_id = None;
    }

    pub fn set_request_bytes(&mut self, bytes: u64) {
        self.record.request_bytes = bytes;
    }

    pub fn set_response_bytes(&mut self, bytes: u64) {
        self.record.response_bytes = Some(bytes);
    }

    /// Logs that a stream has opened, so that a long session is known before it ends.
    pub fn log_start(&self) {
        self.log(self.record.clone(), "started");
    }

    fn log(&self, record: Record, stage: &'static str) {
        let record = Record {
            time: Timestamp::now(),
            stage,
            duration_ms: self.began.elapsed().as_micros() as f64 / 1000.0,
            ..record
        };
        if let Some(log) = self.log.upgrade()
            && log.queue.try_send((record, log.unwritten.count())).is_err()
        {
            log.dropped.inc();
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let record = std::mem::take(&mut self.record);
        self.log(record, "finished");
    }
}

struct Sink {
    path: PathBuf,
    file: Option<std::fs::File>,
}

impl Sink {
    fn run(&mut self, records: &Receiver<(Record, Counted)>, dropped: &IntCounter) {
        let mut failing = false;
        while let Ok(first) = records.recv() {
            let batch: Vec<_> =
                [first].into_iter().chain(records.try_iter()).take(LINES_PER_WRITE).collect();
            let line =
                |(record, _): &(Record, _)| serde_json::to_string(record).map(|json| json + "\n");
            let outcome = self.write(batch.iter().flat_map(line).collect::<String>().as_bytes());
            if let Err(error) = &outcome {
                dropped.inc_by(batch.len() as u64);
                if !failing {
                    warn!(%error, "cannot write the audit log; dropping lines");
                }
            }
            failing = outcome.is_err();
        }
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        if self.path == Path::new("-") {
            return io::stdout().write_all(lines);
        }
        let mut file = match self.file.take() {
            Some(file) if self.still_names(&file) => file,
            _ => {
                let mut options = OpenOptions::new();
                std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
                options.append(true).create(true).open(&self.path)?
            }
        };
        file.write_all(lines)?;
        self.file = Some(file);
        Ok(())
    }

    /// Whether the path still leads to `file`. It does not once log rotation has moved the file.
    fn still_names(&self, file: &std::fs::File) -> bool {
        use std::os::unix::fs::MetadataExt;
        matches!((self.path.metadata(), file.metadata()), (Ok(named), Ok(open)) if named.ino() == open.ino())
    }
}

/// Whether `text` is a W3C `traceparent`: a version, a trace, a parent and flags, each in hex.
fn is_traceparent(text: &str) -> bool {
    text.split('-').map(str::len).eq([2, 32, 16, 2])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}
