//! Whether the management cluster answers. Callers' reviews cannot tell, since there may be none.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Management;
use crate::backoff::jitter;
use crate::model::ManagementStatus;

const WHILE_UP: Duration = Duration::from_secs(5);
const WHILE_DOWN: Duration = Duration::from_secs(1);

pub struct Heartbeat(Mutex<ManagementStatus>);

impl Heartbeat {
    pub fn status(&self) -> ManagementStatus {
        self.0.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.0.lock().up
    }

    fn record(&self, fault: Option<String>) {
        let mut status = self.0.lock();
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
        Self(Mutex::new(ManagementStatus { up: false, since: Timestamp::now(), message }))
    }
}

impl Management {
    /// Never returns.
    pub async fn keep_heartbeat(self) {
        loop {
            let mut request = http::Request::new(Vec::new());
            *request.uri_mut() = http::Uri::from_static("/version");
            let outcome = self.call(self.client.request_text(request)).await;
            // These come from a server that is there, and that knows who is asking.
            let fault = outcome.err().filter(|error| !matches!(error.code, Some(403 | 404 | 429)));
            let pause = if fault.is_none() { WHILE_UP } else { WHILE_DOWN };
            self.heartbeat.record(fault.map(|error| error.to_string()));
            sleep(jitter(pause)).await;
        }
    }
}
