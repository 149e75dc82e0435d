//! Formats one cluster's status for a terminal.

use jiff::Timestamp;

use crate::model::{PastFault, Status};
use crate::util::text::{printable, relative};

pub fn status(status: &Status, verdict: &str, now: Timestamp) -> String {
    let mut lines = vec![format!("{}: {verdict}", printable(&status.id))];
    let mut field = |name: &str, value: &str| {
        if !value.is_empty() {
            lines.push(format!("  {name:<11} {}", printable(value)));
        }
    };
    let credential = &status.credential;
    if let Some(stage) = status.stage {
        field("stage", &stage.to_string());
        field("fault", &status.message);
    }
    if let Some(since) = status.since {
        field("since", &format!("{since:.0} ({})", relative(since, now)));
    }
    if let Some(PastFault { state, message, since, until, .. }) = &status.previous_fault {
        let cause = if message.is_empty() { String::new() } else { format!(": {message}") };
        field("last fault", &format!("{state} from {since:.0} to {until:.0}{cause}"));
    }
    let labels = Vec::from_iter(status.labels.iter().map(|(key, value)| format!("{key}={value}")));
    field("labels", &labels.join(","));
    field("sets", &status.sets.join(","));
    field("host", status.host.as_deref().unwrap_or_default());
    field("server", status.server.as_deref().unwrap_or_default());
    field("agent", &status.agent.map(|agent| agent.summary()).unwrap_or_default());
    field("version", status.version.as_deref().unwrap_or_default());
    field("uid", status.uid.as_deref().unwrap_or_default());
    field("read from", credential.secret.as_deref().unwrap_or_default());
    if let Some(kind) = credential.kind {
        field("credential", &format!("{kind}, {}", expiry(credential.expires_at, now)));
    }
    field("renewal", credential.renewal_error.as_deref().unwrap_or_default());
    if let Some(at) = credential.rotated_at {
        field("rotated", &format!("{at:.0} ({})", relative(at, now)));
    }
    for key in &status.keys {
        let is_elsewhere = Some(&key.secret) != credential.secret.as_ref();
        let place = if is_elsewhere { format!(" of {}", key.secret) } else { String::new() };
        let name = if key.chosen { "uses key" } else { "not key" };
        field(name, &format!("{}{place}: {}", key.key, key.reason));
    }
    for lock in &status.locks {
        field("lock", &format!("{} stops {}", lock.name, lock.summary()));
    }
    for warning in &status.warnings {
        field("warning", &format!("{}: {}", warning.reason, warning.message));
    }
    lines.join("\n") + "\n"
}

fn expiry(at: Option<Timestamp>, now: Timestamp) -> String {
    match at {
        Some(at) if at > now => format!("expires {at} ({})", relative(at, now)),
        Some(at) => format!("expired {at} ({})", relative(at, now)),
        None => "expiry unknown".into(),
    }
}
