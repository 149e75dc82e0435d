//! The audiences that a token's review names.
//!
//! An API server remembers an accepted token for ten seconds, under the audiences of the review. So
//! that a deleted ServiceAccount shows at once, each review of one's token names a random audience too.

use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use crate::cluster::credential::jwt_claims;

const OWN: &str = "fleetgate";
/// How long an audience is taken to be the management cluster's after it has said so.
const CONFIRMED_FOR: Duration = Duration::from_mins(1);

/// The management cluster's own audiences, as far as its reviews have shown them.
#[derive(Default)]
pub struct Audiences(Mutex<Vec<(String, Instant)>>);

pub enum WantedAudiences {
    /// The token must be for one of these, or for the management cluster if there are none.
    Among(Vec<String>),
    /// The same for a ServiceAccount's token, whose review also names [`unique`].
    FreshlyAmong(Vec<String>),
    /// A ServiceAccount's token, for audiences that may be the management cluster's.
    NotKnownYet,
}

impl Audiences {
    /// One review cannot ask for either of two audiences, so the token's own claim decides.
    pub fn wanted(&self, token: &str, configured: &[String]) -> WantedAudiences {
        let is_of_account = |claims: &Value| {
            claims.get("kubernetes.io").is_some() || claims["iss"] == "kubernetes/serviceaccount"
        };
        // Only a ServiceAccount's token can be reviewed for another audience. The API server skips
        // its OIDC authenticator in a review that names none of its own.
        let Some(claims) = jwt_claims(token).filter(is_of_account) else {
            return WantedAudiences::Among(configured.into());
        };
        let is_claimed = |audience: &str| match &claims["aud"] {
            Value::Array(audiences) => audiences.iter().any(|one| one == audience),
            one => one == audience,
        };
        if !configured.is_empty() {
            return WantedAudiences::FreshlyAmong(configured.into());
        }
        if is_claimed(OWN) {
            return WantedAudiences::FreshlyAmong(vec![OWN.into()]);
        }
        let known = self.0.lock();
        let mut known = known.iter().filter(|(_, at)| at.elapsed() < CONFIRMED_FOR);
        // A token from a Secret claims no audience, and is for the API server's.
        match known.find(|(audience, _)| is_claimed(audience) || claims["aud"].is_null()) {
            Some((audience, _)) => WantedAudiences::FreshlyAmong(vec![audience.clone()]),
            None => WantedAudiences::NotKnownYet,
        }
    }

    /// Takes the audiences that were confirmed in a review that named none.
    pub fn learn(&self, confirmed: &[String]) {
        let mut known = self.0.lock();
        known
            .retain(|(audience, at)| at.elapsed() < CONFIRMED_FOR && !confirmed.contains(audience));
        known.extend(confirmed.iter().map(|audience| (audience.clone(), Instant::now())));
    }
}

pub fn unique() -> String {
    format!("fleetgate.dev/review-{:016x}", fastrand::u64(..))
}
