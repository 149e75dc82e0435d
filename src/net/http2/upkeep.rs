//! Finds out when a connection is dead, idle or old, and when its server is in doubt.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::handles::SessionHandle;
use super::session::Session;
use crate::config::Upstream;
use crate::net::budget::{Account, Opener};
use crate::util::backoff::jitter;

/// How often a connection with new requests is scanned for signs of a sick server. A request that two
/// scans in a row find unanswered is one.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);
const NEVER: Duration = Duration::from_hours(1_000_000);

pub struct Upkeep {
    idle_timeout: Duration,
    ping_interval: Duration,
    ping_timeout: Duration,
    idle_since: Instant,
    too_old_at: Instant,
    pinged_at: Option<Instant>,
    scan_at: Option<Instant>,
    doubted_at: Instant,
    /// Puts the server in doubt this often while the connection is in use, with or without a sign.
    pub doubt_every: Option<Duration>,
    /// The tunnel that the connection runs in.
    pub carrier: Option<SessionHandle>,
    /// The account of its socket, if it has one. It closes when idle if sockets run short.
    pub socket_account: Option<Arc<Account>>,
    /// Starts a check of the server. It is not called again until [`SessionHandle::end_check`].
    pub on_doubt: Option<Box<dyn Fn() + Send>>,
}

/// The server has not answered a PING.
pub struct Silent;

impl Upkeep {
    pub fn for_cluster(settings: &Upstream) -> Self {
        Self {
            idle_timeout: settings.idle_timeout.get(),
            ping_interval: settings.ping_interval.get(),
            ping_timeout: settings.ping_timeout.get(),
            too_old_at: Instant::now() + jitter(settings.max_connection_age.get()),
            ..Self::for_tunnel()
        }
    }

    /// A tunnel is never idle or old, and its WebSocket is the first to notice a silence.
    pub fn for_tunnel() -> Self {
        let now = Instant::now();
        Self {
            idle_timeout: NEVER,
            ping_interval: Duration::from_mins(1),
            ping_timeout: Duration::from_mins(1),
            idle_since: now,
            too_old_at: now + NEVER,
            pinged_at: None,
            scan_at: None,
            doubted_at: now,
            doubt_every: None,
            carrier: None,
            socket_account: None,
            on_doubt: None,
        }
    }

    /// Whether a round is needed sooner than the last one said.
    pub(super) fn is_due_early(&self, session: &Session) -> bool {
        self.scan_at.is_none() && self.on_doubt.is_some() && session.needs_scan()
    }

    /// Does whatever is due, and returns when to be called again. Each call is a round.
    pub(super) fn round(
        &mut self,
        session: &mut Session,
        last_read: Instant,
    ) -> Result<Instant, Silent> {
        let now = Instant::now();
        session.renew_allowance();
        session.free_unused_room();
        if session.take_use() {
            self.idle_since = now;
        }
        let retire_at = self.too_old_at.min(self.idle_since + self.idle_timeout);
        let is_short = |account: &Arc<Account>| !account.may_keep_idle_socket(Opener::Requests);
        let is_unused = session.is_idle() && now - last_read >= SCAN_INTERVAL / 2;
        if now >= retire_at || (is_unused && self.socket_account.as_ref().is_some_and(is_short)) {
            session.retire();
        }
        let times = [
            Some(self.ping(session, last_read, now)?),
            Some(retire_at).filter(|_| !session.is_retired()),
            self.scan(session, now),
        ];
        Ok(times.into_iter().flatten().min().unwrap_or(now))
    }

