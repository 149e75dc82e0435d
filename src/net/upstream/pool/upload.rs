//! Sending a large body over a connection of [`Lane::Upload`], where one can be had soon.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::shard::Shard;
use super::{Lane, Pool, REDIAL_WAIT};
use crate::net::budget::Account;
use crate::net::request::{Head, SendError};
use crate::net::upstream::exchange::SentRequest;

/// The round trips that an upload waits for its dial, and how long none is tried after one has failed.
const UPLOAD_ROUND_TRIPS: u32 = 4;
const UPLOAD_PAUSE: Duration = Duration::from_mins(1);

impl Pool {
    /// `None` if no connection for an upload can be had soon. Nothing has been sent then.
    pub(super) async fn try_upload(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        head: &Head<'_>,
        account: &Arc<Account>,
    ) -> Option<SentRequest> {
        if self.upload_failed_at.lock().is_some_and(|at| at.elapsed() < UPLOAD_PAUSE) {
            return None;
        }
        let patience = UPLOAD_ROUND_TRIPS * self.link.round_trip()? + REDIAL_WAIT;
        let sent = timeout(patience, self.send_once(shard, Lane::Upload, head, account)).await;
        if matches!(sent, Err(_) | Ok(Err(SendError::Dial(_)))) {
            *self.upload_failed_at.lock() = Some(Instant::now());
        }
        sent.ok()?.ok()
    }
}
