//! Whether the management cluster answers. Callers' reviews cannot tell, since there may be none.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{CallError, Management};
use crate::model::ManagementStatus;
use crate::util::backoff::jitter;

const WHILE_UP: Duration = Duration::from_secs(5);
const WHILE_DOWN: Duration = Duration::from_secs(1);
/// How long before the heartbeat a watch may notice the same outage.
const SAME_OUTAGE: SignedDuration = SignedDuration::from_secs(30);

pub struct Heartbeat(Mutex<HeartbeatState>);

struct HeartbeatState {
    status: ManagementStatus,
    /// The management cluster answers, but rejects fleetgate's credential.
    is_rejected: bool,
}

impl Heartbeat {
    pub fn status(&self) -> ManagementStatus {
        self.0.lock().status.clone()
    }

    pub fn is_up(&self) -> bool {
        self.0.lock().status.up
    }

    /// Whether an outage of the whole management cluster explains a watch that broke at `time`.
    pub fn is_outage_since(&self, time: Timestamp) -> bool {
        let HeartbeatState { status, is_rejected } = &*self.0.lock();
        !status.up && !is_rejected && status.since.duration_since(time) <= SAME_OUTAGE
    }

    fn record(&self, fault: Option<CallError>) {
        let HeartbeatState { status, is_rejected } = &mut *self.0.lock();
        *is_rejected = fault.as_ref().is_some_and(|error| error.code == Some(401));
        let fault = fault.map(|error| error.to_string());
        if status.up != fault.is_none() {
            status.since = Timestamp::now();
            match &fault {
                Some(error) => warn!(error, "the management cluster does not answer"),
                None => info!("the management cluster answers"),
            }
        }
        status.up = fault.is_none();
        status.message = fault.unwrap_or_default();
    }
}

impl Default for Heartbeat {
    fn default() -> Self {
        let message = "its first answer is awaited".into();
        let status = ManagementStatus { up: false, since: Timestamp::now(), message };
        Self(Mutex::new(HeartbeatState { status, is_rejected: false }))
    }
}

impl Management {
    /// Fails unless the management cluster answers now.
    pub async fn ping(&self) -> Result<(), CallError> {
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = http::Uri::from_static("/version");
        match self.call(self.client.request_text(request)).await {
            // A 403, 404 or 429 counts as an answer, since the server is there and knows who is
            // asking.
            Err(error) if !matches!(error.code, Some(403 | 404 | 429)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Asks for `/version` for ever, and records whether it is answered.
    pub async fn keep_heartbeat(self) {
        loop {
            let fault = self.ping().await.err();
            let pause = if fault.is_none() { WHILE_UP } else { WHILE_DOWN };
            self.heartbeat.record(fault);
            sleep(jitter(pause)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_explains_only_the_watches_that_broke_with_it() {
        let heartbeat = Heartbeat::default();
        let now = Timestamp::now();
        heartbeat.record(None);
        assert!(!heartbeat.is_outage_since(now));
        heartbeat.record(Some(CallError::unanswered("it is gone")));
        assert!(heartbeat.is_outage_since(now - SignedDuration::from_secs(10)));
        assert!(!heartbeat.is_outage_since(now - SignedDuration::from_mins(10)));
    }
}
