//! What a caller must be granted for a request.

use std::borrow::Cow;

use http::{HeaderName, HeaderValue};

use super::built_in::is_cluster_scoped;
use super::{ApiRequest, Class};
use crate::cluster::credential::Impersonation;
use crate::model::{Verb, is_namespace};
use crate::util::text::split_at_first;

const SERVICE_ACCOUNT_PREFIX: &str = "system:serviceaccount:";

/// One verb on one resource.
#[derive(Clone)]
pub struct Right<'a> {
    pub verb: Verb,
    /// The resource as a Role names it.
    pub resource: Cow<'a, str>,
    /// A wider resource that includes it, as `users` does `users/alice`.
    pub wider: Option<&'static str>,
    /// The namespace of the managed cluster, if a grant for only that one is enough.
    pub namespace: Option<&'a str>,
}

impl<'a> Right<'a> {
    pub const USE: Self = Self::new(Verb::Use, "clusters");

    pub(super) const fn new(verb: Verb, resource: &'a str) -> Self {
        Self { verb, resource: Cow::Borrowed(resource), wider: None, namespace: None }
    }

    /// The right to impersonate one name. `kind` is `users` or `groups`.
    fn to_impersonate(kind: &'static str, name: &str) -> Self {
        let resource = format!("{kind}/{name}").into();
        // As under RBAC, the right to impersonate every user does not reach ServiceAccounts.
        let is_account = kind == "users" && name.starts_with(SERVICE_ACCOUNT_PREFIX);
        let wider = if is_account { "serviceaccounts" } else { kind };
        Self { verb: Verb::Impersonate, resource, wider: Some(wider), namespace: None }
    }

    fn for_header((name, value): &(HeaderName, HeaderValue)) -> Option<Self> {
        Some(match (impersonated(name)?, str::from_utf8(value.as_bytes())) {
            (kind @ ("users" | "groups"), Ok(name)) if !name.is_empty() => {
                Self::to_impersonate(kind, name)
            }
            (kind, _) => Self::new(Verb::Impersonate, kind),
        })
    }
}

impl ApiRequest {
    /// Gives `need` each right that the caller must hold. `by_namespace` says whether grants may name
    /// a namespace.
    pub fn for_each_need<'a>(&'a self, by_namespace: bool, mut need: impl FnMut(Right<'a>)) {
        let namespace = if by_namespace { self.confining_namespace() } else { None };
        let on_resource = |verb| Right { namespace, ..Right::new(verb, &self.resource) };
        need(Right::USE);
        match self.class {
            Class::Public | Class::SelfReview(_) | Class::WhoAmI => {}
            _ if self.verb == Verb::Use && self.resource == "clusters" => {}
            _ if self.verb == Verb::Impersonate => need(self.impersonation_asked_about()),
            _ => need(on_resource(self.verb)),
        }
        // A session or a proxy also needs `create`, or `get` on everything would give a shell.
        if matches!(self.class, Class::Session | Class::Proxy)
            && self.verb != Verb::Create
            && !self.only_reads_a_workload()
        {
            need(on_resource(Verb::Create));
        }
        if let Some(acts_as) = &self.acts_as {
            acts_as.headers().iter().filter_map(Right::for_header).for_each(need);
        }
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn needs(&self, by_namespace: bool) -> impl Iterator<Item = Right<'_>> {
        let mut needs = Vec::new();
        self.for_each_need(by_namespace, |right| needs.push(right));
        needs.into_iter()
    }

    /// Whether it is a plain GET or HEAD of a pod's or a Service's page. A node's proxy leads to the
    /// kubelet, where a GET can run a command.
    fn only_reads_a_workload(&self) -> bool {
        self.verb == Verb::Get
            && self.upgrade.is_none()
            && matches!(&*self.resource, "pods/proxy" | "services/proxy")
    }

    /// The one namespace that the request stays inside, if it does.
    pub(super) fn confining_namespace(&self) -> Option<&str> {
        let resource = split_at_first(&self.resource, b'/').map_or(&*self.resource, |it| it.0);
        let is_confined = match self.is_namespace_itself {
            // A Namespace's labels decide its Pod Security level, so its tenant may only read it.
            true => resource == "namespaces" && matches!(self.verb, Verb::Get | Verb::Watch),
            false => !is_cluster_scoped(resource),
        };
        (is_confined && is_namespace(&self.namespace)).then_some(&self.namespace)
    }

    /// Only a [`super::Question`] has the verb `impersonate`.
    fn impersonation_asked_about(&self) -> Right<'_> {
        let (kind, name) = self.resource.split_once('/').unwrap_or((&self.resource, &self.name));
        match kind {
            "users" if !name.is_empty() => Right::to_impersonate("users", name),
            "groups" if !name.is_empty() => Right::to_impersonate("groups", name),
            "serviceaccounts" => {
                let user = format!("{SERVICE_ACCOUNT_PREFIX}{}:{name}", self.namespace);
                Right::to_impersonate("users", &user)
            }
            _ => Right::new(Verb::Impersonate, kind.split('.').next().unwrap_or(kind)),
        }
    }
}

/// The resource on which a header needs the verb `impersonate`.
pub fn impersonated(header: &HeaderName) -> Option<&'static str> {
    match header {
        name if name == Impersonation::USER => Some("users"),
        name if name == Impersonation::GROUP => Some("groups"),
        name if name == Impersonation::UID => Some("uids"),
        name => name.as_str().starts_with(Impersonation::EXTRA_PREFIX).then_some("userextras"),
    }
}
