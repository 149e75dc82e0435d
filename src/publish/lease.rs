//! The Lease that picks one replica to write.
//!
//! It also holds the times of the last hour's deletions, so that neither a restart nor a new leader
//! gets a fresh budget, and the places where pointers have been published.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::Report;
use crate::config::{Placement, PublishConfig, PublishTarget};
use crate::model::names;
use crate::net::management::{CallError, Management};
use crate::util::text::host_name;

const HOUR: i64 = 3600;
/// The most placements that are remembered, which is five times the most targets.
const MAX_PLACEMENTS: usize = 500;

pub struct Lease {
    management: Management,
    api: Api<coordination::Lease>,
    name: String,
    identity: String,
    duration: Duration,
    max_per_hour: usize,
    configured: Vec<Placement>,
    /// The placements that the Lease had when it was last read.
    recorded: parking_lot::Mutex<Vec<Placement>>,
    /// Renewals and spending take turns, or each would make the other's write conflict.
    turn: Mutex<()>,
    /// Spenders queue here first, so that a renewal waits for one at most.
    spenders: Mutex<()>,
}

/// The version of the Lease that another replica wrote, and when this one first saw it. Clocks of
/// different machines are never compared.
type LastSeen = Option<(Option<String>, Instant)>;

impl Lease {
    pub fn new(config: &PublishConfig, management: Management) -> Self {
        let client = &management.client;
        let namespace = config.lease.namespace.as_deref().unwrap_or(client.default_namespace());
        Self {
            api: Api::namespaced(client.clone(), namespace),
            management,
            name: config.lease_name(),
            identity: format!("{}_{:08x}", host_name(), fastrand::u32(..)),
            duration: config.lease.duration.get(),
            max_per_hour: config.prune.max_per_hour,
            configured: config.targets.iter().map(PublishTarget::placement).collect(),
            recorded: parking_lot::Mutex::default(),
            turn: Mutex::default(),
            spenders: Mutex::default(),
        }
    }

    /// Resolves once this replica holds the Lease.
    pub async fn acquire(&self, report: &Report) {
        let mut last_seen = None;
        loop {
            match self.try_acquire(&mut last_seen).await {
                Ok(true) => return info!(lease = self.name, "leading"),
                // A conflict means that another replica was quicker.
                Ok(false) | Err(CallError { code: Some(409), .. }) => report.stand_by(true),
                Err(error) => {
                    warn!(lease = self.name, error = error.to_string(), "cannot take the Lease");
                    report.stand_by(false);
                }
            }
            sleep(self.duration / 7).await;
        }
    }

    /// Renews the Lease, and resolves well before another replica could take it for lack of that.
    pub async fn keep(&self) {
        loop {
            let deadline = Instant::now() + self.duration * 2 / 3;
            let renewal = async {
                loop {
                    sleep(self.duration / 7).await;
                    match self.change(|lease| self.hold(lease)).await {
                        Ok(is_held) => return is_held,
                        Err(error) => warn!(error = error.to_string(), "cannot renew the Lease"),
                    }
                }
            };
            if timeout_at(deadline, renewal).await != Ok(true) {
                return warn!(lease = self.name, "no longer leading");
            }
        }
    }

    /// Lets another replica take over at once.
    pub async fn release(&self) {
        let released =
            self.change(|lease| lease.spec.get_or_insert_default().holder_identity = None);
        if let Err(error) = released.await {
            warn!(error = error.to_string(), "cannot release the Lease");
        }
    }

    /// Every place where this publisher may have pointers, whether or not it still publishes there.
    pub fn placements(&self) -> Vec<Placement> {
        self.recorded.lock().clone()
    }

    /// The command that empties [`Self::placements`] of all but the present ones.
    pub fn command_to_forget_placements(&self) -> String {
        let namespace = self.api.namespace().unwrap_or_default();
        format!("kubectl -n {namespace} annotate lease {} {}-", self.name, names::PUBLISHED_INTO)
    }

    /// How many more changes the budget allows now.
    pub async fn allowance(&self) -> Result<usize, CallError> {
        let spent = self.read().await?.map_or(0, |lease| spent(&lease, Timestamp::now()).len());
        Ok(self.max_per_hour.saturating_sub(spent))
    }

