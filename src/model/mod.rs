//! The types and names that every other module shares.

mod agent;
mod domain;
mod encoding;
mod expectations;
mod failure;
mod health;
mod id;
mod identity;
mod invalid;
mod lock;
pub mod names;
mod pattern;
mod restrictions;
mod selector;
mod status;
mod traffic;
mod verb;

use std::collections::BTreeMap;

pub use agent::{AgentStatus, AgentTokens, TokenHash};
pub use domain::Domain;
pub use encoding::{Encoding, PROTOBUF_MAGIC, wrap_protobuf, wrapped_in_protobuf};
pub use expectations::{Api, Expectations};
pub use failure::{AccessVerdict, Failure, Refusal};
pub use health::{ManagementStatus, SourceStatus};
pub use id::{ClusterId, SourceKind, is_label, is_namespace};
pub use identity::Identity;
pub use invalid::InvalidValue;
pub use lock::{LockLevel, LockStatus};
pub use pattern::ServerPattern;
pub use restrictions::Restrictions;
pub use selector::{Selector, is_label_key};
pub use status::{
    CredentialKind, CredentialStatus, KeyVerdict, PastFault, Stage, State, Status, StatusList,
    Warning, WarningReason,
};
pub use traffic::{CallerTraffic, TrafficCounts, TrafficReport};
pub use verb::Verb;

/// Kubernetes labels or annotations.
pub type Labels = BTreeMap<String, String>;
