//! Whether this replica can use the tunnels of all others.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

/// How long a new replica stays unready for a peer that it cannot link to. The kubelet brings a new
/// key to the running replicas within this time.
const LONGEST_WAIT: Duration = Duration::from_mins(2);

pub struct PeerState {
    /// Set once each other replica has been tried, or has been slow to answer.
    pub has_tried: SetOnce<()>,
    /// The replicas that may have tunnels and are not linked, each with the cause.
    pub unlinked: Mutex<BTreeMap<SocketAddr, String>>,
    /// Why a name in `agents.peers` could not be looked up in the last round.
    pub failed_look_up: Mutex<Option<String>>,
    began: Instant,
    was_ready: AtomicBool,
}

impl PeerState {
    pub(super) fn new(has_peers: bool) -> Self {
        let has_tried = SetOnce::new_with((!has_peers).then_some(()));
        Self {
            has_tried,
            unlinked: Mutex::default(),
            failed_look_up: Mutex::default(),
            began: Instant::now(),
            was_ready: false.into(),
        }
    }

    pub fn fault(&self) -> Option<String> {
        let unlinked = self.unlinked.lock();
        let first = unlinked.first_key_value();
        let fault = first.map(|(address, cause)| {
            format!("the tunnels of the replica at {address} cannot be used: {cause}")
        });
        fault.or_else(|| self.failed_look_up.lock().clone())
    }

    /// A replica that has been ready stays so, since one bad peer must not take out all others.
    pub fn why_not_ready(&self) -> Option<String> {
        if self.was_ready.load(Relaxed) || self.began.elapsed() >= LONGEST_WAIT {
            return None;
        }
        if !self.has_tried.initialized() {
            return Some("the other replicas have not been tried yet".into());
        }
        let fault = self.fault();
        self.was_ready.fetch_or(fault.is_none(), Relaxed);
        fault
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_unlinked_peer_keeps_only_a_new_replica_unready_and_not_for_ever() {
        let [new, old] = [(); 2].map(|()| PeerState::new(true));
        assert!(new.why_not_ready().is_some());
        old.has_tried.set(()).and(new.has_tried.set(())).unwrap();
        assert_eq!(old.why_not_ready(), None);
        for replica in [&new, &old] {
            replica.unlinked.lock().insert(([192, 0, 2, 1], 8444).into(), "no key".into());
        }
        assert_eq!(old.why_not_ready(), None);
        sleep(LONGEST_WAIT - Duration::from_secs(1)).await;
        assert!(new.why_not_ready().unwrap().ends_with("no key"));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(new.why_not_ready(), None);
    }
}
