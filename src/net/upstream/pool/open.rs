//! Opening one connection of a pool, and starting its task.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::recovery::Suspect;
use super::shard::Shard;
use super::{Lane, Pool};
use crate::model::Stage;
use crate::net::budget::{Account, Charge, Descriptor, Need, Opener, OverBudget, costs};
use crate::net::http2::{self, Http2Connection, Session, StreamPermit, Upkeep};
use crate::net::request::DialError;
use crate::net::tls::{ALPN_H2, ALPN_HTTP1};
use crate::net::upstream::dial::{self, Dial, DialTimeout, Reached};
use crate::net::upstream::http1::{self, Http1Connection};

/// This many of a cluster's connections are part of what every cluster costs, and are not charged.
const USUAL_CONNECTIONS: usize = 8;
/// How often a connection with watches is checked. They fall silent on a sick server, and give no sign.
const WATCH_CHECKS: Duration = Duration::from_mins(1);
/// The idle timeout of connections over HTTP/1.1 while sockets are short.
const BRIEFLY: Duration = Duration::from_secs(2);

/// The budget's permission to open a connection.
pub struct DialPermit {
    lane: Lane,
    descriptor: Descriptor,
    memory: Charge,
}

pub enum NewConnection {
    Http2(Http2Connection, StreamPermit),
    Http1(Http1Connection),
}

impl Pool {
    pub(super) fn dial_permit(
        &self,
        lane: Lane,
        requester: &Arc<Account>,
    ) -> Result<DialPermit, OverBudget> {
        let descriptor = self.count_connection(lane)?;
        // A probe's connection is part of the cluster's fixed cost, and a dedicated one is paid for
        // by its request's `Http1Cost`, so neither is charged here.
        let is_usual = matches!(lane, Lane::Probe | Lane::Dedicated)
            || self.account.cluster_sockets() <= USUAL_CONNECTIONS;
        let payer = if lane == Lane::Dedicated { requester } else { &self.account };
        let memory =
            payer.charge(if is_usual { 0 } else { costs::CLUSTER_CONNECTION }, Need::NewWork)?;
        Ok(DialPermit { lane, descriptor, memory })
    }

    fn count_connection(&self, lane: Lane) -> Result<Descriptor, OverBudget> {
        let opener = if lane == Lane::Probe { Opener::Probe } else { Opener::Requests };
        match self.endpoint.route {
            Some(_) => self.account.open_cluster_connection(opener),
            None => self.account.open_cluster_socket(opener),
        }
    }

    /// Waiting for a server's settings costs a round trip that a direct client does not pay. In return, a failure
    /// is known to have sent nothing. That is worth it only if the server is near or in doubt.
    fn may_start_early(&self, lane: Lane) -> bool {
        lane != Lane::Probe
            && self.link.is_far()
            && !self.missed_settings.load(Relaxed)
            && self.outage.lock().is_none()
    }

    /// The connection is not yet in `shard`.
    pub(super) async fn open(
        self: &Arc<Self>,
        shard: &Arc<Mutex<Shard>>,
        DialPermit { lane, descriptor, memory }: DialPermit,
    ) -> Result<Reached<NewConnection>, DialError> {
        let settings = &self.settings;
        let first = Mutex::new(Some(descriptor));
        let dial = Dial {
            endpoint: &self.endpoint,
            began: Instant::now(),
            timeout: DialTimeout {
                duration: settings.connect_timeout.get(),
                name: "upstream.connectTimeout",
            },
            keep_alive: (settings.ping_interval.get(), settings.ping_timeout.get()),
            count: &|| first.lock().take().map_or_else(|| self.count_connection(lane), Ok),
        };
        let alpn: &[_] = if lane.is_http1_only() { &[ALPN_HTTP1] } else { &[ALPN_H2, ALPN_HTTP1] };
        let (stream, address) = dial.connect_with_tls(alpn, memory.account()).await?;
        let server = &self.endpoint.server.address;
        let counted = (self.open_connections.count(), memory);
        let (max_head, idle_timeout) =
            (settings.max_reply_header_size.get(), settings.idle_timeout.get());
        let (owner, account) = (Arc::downgrade(shard), self.account.clone());
        let prune = move || {
            let kept =
                if account.may_keep_idle_socket(Opener::Requests) { idle_timeout } else { BRIEFLY };
            Weak::upgrade(&owner).map_or((), |shard| shard.lock().prune(kept))
        };
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_H2);
        if !lane.is_http1_only() {
            self.is_http1.store(!is_http2, Relaxed);
        }

        if is_http2 {
            let tunnel =
                dial::in_tunnel(&stream).map(|it| (it.tunnel.clone(), it.draining.clone()));
            let mut session = match &tunnel {
                Some((tunnel, _)) => tunnel.inner_session(max_head, self.link.clone()),
                None => Session::dialled(max_head, self.link.clone()),
            };
            if self.may_start_early(lane) {
                session.start_early(self.expected_streams.load(Relaxed));
            }
            let handshake = http2::handshake(stream, session, self.account.empty_charge());
            let (connection, permit, mut driver) =
                dial.step(Stage::Tls, "start HTTP/2 with", server, handshake).await?;
            let mut upkeep = Upkeep::for_cluster(settings);
            if let Some((tunnel, draining)) = tunnel {
                upkeep.carrier = Some(tunnel);
                // Watches would hold the tunnel open for ever, and they can resume on another.
                connection.retire_when(draining, lane == Lane::Watch);
            } else {
                upkeep.socket_account = Some(self.account.clone());
            }
            // A probe is itself the check of its connection.
            if lane != Lane::Probe {
                let (pool, session) = (Arc::downgrade(self), connection.clone());
                let suspect = Suspect { pool, session, lane, address };
                upkeep.doubt_every = (lane == Lane::Watch).then_some(WATCH_CHECKS);
                upkeep.on_doubt = Some(Box::new(move || suspect.start_check()));
            }
            if connection.has_settings() {
                self.missed_settings.store(false, Relaxed);
                self.expected_streams.store(connection.max_streams(), Relaxed);
            }
            let (session, missed_settings) = (connection.clone(), self.missed_settings.clone());
            tokio::spawn(async move {
                driver.run(&mut upkeep).await;
                missed_settings.fetch_or(!session.has_settings(), Relaxed);
                prune();
                drop(counted);
            });
            return Ok((NewConnection::Http2(connection, permit), address));
        }

        let handshake = http1::handshake((stream, address), max_head);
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
        if !lane.is_http1_only() {
            self.expected_streams.store(1, Relaxed);
        }
        Ok((NewConnection::Http1(connection), address))
    }
}
