//! One thread's part of a pool.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Lane;
use super::pending_dial::PendingDial;
use crate::net::http2;
use crate::net::upstream::http1;

const MAX_IDLE_HTTP1: usize = 256;
/// A write that crosses the closing of its connection has an unknown outcome, and balancers close idle ones
/// from about half a minute on.
const UPLOAD_IDLE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Shard {
    multiplexed: Vec<(Lane, http2::Http2Connection)>,
    /// Idle HTTP/1.1 connections, the most recently used last.
    idle: Vec<(Instant, http1::Http1Connection)>,
    pub pending_dials: Vec<Arc<PendingDial>>,
}

/// Room for one request.
pub enum Vacancy {
    Stream(http2::StreamPermit),
    Connection(http1::Http1Connection),
}

impl Shard {
    /// Reserves a stream on the oldest connection that has room, so that spare ones fall idle and
    /// close.
    pub fn permit(&self, lane: Lane) -> Option<http2::StreamPermit> {
        let mut in_lane = self.multiplexed.iter().filter(|(its, _)| *its == lane);
        in_lane.find_map(|(_, connection)| connection.permit())
    }

    /// A stream, or else an idle HTTP/1.1 connection if the request is to speak that.
    pub fn take(&mut self, lane: Lane, speaks_http1: bool) -> Option<Vacancy> {
        if lane == Lane::Dedicated {
            return None;
        }
        if let Some(permit) = self.permit(lane) {
            return Some(Vacancy::Stream(permit));
        }
        if lane == Lane::Upload {
            self.prune(UPLOAD_IDLE);
        }
        let mut idle = std::iter::from_fn(|| self.idle.pop_if(|_| speaks_http1));
        idle.find_map(|(_, idle)| idle.is_ready().then_some(Vacancy::Connection(idle)))
    }

    pub fn add(&mut self, lane: Lane, connection: http2::Http2Connection) {
        self.multiplexed.push((lane, connection));
    }

    pub fn put_back(&mut self, connection: http1::Http1Connection) {
        if self.idle.len() < MAX_IDLE_HTTP1 {
            self.idle.push((Instant::now(), connection));
        }
    }

    /// Has each caller's connection checked. The probe has no such check, and dials again.
    pub fn doubt_all(&mut self) {
        self.multiplexed.retain(|(lane, connection)| *lane != Lane::Probe || !connection.is_idle());
        self.multiplexed.iter().for_each(|(_, connection)| connection.raise_doubt());
        self.idle.clear();
    }

    /// Lets go of the connections that have nothing more to serve.
    pub fn prune(&mut self, idle_timeout: Duration) {
        self.multiplexed.retain(|(_, connection)| !connection.is_finished());
        self.idle.retain(|(since, idle)| idle.is_ready() && since.elapsed() < idle_timeout);
    }

    pub fn close_idle(&mut self) {
        self.multiplexed.retain(|(_, connection)| !connection.is_idle());
        self.idle.clear();
    }

    pub fn clear(&mut self) {
        self.multiplexed.clear();
        self.idle.clear();
    }
}
