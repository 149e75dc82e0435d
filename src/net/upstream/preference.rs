//! The order in which a server's addresses are tried.

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;

/// How long one address has before the next is tried beside it, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);
const MAX_AVOIDED: usize = 16;

#[derive(Default)]
pub struct Preference(Mutex<Learnt>);

#[derive(Default)]
struct Learnt {
    /// The addresses that have failed, the latest last.
    avoided: Vec<SocketAddr>,
    last_dial: Duration,
}

impl Preference {
    /// Has `address` tried last, until others fail after it.
    pub fn avoid(&self, address: SocketAddr) {
        let avoided = &mut self.0.lock().avoided;
        avoided.retain(|other| *other != address);
        avoided.push(address);
        avoided.drain(..avoided.len().saturating_sub(MAX_AVOIDED));
    }

    /// Sorts `addresses`, and returns each one's head start. That is longer for a far server, which
    /// would otherwise get a second handshake at every dial.
    pub fn sort(&self, addresses: &mut [SocketAddr]) -> Duration {
        let learnt = self.0.lock();
        addresses.sort_by_key(|address| learnt.avoided.iter().position(|other| other == address));
        (2 * learnt.last_dial).clamp(HEAD_START, LONGEST_HEAD_START)
    }

    /// Notes that `winner` was connected in this time, though others may have started before it.
    pub fn note_success(&self, order: &[SocketAddr], winner: SocketAddr, took: Duration) {
        order.iter().take_while(|address| **address != winner).for_each(|loser| self.avoid(*loser));
        self.0.lock().last_dial = took;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_that_failed_last_is_tried_last() {
        let [a, b, c] = [1, 2, 3].map(|host| SocketAddr::from(([192, 0, 2, host], 443)));
        let (preference, mut order) = (Preference::default(), [a, b, c]);
        preference.note_success(&order, b, Duration::from_millis(300));
        assert_eq!((preference.sort(&mut order), order), (Duration::from_millis(600), [b, c, a]));
        [c, b].into_iter().for_each(|address| preference.avoid(address));
        preference.sort(&mut order);
        assert_eq!(order, [a, c, b]);
    }
}
