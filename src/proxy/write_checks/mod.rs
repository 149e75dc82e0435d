//! What must be known of a write before it is sent, and depends on more than its path: whether it
//! asks about its caller's own rights, whether it would create its object, how it deletes, and
//! whether a deletion budget has room for it.

mod creation;
mod deletion;
mod pinning;

use bytes::Bytes;
use http::{Request, Response};

use super::access::Access;
use super::delete_options::DeleteOptions;
use super::deletion_counter::DeletionCounter;
use super::exchange::Exchange;
use super::forward::Forwarder;
use super::in_flight::InFlight;
use super::self_review;
use crate::config::IdentityMode;
use crate::model::Refusal;
use crate::net::wire::Incoming;

/// An admitted write, and what its checks need.
pub struct Write<'a> {
    pub access: &'a Access,
    pub forwarder: &'a Forwarder,
    pub deletions: Option<&'static DeletionCounter>,
    pub open: &'a InFlight,
    pub exchange: &'a mut Exchange,
    pub request: &'a mut Request<Incoming>,
}

impl Write<'_> {
    /// Returns the reply that stands in for the cluster's, or `None` if the write may be sent.
    pub async fn inspect(mut self) -> Result<Option<Response<Bytes>>, Refusal> {
        let api = self.open.api();
        if let Some(review) = api.self_review() {
            return Box::pin(self_review::answer(self.access, review, self.open, self.request))
                .await;
        }
        // A cluster that sees some user makes its second checks of that user by itself.
        let sees_a_user = self.open.mode == IdentityMode::Impersonate || api.names_another_user();
        if DeleteOptions::are_taken_by(api) {
            Box::pin(self.check_deletion(sees_a_user)).await?;
        } else if !sees_a_user && creation::may_create(api, self.request.headers()) {
            return Box::pin(self.check_creation()).await;
        }
        Ok(None)
    }
}
