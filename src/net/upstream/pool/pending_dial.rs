//! A connection being opened. It has its own task, so that a caller who leaves does not cancel it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::shard::{Shard, Vacancy};
use super::{Lane, Pool};
use crate::model::Stage;
use crate::net::budget::{Account, Charge, Descriptor, Need, OverBudget, costs};
use crate::net::http2;
use crate::net::request::DialError;
use crate::net::tls::{ALPN_H2, ALPN_HTTP1};
use crate::net::upstream::dial::{self, Dial, DialTimeout};
use crate::net::upstream::http1;

/// This many of a cluster's connections are part of what every cluster costs, and are not charged.
const USUAL_CONNECTIONS: usize = 8;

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
        requester: &Arc<Account>,
    ) -> Result<Arc<Self>, OverBudget> {
        let descriptor = match lane {
            Lane::Probe => pool.account.open_probe_socket()?,
            _ => pool.account.open_cluster_socket()?,
        };
        // A probe's connection is part of the cluster's fixed cost, and a dedicated one is paid for
        // by its request's `Http1Cost`, so neither is charged here.
        let is_usual = matches!(lane, Lane::Probe | Lane::Dedicated)
            || pool.account.cluster_sockets() <= USUAL_CONNECTIONS;
        let payer = if lane == Lane::Dedicated { requester } else { &pool.account };
        let mut memory = payer.empty_charge();
        memory.resize(if is_usual { 0 } else { costs::CLUSTER_CONNECTION }, Need::NewWork)?;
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
            let outcome = this.open(&pool, &shard, descriptor, memory).await;
            let outcome = outcome.map(|vacancy| *this.reserved.lock() = Some(vacancy));
            if let Err(error) = &outcome {
                debug!(%error, "dial failed");
            }
            *pool.outage.lock() = outcome.clone().err().map(|error| (Instant::now(), error));
            shard.lock().pending_dials.retain(|other| !Arc::ptr_eq(other, &this));
            let _ = this.outcome.set(outcome);
        });
        Ok(pending_dial)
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

    async fn open(
        &self,
        pool: &Pool,
        shard: &Arc<Mutex<Shard>>,
        descriptor: Descriptor,
        memory: Charge,
    ) -> Result<Vacancy, DialError> {
        let duration = pool.settings.connect_timeout.get();
        let dial = Dial {
            endpoint: &pool.endpoint,
            began: self.began,
            timeout: DialTimeout { duration, name: "upstream.connectTimeout" },
            keep_alive: (pool.settings.ping_interval.get(), pool.settings.ping_timeout.get()),
        };
        let alpn: &[_] = match self.lane {
            Lane::Dedicated => &[ALPN_HTTP1],
            _ => &[ALPN_H2, ALPN_HTTP1],
        };
        let io = dial.connect_to_cluster(descriptor, memory.account()).await?;
        let stream = dial.start_tls(io, alpn).await?;
        let server = &pool.endpoint.server.address;
        let settings = pool.settings.clone();
        let counted = (pool.open_connections.count(), memory);
        let max_head = settings.max_reply_header_size.get();
        let idle_timeout = settings.idle_timeout.get();
        let owner = Arc::downgrade(shard);
        let prune =
            move || Weak::upgrade(&owner).map_or((), |shard| shard.lock().prune(idle_timeout));

        if stream.get_ref().1.alpn_protocol() == Some(ALPN_H2) {
            let draining = dial::draining(&stream);
            let handshake = http2::handshake(stream, max_head, pool.account.empty_charge());
            let (connection, permit, mut driver) =
                dial.step(Stage::Tls, "start HTTP/2 with", server, handshake).await?;
            tokio::spawn(async move {
                driver.run(&settings).await;
                prune();
                drop(counted);
            });
            if let Some(draining) = draining {
                // Watches would hold the tunnel open for ever, and they can resume on another.
                connection.retire_when(draining, self.lane == Lane::Watch);
            }
            pool.expected_streams.store(connection.max_streams(), Relaxed);
            pool.is_http1.store(false, Relaxed);
            shard.lock().add(self.lane, connection);
            return Ok(Vacancy::Stream(permit));
        }

        let handshake = http1::handshake(stream, max_head);
        let (connection, driver) =
            dial.step(Stage::Connect, "start HTTP/1.1 with", server, handshake).await?;
        tokio::spawn(async move {
            let expire = async {
                loop {
                    sleep(idle_timeout / 4).await;
                    prune();
                }
            };
            tokio::select! {
                () = driver => drop(counted),
                () = expire => {}
            }
        });
        if self.lane != Lane::Dedicated {
            pool.expected_streams.store(1, Relaxed);
            pool.is_http1.store(true, Relaxed);
        }
        Ok(Vacancy::Connection(connection))
    }
}
