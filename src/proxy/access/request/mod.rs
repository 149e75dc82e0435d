//! A request, read as kube-apiserver will read it.
//!
//! The bytes are forwarded untouched, so any request that the two might read differently is
//! refused.

mod act;
mod built_in;
pub mod query;
mod question;
mod rights;
mod second_checks;
mod segments;
mod target;

use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, HeaderValue, Method};

use crate::cluster::credential::Impersonation;
use crate::model::{Failure, Refusal, Verb};
use crate::net::wire::has_only_usual_headers;
pub use question::Question;
pub use rights::Right;
use segments::Segments;
pub use target::ApiTarget;

const NON_RESOURCE: &str = "nonresource";
const NO_NAME: &str = "the path has an empty segment where the namespace's name belongs";

pub struct ApiRequest {
    pub verb: Verb,
    /// The resource as a Role names it: `pods/log`, `deployments.apps/scale`, or `nonresource`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    class: Class,
    /// Whether the request is for the object that `namespace` names, and not for one inside it.
    is_namespace_itself: bool,
    /// Where a watch starts. It means nothing for other verbs.
    pub watch_start: WatchStart,
    /// The protocol that the caller asks to switch to.
    pub upgrade: Option<HeaderValue>,
    /// The caller's own `Impersonate-*` headers.
    pub acts_as: Option<Impersonation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchStart {
    /// After a given `resourceVersion`, so every event is one that the caller can resume from.
    AfterVersion,
    /// With an ADDED event for each object that exists, in the order of their keys.
    CurrentState,
    /// The same, with `sendInitialEvents=true`. Such a caller starts over unless it has seen the
    /// bookmark that follows the initial events.
    StreamingList,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// Discovery, OpenAPI, the version and health, which `use` alone allows.
    Public,
    /// `use` alone allows this too, and the answer is cut down to the caller's grant.
    SelfReview(SelfReview),
    /// A SelfSubjectReview, which `use` alone allows. It shows whom the cluster sees.
    WhoAmI,
    Ordinary,
    Log {
        follow: bool,
    },
    /// Any other subresource outside the core group, such as KubeVirt's `console`.
    Extension,
    /// `exec`, `attach`, `portforward`, or an upgraded [`Self::Extension`].
    Session,
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelfReview {
    Access,
    Rules,
}

/// The parts of a request for a resource.
struct Attributes<'a> {
    verb: Verb,
    /// `None` is the core group.
    group: Option<&'a str>,
    resource: &'a str,
    subresource: Option<&'a str>,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    is_namespace_itself: bool,
}

impl ApiRequest {
    /// Parses a request. `path` is what the cluster will get, still percent-encoded.
    pub fn parse(
        method: &Method,
        path: &str,
        query: &str,
        headers: &HeaderMap,
    ) -> Result<Self, Refusal> {
        let mut request = Self::parse_target(method, path, query)
            .map_err(|why| Failure::BadRequest.because(why))?;
        if has_only_usual_headers(headers) {
            return Ok(request);
        }
        request.upgrade = request.permitted_upgrade(headers);
        if request.class == Class::Extension && request.upgrade.is_some() {
            request.class = Class::Session;
        }
        request.acts_as = Impersonation::requested(headers);
        let is_unknown = |name| rights::impersonated(name).is_none();
        if request.acts_as.iter().flat_map(Impersonation::names).any(is_unknown) {
            return Err(Failure::BadRequest.because(
                "only Impersonate-User, -Group, -Uid and -Extra-* are understood; leave out the others",
            ));
        }
        Ok(request)
    }

    /// A request that needs only `use`.
    pub fn public() -> Self {
        Self::new(Verb::Get, String::new(), Class::Public)
    }