    fn ping(
        &mut self,
        session: &mut Session,
        last_read: Instant,
        now: Instant,
    ) -> Result<Instant, Silent> {
        // Count any byte as an answer, since the PING's own may be queued behind a large reply.
        self.pinged_at.take_if(|pinged_at| last_read >= *pinged_at);
        let ping_at = last_read + self.ping_interval;
        if self.pinged_at.is_none() && now >= ping_at {
            session.ping();
            self.pinged_at = Some(now);
        }
        let due = self.pinged_at.map_or(ping_at, |at| at + self.ping_timeout);
        // In a tunnel it may be queued behind another connection's. A dead tunnel ends by itself.
        let is_queued = |tunnel: &SessionHandle| tunnel.lag() > self.ping_timeout / 4;
        if now < due {
            Ok(due)
        } else if self.carrier.as_ref().is_some_and(is_queued) {
            self.pinged_at = Some(now);
            Ok(now + self.ping_timeout)
        } else {
            Err(Silent)
        }
    }

    fn scan(&mut self, session: &mut Session, now: Instant) -> Option<Instant> {
        let on_doubt = self.on_doubt.as_ref()?;
        if self.doubt_every.is_some_and(|every| now - self.doubted_at >= every)
            && !session.is_idle()
        {
            self.doubted_at = now;
            session.raise_doubt();
        }
        if self.scan_at.take_if(|at| *at <= now).is_some() && session.scan() {
            on_doubt();
        }
        if session.needs_scan() {
            self.scan_at.get_or_insert(now + SCAN_INTERVAL);
        }
        self.scan_at
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokio::time::sleep_until;

    use super::*;
    use crate::config::Limits;
    use crate::model::ClusterId;
    use crate::net::budget::{Budget, Capacity, Extras};

    /// Whether the connection is retired or dead within an hour, and at which second.
    async fn fate(
        settings: Value,
        is_busy: bool,
        is_answering: bool,
    ) -> Option<(&'static str, u64)> {
        let (settings, began): (Upstream, _) =
            (serde_json::from_value(settings).unwrap(), Instant::now());
        let mut session = Session::new(0);
        if is_busy {
            session.permit();
        }
        let too_old_at = began + settings.max_connection_age.get();
        let mut upkeep = Upkeep { too_old_at, ..Upkeep::for_cluster(&settings) };
        while began.elapsed() < Duration::from_hours(1) {
            let last_read = if is_answering { Instant::now() } else { began };
            match upkeep.round(&mut session, last_read) {
                Err(Silent) => return Some(("dead", began.elapsed().as_secs())),
                Ok(_) if session.is_retired() => {
                    return Some(("retired", began.elapsed().as_secs()));
                }
                Ok(next) => sleep_until(next).await,
            }
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn each_setting_ends_a_connection_at_its_own_time_and_a_long_one_never() {
        let long = json!({"idleTimeout": "2h", "maxConnectionAge": "2h"});
        assert_eq!(fate(long, false, true).await, None);
        assert_eq!(fate(json!({"idleTimeout": "25s"}), false, true).await, Some(("retired", 25)));
        let busy = json!({"idleTimeout": "25s", "maxConnectionAge": "333s"});
        assert_eq!(fate(busy, true, true).await, Some(("retired", 333)));
        let silent = json!({"pingInterval": "7s", "pingTimeout": "4s"});
        assert_eq!(fate(silent, true, false).await, Some(("dead", 11)));
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_closes_early_only_while_sockets_are_short() {
        let capacity = Capacity { memory: 512 << 20, descriptors: 1000 };
        let budget = Budget::with_extras(capacity, &Limits::default(), Extras::default());
        let account =
            |n| budget.cluster_itself(&ClusterId::parse(&format!("capi/n{n}/c")).unwrap());
        let is_retired = |is_busy| {
            let (mut session, mut upkeep) = (Session::new(0), Upkeep::for_tunnel());
            upkeep.socket_account = Some(account(0));
            if is_busy {
                session.permit();
            }
            assert!(upkeep.round(&mut session, Instant::now() - SCAN_INTERVAL).is_ok());
            session.is_retired()
        };
        assert!(!is_retired(false));
        let open = |n| account(n).open_cluster_socket(Opener::Requests).ok();
        let _others = Vec::from_iter((1..).map_while(open));
        assert_eq!([is_retired(false), is_retired(true)], [true, false]);
    }
}
