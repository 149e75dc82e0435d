//! How soon a cluster's 401 may force a renewal.
//!
//! A cluster that does not know the identity rejects every new token, so its forced renewals come
//! ever more slowly. Each cluster has a pace of its own, since many may share one credential.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::ClusterId;
use crate::util::backoff::Backoff;

const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Forcings(HashMap<ClusterId, ForcedRenewals>);

struct ForcedRenewals {
    last: Instant,
    pauses: Backoff,
}

impl Forcings {
    /// When to renew for this cluster's 401, unless a renewal for it is already waiting.
    pub fn schedule(&mut self, id: &ClusterId, now: Instant) -> Option<Instant> {
        match self.0.get_mut(id) {
            Some(pace) if now < pace.last => None,
            Some(pace) if now < pace.last + LONGEST => {
                pace.last = now.max(pace.last + pace.pauses.step());
                Some(pace.last)
            }
            _ => {
                let pauses = Backoff::new(SHORTEST, LONGEST);
                self.0.insert(id.clone(), ForcedRenewals { last: now, pauses });
                Some(now)
            }
        }
    }

    pub fn forget(&mut self, id: &ClusterId) {
        self.0.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_that_rejects_every_token_slows_only_its_own_renewals() {
        let [stubborn, other] =
            ["capi/a/stubborn", "capi/a/other"].map(|id| ClusterId::parse(id).unwrap());
        let mut forcings = Forcings::default();
        let mut now = Instant::now();
        for _ in 0..15 {
            now = forcings.schedule(&stubborn, now).unwrap();
        }
        let next = forcings.schedule(&stubborn, now).unwrap();
        assert!(next - now >= Duration::from_mins(4));
        assert_eq!(forcings.schedule(&stubborn, now), None);
        assert_eq!(forcings.schedule(&other, now), Some(now));

        let much_later = next + LONGEST;
        assert_eq!(forcings.schedule(&stubborn, much_later), Some(much_later));
        assert!(forcings.schedule(&stubborn, much_later).unwrap() <= much_later + SHORTEST);
    }
}