    /// A request with another verb for the same object, which is only to be asked about.
    pub fn with_verb(&self, verb: Verb) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            is_namespace_itself: self.is_namespace_itself,
            ..Self::new(verb, self.resource.clone(), Class::Ordinary)
        }
    }

    /// Whether the caller's own headers name a user, whose rights the cluster then checks.
    pub fn names_another_user(&self) -> bool {
        self.acts_as.as_ref().and_then(Impersonation::user).is_some_and(|user| !user.is_empty())
    }

    /// The review that the caller asks about itself, if the request is one.
    pub fn self_review(&self) -> Option<SelfReview> {
        match self.class {
            Class::SelfReview(review) => Some(review),
            _ => None,
        }
    }

    /// Whether the path is outside the API's resources, as `/version` is.
    pub fn is_non_resource(&self) -> bool {
        self.resource == NON_RESOURCE
    }

    pub fn is_eviction(&self) -> bool {
        self.verb == Verb::Create && self.resource == "pods/eviction"
    }

    /// Whether the reply may never end.
    pub fn is_stream(&self) -> bool {
        self.verb == Verb::Watch
            || self.upgrade.is_some()
            || matches!(self.class, Class::Log { follow: true } | Class::Session | Class::Proxy)
    }

    /// Whether the cluster may change something because of it, so that it must not be repeated.
    pub fn is_write(&self) -> bool {
        let is_read =
            matches!(self.verb, Verb::Get | Verb::List | Verb::Watch | Verb::Head | Verb::Options);
        !is_read || self.class == Class::Session || (self.is_proxied() && self.upgrade.is_some())
    }

    /// Whether it is a write, a session or a read of Secrets, which the audit log has by default.
    pub fn is_sensitive(&self) -> bool {
        match self.class {
            Class::SelfReview(_) | Class::WhoAmI => false,
            Class::Proxy => true,
            _ => self.is_write() || self.resource == "secrets",
        }
    }

    /// Whether the query makes it a dry run. A deletion's query counts only if it has no body, so this
    /// says no for one.
    pub fn asks_for_dry_run(&self, query: &str) -> bool {
        matches!(self.verb, Verb::Create | Verb::Update | Verb::Patch)
            && matches!(self.class, Class::Ordinary | Class::Extension)
            && !self.is_non_resource()
            && query::has_dry_run(query)
    }

    /// The program that an exec runs.
    pub fn program(&self, query: &str) -> Option<String> {
        (self.resource == "pods/exec").then(|| query::first_value(query, "command"))?
    }

    /// Whether a workload, and not the API server, may be the one that answers.
    pub fn is_proxied(&self) -> bool {
        self.class == Class::Proxy
    }

    /// Whether the API server passes it on to a kubelet, and passes that kubelet's errors back.
    pub fn is_for_a_kubelet(&self) -> bool {
        matches!(self.class, Class::Log { .. } | Class::Session)
            && self.resource.starts_with("pods/")
    }

    fn parse_target(method: &Method, path: &str, query: &str) -> Result<Self, &'static str> {
        let (verb, plain_verb) = match *method {
            Method::GET => (Verb::Get, Verb::Get),
            Method::HEAD => (Verb::Get, Verb::Head),
            Method::POST => (Verb::Create, Verb::Post),
            Method::PUT => (Verb::Update, Verb::Put),
            Method::PATCH => (Verb::Patch, Verb::Patch),
            Method::DELETE => (Verb::Delete, Verb::Delete),
            Method::OPTIONS => (Verb::Options, Verb::Options),
            _ => return Err("the Kubernetes API has no such method"),
        };
        let mut segments = Segments::new(path)?;
        let root = segments.next()?.unwrap_or_default();
        let group = match &*root {
            "apis" => segments.next()?,
            _ => None,
        };
        let is_api = matches!(&*root, "api" | "apis");
        if is_api && segments.next()?.is_some() && !segments.is_empty() {
            return Self::parse_resource(verb, group.as_deref(), segments, query);
        }
        let is_public = is_api
            || root == "openapi"
            // A single health check is not public, since it shows the text of its error.
            || (matches!(&*root, "" | "version" | "livez" | "readyz" | "healthz")
                && segments.is_empty());
        let class = if is_public && verb == Verb::Get { Class::Public } else { Class::Ordinary };
        Ok(Self::new(plain_verb, NON_RESOURCE.into(), class))
    }

    fn parse_resource(
        mut verb: Verb,
        group: Option<&str>,
        mut segments: Segments<'_>,
        query: &str,
    ) -> Result<Self, &'static str> {
        let mut resource = segments.next()?.unwrap_or_default();
        if matches!(&*resource, "watch" | "proxy") {
            verb = match (&*resource, verb) {
                ("proxy", _) => Verb::Proxy,
                (_, Verb::Get) => Verb::Watch,
                _ => return Err("a /watch/ path can only be read"),
            };
            resource = segments.next()?.ok_or("the path names no resource")?;
        }
        // The API server reads `namespaces//pods` as the pods of all namespaces.
        if resource == "namespaces" && segments.skip_empty_before_last() {
            resource =
                segments.next()?.filter(|inner| !is_own_subresource(inner)).ok_or(NO_NAME)?;
        }
        let mut namespace = None;
        let mut name = segments.next()?;
        let mut subresource = None;
        let mut is_namespace_itself = resource == "namespaces";
        if is_namespace_itself {
            namespace = name.clone();
            match segments.next()? {
                Some(own) if is_own_subresource(&own) => subresource = Some(own),
                Some(inner) => {
                    resource = inner;
                    name = segments.next()?;
                    is_namespace_itself = false;
                }
                None => {}
            }
        }
        if subresource.is_none() && verb != Verb::Proxy {
            subresource = segments.next()?;
        }
        verb = match (verb, &name) {
            (Verb::Get, None) if query::flag(query, "watch")? => Verb::Watch,
            (Verb::Get, None) => Verb::List,
            (Verb::Delete, None) => Verb::DeleteCollection,
            (verb, _) => verb,
        };
        let target = Attributes {
            verb,
            group,
            resource: &resource,
            subresource: subresource.as_deref(),
            namespace: namespace.as_deref(),
            name: name.as_deref(),
            is_namespace_itself,
        };
        let mut request = Self::of(&target);
        if let Class::Log { follow } = &mut request.class {
            *follow = query::flag(query, "follow")?;
        }
        if verb == Verb::Watch {
            request.watch_start = query::watch_start(query);
        }
        Ok(request)
    }

    fn of(target: &Attributes<'_>) -> Self {
        let Attributes { verb, group, subresource, .. } = *target;
        let class = match subresource {
            _ if verb == Verb::Proxy => Class::Proxy,
            Some("proxy") => Class::Proxy,
            Some("exec" | "attach" | "portforward") => Class::Session,
            Some("log") => Class::Log { follow: false },
            Some(_) if group.is_some() && verb != Verb::Watch => Class::Extension,
            Some(_) => Class::Ordinary,
            None => target.self_review().unwrap_or(Class::Ordinary),
        };
        let mut resource = target.resource.to_owned();
        for (separator, part) in [('.', group), ('/', subresource)] {
            if let Some(part) = part {
                resource.push(separator);
                resource.push_str(part);
            }
        }
        Self {
            namespace: target.namespace.unwrap_or_default().into(),
            name: target.name.unwrap_or_default().into(),
            is_namespace_itself: target.is_namespace_itself,
            ..Self::new(verb, resource, class)
        }
    }

    fn new(verb: Verb, resource: String, class: Class) -> Self {
        Self {
            verb,
            resource,
            namespace: String::new(),
            name: String::new(),
            class,
            is_namespace_itself: false,
            watch_start: WatchStart::CurrentState,
            upgrade: None,
            acts_as: None,
        }
    }

    /// On any other request the API server ignores an offer to upgrade, so it is dropped.
    fn permitted_upgrade(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        let asks = |value: &HeaderValue| {
            let mut options = value.as_bytes().split(|byte| *byte == b',');
            options.any(|option| option.trim_ascii().eq_ignore_ascii_case(b"upgrade"))
        };
        let asked = |_: &&HeaderValue| headers.get_all(CONNECTION).iter().any(asks);
        let protocol = headers.get(UPGRADE).filter(asked)?;
        let is_permitted = match (self.class, self.verb) {
            (Class::Session | Class::Proxy | Class::Extension, _) => true,
            (Class::Log { .. }, Verb::Get) | (_, Verb::Watch) => {
                protocol.as_bytes().eq_ignore_ascii_case(b"websocket")
            }
            _ => false,
        };
        is_permitted.then(|| protocol.clone())
    }
}

impl Attributes<'_> {
    fn self_review(&self) -> Option<Class> {
        let is_plain_create =
            self.verb == Verb::Create && self.namespace.is_none() && self.name.is_none();
        match (self.group?, self.resource) {
            _ if !is_plain_create => None,
            ("authorization.k8s.io", "selfsubjectaccessreviews") => {
                Some(Class::SelfReview(SelfReview::Access))
            }
            ("authorization.k8s.io", "selfsubjectrulesreviews") => {
                Some(Class::SelfReview(SelfReview::Rules))
            }
            ("authentication.k8s.io", "selfsubjectreviews") => Some(Class::WhoAmI),
            _ => None,
        }
    }
}

/// Whether a segment after a namespace's name is part of the Namespace, and not a resource in it.
fn is_own_subresource(segment: &str) -> bool {
    matches!(segment, "status" | "finalize")
}

#[cfg(test)]
mod tests;
