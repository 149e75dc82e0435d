//! The one record of a request, from the listener to the end of its reply.
//!
//! Each step adds what it has found out. However the request ends, dropping the record gives back its
//! memory and its quotas, and writes its audit line.

use std::sync::Arc;

use http::{Response, StatusCode, Uri};
use tokio_util::task::AbortOnDropHandle;

use super::access::{ApiTarget, Caller};
use super::audit::AuditEntry;
use super::in_flight::{Admission, InFlight};
use crate::cluster::registry::ClusterView;
use crate::model::Verb;
use crate::net::budget::Charge;
use crate::net::listener::Peer;

pub struct Exchange {
    pub peer: Arc<Peer>,
    /// The memory of the request's head and body. It is on the connection's account at first, and
    /// moves to that of the caller on the cluster when the request is admitted.
    pub charge: Charge,
    /// How much of the path names the cluster. It is zero if the host does.
    pub prefix: usize,
    /// Whether the request is a watch that its caller can try again from the same
    /// `resourceVersion`. A streaming list is not, since its caller starts over.
    pub resumes_a_watch: bool,
    /// Set once the caller has authenticated.
    pub caller: Option<Arc<Caller>>,
    /// Set if the cluster that is asked for exists.
    pub cluster: Option<Arc<ClusterView>>,
    /// Set only after authorization, so that no caller can invent a metric label.
    pub authorized_verb: Option<Verb>,
    /// Set once the request is within its quotas.
    pub admission: Option<Admission>,
    /// Whether the request is already in its caller's traffic counts, so that a refusal does not
    /// count it again.
    pub is_tallied: bool,
    /// The size of the cluster's headers, unless they were rewritten.
    pub reply_head_size: Option<usize>,
    /// Sends the rest of the body, if the cluster has answered before it had all of that.
    pub upload: Option<AbortOnDropHandle<()>>,
    /// `None` if the audit log does not cover the request.
    pub audit: Option<Box<AuditEntry>>,
}

impl Exchange {
    pub fn new(peer: Arc<Peer>, audit: Option<Box<AuditEntry>>) -> Self {
        Self {
            charge: peer.account.payer().empty_charge(),
            peer,
            prefix: 0,
            resumes_a_watch: false,
            caller: None,
            cluster: None,
            authorized_verb: None,
            admission: None,
            is_tallied: false,
            reply_head_size: None,
            upload: None,
            audit,
        }
    }

    /// What the cluster gets of the request's URL.
    pub fn target<'a>(&self, uri: &'a Uri) -> ApiTarget<'a> {
        ApiTarget::after(uri, self.prefix)
    }

    pub fn is_by_host(&self) -> bool {
        self.prefix == 0
    }

    pub fn open(&self) -> Option<&Arc<InFlight>> {
        self.admission.as_ref().map(|admission| &admission.open)
    }

    /// The cluster, if the caller may know that it exists.
    pub fn authorized_cluster(&self) -> Option<&ClusterView> {
        self.cluster.as_deref().filter(|_| self.authorized_verb.is_some())
    }

    pub fn set_caller(&mut self, caller: &Arc<Caller>) {
        self.caller = Some(caller.clone());
        self.note(|entry| entry.set_caller(caller));
    }

    /// Adds to the audit line, if the request gets one.
    pub fn note(&mut self, fill: impl FnOnce(&mut AuditEntry)) {
        if let Some(entry) = &mut self.audit {
            fill(entry);
        }
    }

    /// Records a reply that is not a refusal.
    pub fn record_reply<B>(&mut self, reply: &Response<B>) {
        self.note(|entry| entry.set_reply(reply));
        self.count(reply.status());
    }

    /// Counts a reply in its cluster's series.
    pub fn count(&self, code: StatusCode) {
        if let (Some(cluster), Some(verb)) = (&self.cluster, self.authorized_verb) {
            cluster.counters.count_request(verb, code);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let (Some(entry), Some(admission)) = (&mut self.audit, &self.admission) {
            entry.set_body_sizes(admission.open.body_sizes());
        }
    }
}