    /// Counts one change against the budget, before it is made. Returns false if there is no room.
    pub async fn spend(&self) -> Result<bool, CallError> {
        let _first_in_line = self.spenders.lock().await;
        let mut has_room = false;
        let is_held = self
            .change(|lease| has_room = spend(lease, self.max_per_hour, Timestamp::now()))
            .await?;
        Ok(is_held && has_room)
    }

    async fn try_acquire(&self, last_seen: &mut LastSeen) -> Result<bool, CallError> {
        let Some(mut lease) = self.read().await? else {
            let mut lease = coordination::Lease::default();
            lease.metadata.name = Some(self.name.clone());
            self.hold(&mut lease);
            self.management.call(self.api.create(&PostParams::default(), &lease)).await?;
            return Ok(true);
        };
        let version = lease.resource_version();
        last_seen.take_if(|(seen, _)| *seen != version);
        let (_, since) = last_seen.get_or_insert((version, Instant::now()));
        let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        let lasts = Duration::from_secs(seconds.unwrap_or_default().unsigned_abs().into());
        if holder(&lease).is_some_and(|holder| holder != self.identity) && since.elapsed() < lasts {
            return Ok(false);
        }
        self.hold(&mut lease);
        self.write(&lease).await.map(|()| true)
    }

    /// Returns false, and changes nothing, unless this replica holds the Lease.
    async fn change(&self, edit: impl FnOnce(&mut coordination::Lease)) -> Result<bool, CallError> {
        let _turn = self.turn.lock().await;
        let Some(old) = self.read().await?.filter(|lease| holder(lease) == Some(&self.identity))
        else {
            return Ok(false);
        };
        let mut new = old.clone();
        edit(&mut new);
        if new != old {
            self.write(&new).await?;
        }
        Ok(true)
    }

    fn hold(&self, lease: &mut coordination::Lease) {
        let mut all = placements(lease);
        all.retain(|placement| !self.configured.contains(placement));
        all.extend(self.configured.iter().cloned());
        let newest = json!(all[all.len().saturating_sub(MAX_PLACEMENTS)..]).to_string();
        lease.annotations_mut().insert(names::PUBLISHED_INTO.into(), newest);

        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(self.identity.clone()).as_ref() != Some(&self.identity) {
            spec.acquire_time.clone_from(&now);
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.duration.as_secs_f64().ceil() as i32);
    }

    async fn read(&self) -> Result<Option<coordination::Lease>, CallError> {
        let lease = self.management.call(self.api.get_opt(&self.name)).await?;
        *self.recorded.lock() = lease.as_ref().map(placements).unwrap_or_default();
        Ok(lease)
    }

    async fn write(&self, lease: &coordination::Lease) -> Result<(), CallError> {
        self.management.call(self.api.replace(&self.name, &PostParams::default(), lease)).await?;
        Ok(())
    }
}

fn holder(lease: &coordination::Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn placements(lease: &coordination::Lease) -> Vec<Placement> {
    let listed = lease.annotations().get(names::PUBLISHED_INTO);
    listed.and_then(|listed| serde_json::from_str(listed).ok()).unwrap_or_default()
}

/// The Unix times of the changes in the last hour.
fn spent(lease: &coordination::Lease, now: Timestamp) -> Vec<i64> {
    let times = lease.annotations().get(names::PRUNED_AT).map_or("", String::as_str);
    let times = times.split(' ').filter_map(|time| time.parse().ok());
    times.filter(|time| *time >= now.as_second() - HOUR).collect()
}

fn spend(lease: &mut coordination::Lease, max_per_hour: usize, now: Timestamp) -> bool {
    let spent = spent(lease, now);
    if spent.len() >= max_per_hour {
        return false;
    }
    let times =
        Vec::from_iter(spent.into_iter().chain([now.as_second()]).map(|time| time.to_string()));
    lease.annotations_mut().insert(names::PRUNED_AT.into(), times.join(" "));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_hour_has_more_changes_than_the_budget() {
        let mut lease = coordination::Lease::default();
        let at = |minute: i64| Timestamp::from_second(1_800_000_000 + 60 * minute).unwrap();
        let tries = [0, 59, 59, 60, 61, 62, 119, 120];
        let allowed =
            Vec::from_iter(tries.into_iter().filter(|minute| spend(&mut lease, 2, at(*minute))));
        assert_eq!(allowed, [0, 59, 61, 120]);
        assert!(!spend(&mut coordination::Lease::default(), 0, at(0)));
    }
}
