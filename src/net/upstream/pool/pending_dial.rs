//! A connection being opened. It has its own task, so that a caller who leaves does not cancel it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tracing::debug;

use super::open::{DialPermit, NewConnection};
use super::shard::{Shard, Vacancy};
use super::{Lane, Pool};
use crate::net::request::DialError;

pub struct PendingDial {
    pub began: Instant,
    lane: Lane,
    waiting: AtomicUsize,
    outcome: SetOnce<Result<(), DialError>>,
    /// Room for one request on the new connection, kept for the first waiter so that newer requests
    /// cannot fill the connection before it wakes.
    reserved: Mutex<Option<Vacancy>>,
}

impl PendingDial {
    pub fn start(
        pool: Arc<Pool>,
        shard: &Arc<Mutex<Shard>>,
        lane: Lane,
        permit: DialPermit,
    ) -> Arc<Self> {
        let pending_dial = Arc::new(Self {
            began: Instant::now(),
            lane,
            waiting: AtomicUsize::new(1),
            outcome: SetOnce::new(),
            reserved: Mutex::new(None),
        });
        let this = pending_dial.clone();
        let shard = shard.clone();
        tokio::spawn(async move {
            let outcome = pool.open(&shard, permit).await.map(|(connection, address)| {
                if lane == Lane::Probe {
                    *pool.recovery.probed.lock() = address;
                }
                *this.reserved.lock() = Some(match connection {
                    NewConnection::Http2(connection, permit) => {
                        shard.lock().add(lane, connection);
                        Vacancy::Stream(permit)
                    }
                    NewConnection::Http1(connection) => Vacancy::Connection(connection),
                });
            });
            if let Err(error) = &outcome {
                debug!(%error, "dial failed");
            }
            // A server that speaks only HTTP/2 refuses an upload's dial, and is not down.
            if lane != Lane::Upload {
                *pool.outage.lock() = outcome.clone().err().map(|error| (Instant::now(), error));
            }
            shard.lock().pending_dials.retain(|other| !Arc::ptr_eq(other, &this));
            let _ = this.outcome.set(outcome);
        });
        pending_dial
    }

    /// Adds a waiter, unless `share` are waiting already. The caller must hold the shard's lock.
    pub fn join(&self, lane: Lane, share: usize) -> bool {
        let joins = self.lane == lane && self.waiting.load(Relaxed) < share;
        self.waiting.fetch_add(joins.into(), Relaxed);
        joins
    }

    pub async fn outcome(&self) -> Result<(), DialError> {
        self.outcome.wait().await.clone()
    }

    pub fn take(&self) -> Option<Vacancy> {
        self.reserved.lock().take()
    }
}
