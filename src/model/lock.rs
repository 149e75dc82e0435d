//! What is said about a lock, in a cluster's status and to a caller that it stops.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// What a lock stops. Each level stops all that those before it do.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    strum::Display,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LockLevel {
    /// Deletions and evictions.
    Deletions,
    /// Every change, and sessions such as exec.
    #[default]
    Writes,
    /// Reads and watches too.
    All,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LockStatus {
    /// `namespace/name`.
    pub name: String,
    pub level: LockLevel,
    pub reason: String,
    pub until: Option<Timestamp>,
    /// False if it names users or groups. Their names are not shown to other callers.
    pub for_everyone: bool,
}

impl LockStatus {
    /// Such as `writes by everyone until 2027-01-03T06:00:00Z: INC-42`.
    pub fn summary(&self) -> String {
        let whom = if self.for_everyone { "everyone" } else { "some callers" };
        self.explain(&format!("{} by {whom}", self.level.stops()))
    }

    /// `what` with the lock's end and reason.
    pub fn explain(&self, what: &str) -> String {
        let until = self.until.map(|until| format!(" until {until:.0}")).unwrap_or_default();
        let separator = if self.reason.is_empty() { "" } else { ": " };
        format!("{what}{until}{separator}{}", self.reason)
    }
}

impl LockLevel {
    pub fn stops(self) -> &'static str {
        match self {
            Self::Deletions => "deletions",
            Self::Writes => "writes",
            Self::All => "all requests",
        }
    }
}
