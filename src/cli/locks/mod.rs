//! `fleetgate lock`, `unlock`, `locks` and `approve`. They call only the management cluster, with the
//! user's own rights, so they work while the proxy is swamped.

mod approve;
mod list;
mod lock;
mod unlock;

use clap::Args;
use jiff::Timestamp;
use kube::api::{Api, DynamicObject};

pub use approve::{APPROVE_EXAMPLES, Approve};
pub use list::ListLocks;
pub use lock::{LOCK_EXAMPLES, LockCommand};
pub use unlock::Unlock;

use super::Fallible;
use super::contexts::Contexts;
use crate::cluster::locks::BrakeKind;
use crate::config::Timeout;
use crate::model::{InvalidValue, is_label, is_namespace};

#[derive(Args)]
struct BrakePlace {
    /// The proxy's own namespace for the whole fleet, or a tenant's for its clusters alone.
    #[arg(long, short, default_value = "fleetgate", value_parser = namespace)]
    namespace: String,
    #[command(flatten)]
    contexts: Contexts,
}

impl BrakePlace {
    /// The Locks and the DeletionBudgets of a namespace.
    async fn apis(&self, namespace: &str) -> Fallible<[Api<DynamicObject>; 2]> {
        let (_, client) = self.contexts.management().await?;
        Ok(BrakeKind::BOTH.map(|kind| kind.api(&client, namespace)))
    }

    /// A name as `locks` prints it, or one in `--namespace`.
    fn split<'a>(&'a self, name: &'a str) -> (&'a str, &'a str) {
        name.split_once('/').unwrap_or((&self.namespace, name))
    }
}

fn explain(error: &kube::Error) -> String {
    match error {
        // The server names what it did not find, unless it does not have the resource at all.
        kube::Error::Api(status)
            if status.code == 404 && status.details.as_ref().is_none_or(|it| it.name.is_empty()) =>
        {
            "this cluster has no Locks or DeletionBudgets; give the --management-context of the one \
             in which fleetgate's chart is installed"
                .into()
        }
        error => super::writer::explain("management cluster", error),
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace(text).then(|| text.into()).ok_or("expected a namespace's name")
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let (place, name) = text.split_once('/').unwrap_or(("default", text));
    let is_valid = is_namespace(place) && name.split('.').all(is_label);
    is_valid
        .then(|| text.into())
        .ok_or("expected NAME or NAMESPACE/NAME, in lower-case letters, digits and dashes")
}

/// The time at which a duration from now ends, rounded up to a second.
fn from_now(text: &str) -> Result<Timestamp, InvalidValue> {
    let end = Timestamp::now() + Timeout::try_from(text.to_owned())?.get();
    Ok(Timestamp::from_second(end.as_second() + 1).unwrap_or(end))
}
