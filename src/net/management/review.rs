//! Posting a review, and again if the management cluster throttles it.

use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, Request, StatusCode};
use kube::core::Status;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::{CallError, Management};

const USUAL_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

impl Management {
    /// A 429 is returned only once its `Retry-After` no longer fits within `management.timeout`.
    pub async fn review<K>(&self, review: &K) -> Result<K, CallError>
    where
        K: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned,
    {
        let deadline = Instant::now() + self.timeout;
        let mut throttled = None;
        // kube's typed calls drop a reply's headers, so this makes the request itself.
        let attempts = async {
            loop {
                let body = serde_json::to_vec(review).map_err(kube::Error::SerdeError)?;
                let request = Request::post(K::url_path(&(), None))
                    .header(CONTENT_TYPE, "application/json")
                    .body(body.into())
                    .map_err(kube::Error::HttpError)?;
                let (head, body) = self.client.send(request).await?.into_parts();
                let body = body.collect_bytes().await?;
                if head.status.is_success() {
                    return serde_json::from_slice(&body).map_err(kube::Error::SerdeError);
                }
                let plain = |_| Status::failure(&String::from_utf8_lossy(&body), "");
                let status = serde_json::from_slice(&body).unwrap_or_else(plain);
                let error = kube::Error::Api(status.with_code(head.status.as_u16()).boxed());
                let pause = retry_after(&head.headers);
                if head.status != StatusCode::TOO_MANY_REQUESTS
                    || pause >= deadline.saturating_duration_since(Instant::now())
                {
                    return Err(error);
                }
                throttled = Some(CallError::from(&error));
                sleep(pause).await;
            }
        };
        let outcome = self.call(attempts).await;
        outcome.map_err(|error| throttled.filter(|_| error.is_timeout).unwrap_or(error))
    }
}

fn retry_after(headers: &HeaderMap) -> Duration {
    let seconds = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    seconds.map_or(USUAL_PAUSE, Duration::from_secs).max(SHORTEST_PAUSE)
}
