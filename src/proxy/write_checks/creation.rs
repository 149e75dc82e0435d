//! An apply or a PUT that would create its object needs `create` as well.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, Response, StatusCode};
use serde_json::Value;

use super::Write;
use super::pinning::pin;
use crate::model::{Refusal, Verb};
use crate::proxy::access::{ApiRequest, GrantTarget};
use crate::util::json;

const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// The built-in resources that a PUT creates. For others it gets 404, on which controllers rely.
const CREATED_BY_PUT: [&str; 13] = [
    "endpoints",
    "events",
    "limitranges",
    "services",
    "services/status",
    "events.events.k8s.io",
    "leases.coordination.k8s.io",
    "leasecandidates.coordination.k8s.io",
    "runtimeclasses.node.k8s.io",
    "roles.rbac.authorization.k8s.io",
    "rolebindings.rbac.authorization.k8s.io",
    "clusterroles.rbac.authorization.k8s.io",
    "clusterrolebindings.rbac.authorization.k8s.io",
];
/// The groups for which that list is taken to be whole, so that their other PUTs cost no read. The
/// empty one is the core group.
const SETTLED_GROUPS: [&str; 3] = ["", "apps", "batch"];

pub fn may_create(api: &ApiRequest, headers: &HeaderMap) -> bool {
    let is_apply = || {
        let mut types =
            headers.get_all(CONTENT_TYPE).iter().map(|it| it.as_bytes().to_ascii_lowercase());
        types.any(|it| memchr::memmem::find(&it, b"apply-patch").is_some())
    };
    let could_create = match api.verb {
        Verb::Update => {
            !SETTLED_GROUPS.contains(&api.resource.split_once('.').unwrap_or_default().1)
        }
        Verb::Patch if is_apply() => true,
        _ => return false,
    };
    !api.name.is_empty()
        && (CREATED_BY_PUT.contains(&&*api.resource)
            || (could_create && !api.resource.contains('/')))
}

impl Write<'_> {
    /// Reads the object's metadata, unless the caller may create it. A PUT can still make again an object
    /// that is deleted after that read.
    pub(super) async fn check_creation(&mut self) -> Result<Option<Response<Bytes>>, Refusal> {
        let (access, open, api) = (self.access, self.open, self.open.api());
        let create = api.with_verb(Verb::Create);
        // Denials expire soon. Asking again for each would cost several reviews for every cluster.
        let caller = open.grant.caller();
        if !access.authorizer.was_refused(caller, GrantTarget::of(&open.cluster.spec()), &create)
            && open.denial(access, &create).await == Ok(None)
        {
            return Ok(None);
        }
        let path = self.exchange.target(self.request.uri()).path;
        let found = self.forwarder.read(open, path, METADATA).await?;
        if found.status() == StatusCode::OK {
            // An aggregated API's objects may have no UID.
            let uid = json::string_at(found.body(), &["metadata", "uid"]);
            if let Some(uid) = uid.filter(|_| api.verb == Verb::Patch) {
                pin(self.request, &uid, &mut self.exchange.charge).await?;
            }
            return Ok(None);
        }
        let Some(mut refusal) = open.denial(access, &create).await? else {
            return Ok(None);
        };
        if is_absent(&found)
            && (api.verb == Verb::Patch || CREATED_BY_PUT.contains(&&*api.resource))
        {
            refusal.message.insert_str(0, "the object does not exist, so this would create it; ");
            return Err(refusal);
        }
        Ok(Some(as_reply(found)))
    }
}

/// A 404 that names no object is about the whole resource.
fn is_absent(found: &Response<Bytes>) -> bool {
    let status: Value = serde_json::from_slice(found.body()).unwrap_or_default();
    found.status() == StatusCode::NOT_FOUND && status["details"]["name"].is_string()
}

/// The read's error, which the write would have met too.
fn as_reply(found: Response<Bytes>) -> Response<Bytes> {
    let (head, body) = found.into_parts();
    let mut reply = Response::new(body);
    let is_error = head.status.is_client_error() || head.status.is_server_error();
    *reply.status_mut() = if is_error { head.status } else { StatusCode::BAD_GATEWAY };
    for name in [CONTENT_TYPE, RETRY_AFTER] {
        reply.headers_mut().extend(head.headers.get(&name).map(|value| (name, value.clone())));
    }
    reply
}
